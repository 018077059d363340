"""What weights and sync_batch_norm add to a step."""

import operator
from functools import partial
from statistics import median

from pair import Pair, interleave_copies, median_of, verdict
from workloads import DEEP, RESNET18, WIDE

# The workload, the variants without and with, the steps in a turn, the turns in a round, and the
# most that it may add.
CASES = {
    "deep, equal counts": (DEEP, "weight=1", "together", 4, 8, 0.01),
    "deep, unequal counts": (DEEP, "short weight=1", "short together", 4, 8, 0.01),
    "wide, equal counts": (WIDE, "weight=1", "together", 1, 4, 0.01),
    "wide, unequal counts": (WIDE, "short weight=1", "short together", 1, 4, 0.01),
    "ResNet-18, sync_batch_norm": (RESNET18, "together", "sync_batch_norm", 1, 1, 0.05),
}


def _step_ms(pair: Pair, workload, variants, steps: int, is_with: bool, copy: int) -> float:
    return pair.step_ms(workload, variants[is_with], steps, copy)


def measure(rounds: int) -> None:
    print(f"\n{'ms a step':28}{'without':>9}{'with':>9}{'ratio':>8}")
    for name, (workload, *variants, steps, turns, most) in CASES.items():
        with Pair("ours") as pair:
            trial = partial(_step_ms, pair, workload, variants, steps)
            off, on = interleave_copies(trial, turns * rounds)
        ratio = median_of(operator.truediv, on, off)
        print(f"{name:28}{median(off):9.2f}{median(on):9.2f}{ratio:8.3f}")
        verdict(f"it adds under {most:.0%}", ratio < 1 + most)
