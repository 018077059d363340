"""What communication adds to a step on one host, beside DataParallel and DDP."""

import operator
from contextlib import ExitStack
from functools import partial
from statistics import median

from pair import Pair, interleave, median_of, verdict
from workloads import DEEP, RESNET18, WIDE

ENGINES = ("ours", "DataParallel", "DDP")
# With the steps in a round.
WORKLOADS = {"deep": (DEEP, 40), "wide": (WIDE, 6), "ResNet-18": (RESNET18, 2)}


def measure(rounds: int) -> None:
    for name, (workload, steps) in WORKLOADS.items():
        with ExitStack() as stack:
            pairs = {engine: stack.enter_context(Pair(engine)) for engine in ENGINES}
            trials = {
                (engine, variant): partial(pairs[engine].step_ms, workload, variant, steps)
                for engine in ENGINES
                for variant in ("alone", "together")
            }
            times = interleave(trials, rounds)

        print(f"\n{name + ', ms a step':24}{'alone':>9}{'together':>10}{'added':>9}{'ratio':>8}")
        added, ratio = {}, {}
        for engine in ENGINES:
            alone, together = times[engine, "alone"], times[engine, "together"]
            added[engine] = median_of(operator.sub, together, alone)
            ratio[engine] = median_of(operator.truediv, together, alone)
            print(
                f"  {engine:22}{median(alone):9.2f}{median(together):10.2f}"
                f"{added[engine]:9.2f}{ratio[engine]:8.3f}"
            )
        verdict("at most 1.10x the step without communication", ratio["ours"] <= 1.10)
        for peer in ENGINES[1:]:
            verdict(f"at most a third of what {peer} adds", added["ours"] <= added[peer] / 3)
