"""The whole step on one host, beside DataParallel, DDP, and ours without communication."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from matplotlib import rc_context
from matplotlib.figure import Figure
from pair import Pair, interleave, median_of, verdict
from workloads import DEEP, RECOMMENDER, RESNET18, TRANSFORMER, WIDE

from paddle_collective.ops.process import processor

# Each has two processes of its own.
COLUMNS = {
    "ours": ("ours", "together"),
    "ours alone": ("ours", "alone"),
    "DataParallel": ("DataParallel", "together"),
    "DDP": ("DDP", "together"),
}
# With the steps in a round.
WORKLOADS = {
    "deep": (DEEP, 40),
    "wide": (WIDE, 6),
    "ResNet-18": (RESNET18, 2),
    "Transformer": (TRANSFORMER, 2),
    "recommender": (RECOMMENDER, 4),
}
CHART = Path(__file__).parents[1] / "build/whole-steps.svg"


def time_columns(
    columns: dict[str, tuple[str, str]], rounds: int
) -> Iterator[tuple[str, dict[str, list]]]:
    """For each workload, each round's ms a step of every engine and variant."""
    for name, (workload, count) in WORKLOADS.items():
        with ExitStack() as stack:
            trials = {
                column: partial(stack.enter_context(Pair(engine)).step_ms, workload, variant, count)
                for column, (engine, variant) in columns.items()
            }
            times = interleave(trials, rounds)
        yield name, times


def measure(rounds: int) -> None:
    print(f"\nms a step, and ours against it; {processor().get('model name')}")
    print(f"{'':14}" + "".join(f"{column:>20}" for column in COLUMNS))
    steps, ratios = {}, {}
    for name, times in time_columns(COLUMNS, rounds):
        steps[name] = {column: median(each) for column, each in times.items()}
        ratios[name] = {c: median_of(operator.truediv, times["ours"], times[c]) for c in COLUMNS}
        cells = (f"{steps[name][c]:12.2f} ({ratios[name][c]:.3f})" for c in COLUMNS)
        print(f"  {name:12}{''.join(cells)}", flush=True)

    def against(column: str) -> list[float]:
        return [each[column] for each in ratios.values()]

    least, mean = 1 / max(against("DataParallel")), 1 / geometric_mean(against("DDP"))
    worst, added = max(against("DDP")), max(against("ours alone"))
    verdict(f"at least 1.5x faster than DataParallel on each: {least:.2f}", least >= 1.5)
    verdict(f"at least 1.2x faster than DDP by the geometric mean: {mean:.2f}", mean >= 1.2)
    verdict(f"on none more than 1.25x DDP's step: {worst:.2f}", worst <= 1.25)
    verdict(f"at most 1.10x the tuned step without communication: {added:.2f}", added <= 1.10)
    _draw(steps)


def _draw(steps: dict[str, dict[str, float]]) -> None:
    engines = {"ours": "paddle-collective", "DDP": "PyTorch DDP", "DataParallel": "DataParallel"}
    figure = Figure(figsize=(9, 2.1), layout="constrained")
    panels = figure.subplots(1, len(steps), sharey=True)
    for axes, (name, times) in zip(panels, steps.items(), strict=True):
        values = [times[each] for each in engines]
        bars = axes.barh([*engines.values()], values, color=["C0", "grey", "silver"])
        axes.bar_label(bars, [f"{each:.3g}" for each in values], padding=2)
        axes.set(title=name, xticks=[], xlim=(0, 1.3 * max(values)), frame_on=False)
        axes.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.suptitle(f"A whole training step on two ranks, in ms ({processor().get('model name')})")
    CHART.parent.mkdir(exist_ok=True)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(CHART, metadata={"Date": None})
    print(f"  drawn in {CHART}")
