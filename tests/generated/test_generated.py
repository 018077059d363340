"""Whole scripts from a seed equal their reference, or raise an error that the manual names.

`drawing` makes a script, `reference` says in NumPy what it should compute, and `performer` runs it
beside that. A new feature needs an option or an event in each.
"""

import pytest
from harness import run

BATCH = 50
# A job for each batch, because Paddle never frees a scope. Every fifth has 3 ranks on 2 hosts.
BATCHES = [
    pytest.param(
        first, BATCH, (1, 2, 1) if first % 250 == 200 else (1, 1), marks=pytest.mark.exhaustive
    )
    for first in range(0, 2000, BATCH)
]


@pytest.mark.parametrize("paddle", ["pir", "2.6"])
@pytest.mark.parametrize(
    ("first", "count", "hosts"), [(2075, 25, (1, 1)), (628, 1, (1, 1)), *BATCHES], ids=str
)
def test_generated_scripts(tmp_path, paddle, first, count, hosts):
    arguments = {"first": first, "count": count, "paddle": paddle, "patience": 900}
    front_ends, *_ = run(tmp_path, "generated.scripts", hosts, **arguments)
    assert sum(map(bool, front_ends)) > 0.8 * count, "too many were refused outright"
    if count > 1:
        assert {"static", "wrapped"} | ({"compiled"} if paddle == "pir" else set()) <= {*front_ends}
