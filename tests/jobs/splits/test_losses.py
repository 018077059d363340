"""Each of Paddle's losses equals one process on unequal shares, or `explain()` says why not."""

import pytest
from harness import run
from splits import assert_equals_one_process

TOLERANCE = {"float32": 1e-5, "float64": 1e-10}
# By Paddle: those that it cannot train on the CPU by itself, and what is said of those that differ.
UNTRAINABLE = {"pir": {"adaptive_log_softmax_with_loss", "margin_cross_entropy"}}
UNTRAINABLE["2.6"] = UNTRAINABLE["pir"] | {"multi_label_margin_loss"}
ON_BOTH = {
    "cross_entropy, summed": "a plain sum",
    "npair_loss": "`matmul` sees only each replica's own rows",
    "rnnt_loss": "a plain sum",  # Paddle divides it by the declared size, which is -1
    "sigmoid_focal_loss": "a run whose count is 0 is left out",
}
EXPLAINED = {
    "pir": ON_BOTH | {"kl_div, batchmean": "a plain sum"},  # likewise
    "2.6": ON_BOTH | {"multi_margin_loss, weights": "`subtract` sees only"},
}


@pytest.mark.parametrize("paddle", ["pir", "2.6"])
def test_every_loss(tmp_path, paddle):
    ranks = run(tmp_path, "losses.all_of", paddle=paddle, patience=60)
    results, known = ranks[0]
    assert known <= {name.partition(",")[0] for name in results}
    assert {name for name, each in results.items() if isinstance(each, str)} == UNTRAINABLE[paddle]
    for name in results.keys() - UNTRAINABLE[paddle]:
        dtype, (missed, _, text) = results[name]
        if reason := EXPLAINED[paddle].get(name):
            assert reason in text and not missed < TOLERANCE[dtype], name
        else:
            assert "unlike one process" not in text, name
            assert_equals_one_process([each[name][1] for each, _ in ranks], TOLERANCE[dtype])
