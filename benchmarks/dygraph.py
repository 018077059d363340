"""The two ways in for dygraph scripts, each beside what it should cost no more than."""

import operator
from statistics import median

from pair import median_of, verdict
from step_time import time_columns

from paddle_collective.ops.process import processor

# Each has two processes of its own.
COLUMNS = {
    "static": ("ours", "together"),
    "compiled": ("DataParallel", "compiled"),
    "patched": ("DataParallel", "patched"),
    "tuned, alone": ("DataParallel", "tuned"),
    "DataParallel": ("DataParallel", "together"),
}
TARGETS = {
    ("compiled", "static"): 1.05,
    ("patched", "tuned, alone"): 1.10,
    ("patched", "DataParallel"): 1.0,
}


def measure(rounds: int) -> None:
    print(f"\nms a step, and then the ratios; {processor().get('model name')}")
    print(f"{'':14}" + "".join(f"{column:>14}" for column in COLUMNS))
    ratios: dict[tuple[str, str], list[float]] = {pair: [] for pair in TARGETS}
    for name, times in time_columns(COLUMNS, rounds):
        for pair, found in ratios.items():
            found.append(median_of(operator.truediv, *map(times.get, pair)))
        cells = [f"{median(each):14.2f}" for each in times.values()]
        cells += (f"{each[-1]:8.3f}" for each in ratios.values())
        print(f"  {name:12}{''.join(cells)}", flush=True)
    for (ours, other), most in TARGETS.items():
        worst = max(ratios[ours, other])
        verdict(f"{ours} at most {most:.2f}x {other} on each: {worst:.3f}", worst <= most)
