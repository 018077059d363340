"""What the timeline adds to a step."""

import operator
import tempfile
from functools import partial
from statistics import median

from pair import Pair, interleave_copies, median_of, verdict
from workloads import DEEP, WIDE

# The workload, its variant, and the steps in a turn.
CASES = {
    "deep": (DEEP, "together", 4),
    "deep, 80 buckets": (DEEP, "bucket_bytes=1", 4),
    "wide": (WIDE, "together", 1),
}


def _step_ms(pair: Pair, folder: str, case: tuple, records: bool, copy: int) -> float:
    pair.ask("set_variable", "PADDLE_COLLECTIVE_TIMELINE", folder * records)
    return pair.step_ms(*case, copy)


def measure(rounds: int) -> None:
    """In the same two processes: a program records only if it starts with the variable set."""
    print(f"\n{'ms a step':20}{'without':>9}{'with':>9}{'ratio':>8}")
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder, Pair("ours") as pair:
            off, on = interleave_copies(partial(_step_ms, pair, folder, case), 4 * rounds)
        ratio = median_of(operator.truediv, on, off)
        print(f"{name:20}{median(off):9.2f}{median(on):9.2f}{ratio:8.3f}")
        verdict("the timeline costs under 2% of a step", ratio < 1.02)
