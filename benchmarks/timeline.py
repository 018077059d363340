"""What the timeline adds to a step."""

import operator
import tempfile
from functools import partial
from statistics import mean, median

from pair import Pair, interleave, median_of, verdict
from workloads import DEEP, WIDE

# The workload, its variant, and the steps in a turn.
CASES = {
    "deep": (DEEP, "together", 4),
    "deep, 80 buckets": (DEEP, "bucket_bytes=1", 4),
    "wide": (WIDE, "together", 1),
}
# Equal programs differ by a few percent, and those that a process builds later are slower. So each
# side has several, built by turns, and neither has the first.
WITHOUT, WITH = (1, 4, 6, 7), (2, 3, 5, 8)


def measure(rounds: int) -> None:
    """In the same two processes: a program records only if it starts with the variable set."""
    print(f"\n{'ms a step':20}{'without':>9}{'with':>9}{'ratio':>8}")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder, Pair("ours") as pair:
            copies = sorted(WITHOUT + WITH)
            for copy in [0, *copies]:
                pair.ask("set_variable", "PADDLE_COLLECTIVE_TIMELINE", folder * (copy in WITH))
                pair.step_ms(*case, copy)
            trials = {copy: partial(pair.step_ms, *case, copy) for copy in copies}
            times = interleave(trials, 4 * rounds)
        on, off = (
            [*map(mean, zip(*map(times.get, side), strict=True))] for side in (WITH, WITHOUT)
        )
        ratio = median_of(operator.truediv, on, off)
        print(f"{name:20}{median(off):9.2f}{median(on):9.2f}{ratio:8.3f}")
        verdict("the timeline costs under 2% of a step", ratio < 1.02)
