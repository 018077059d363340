"""What LocalSGD adds to a step: between averages, and over whole rounds on a 1 Gbit link."""

import operator
from functools import partial
from statistics import median

from link import can_make_link, slow_link
from pair import Pair, interleave, median_of, verdict
from workloads import DEEP, WIDE

K_STEPS = 16
AVERAGING = f"k_steps={K_STEPS}"
NEVER_AVERAGING = "k_steps=1000000000"
# With the steps in a trial. The bound is tight, so the trials are short and many.
WORKLOADS = {"deep": (DEEP, 10), "wide": (WIDE, 2)}
TRIALS_A_ROUND = 8


def measure(rounds: int) -> None:
    _between_averages(rounds)
    if can_make_link("LocalSGD at 1 Gbit"):
        _on_the_link(rounds)


def _compare(name: str, alone: list[float], transpiled: list[float]) -> float:
    ratio = median_of(operator.truediv, transpiled, alone)
    print(f"  {name:22}{median(alone):9.2f}{median(transpiled):12.2f}{ratio:8.3f}")
    return ratio


def _heading(title: str) -> None:
    print(f"\n{title}, ms a step\n{'alone':>33}{'transpiled':>12}{'ratio':>8}")


def _between_averages(rounds: int) -> None:
    _heading("LocalSGD between averages")
    for name, (workload, steps) in WORKLOADS.items():
        with Pair("ours") as pair:
            variants = ("alone", NEVER_AVERAGING)
            trials = {each: partial(pair.step_ms, workload, each, steps) for each in variants}
            times = interleave(trials, rounds * TRIALS_A_ROUND)
        ratio = _compare(name, times["alone"], times[NEVER_AVERAGING])
        verdict("at most 1.03x a plain step", ratio <= 1.03)


def _on_the_link(rounds: int) -> None:
    with slow_link() as hosts, Pair("ours", hosts) as pair:
        steps = {"alone": K_STEPS, AVERAGING: K_STEPS, "together": 2}
        trials = {each: partial(pair.step_ms, WIDE, each, count) for each, count in steps.items()}
        times = interleave(trials, rounds)

        def bytes_of(count: int) -> int:
            before = pair.ask("sent")
            pair.ask("train", WIDE, AVERAGING, count)
            return max(map(operator.sub, pair.ask("sent"), before))

        # A whole round of no communication, for the last transfer's acknowledgements to pass.
        trials["alone"]()
        between, average = bytes_of(K_STEPS - 1), bytes_of(1)

    _heading("1 Gbit, wide")
    _compare("GradAllReduce", times["alone"], times["together"])
    ratio = _compare(f"LocalSGD, {AVERAGING}", times["alone"], times[AVERAGING])
    print(f"  bytes that a rank sent: {between:,} between averages, {average:,} in one")
    verdict("at most 1.15x the step without communication", ratio <= 1.15)
    verdict("nothing is sent between averages", between == 0)
