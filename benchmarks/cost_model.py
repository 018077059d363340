"""How well a profile predicts other sizes, and how good the buckets are that it chooses."""

import operator
import random
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

from link import can_make_link, slow_link
from pair import Host, Pair, interleave, median_of, verdict
from step_time import WORKLOADS

from paddle_collective.ops.cost_model import CostModel
from paddle_collective.ops.profile import Profile

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
SWEEP = tuple(f"bucket_bytes={16 << (10 + 2 * step)}" for step in range(7))


def measure(rounds: int) -> None:
    _measure_on("shm", (Host(), Host()), rounds)
    if can_make_link("cost model"):
        with slow_link() as hosts:
            _measure_on("1 Gbit", hosts, rounds)


def _measure_on(name: str, hosts: Sequence[Host], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        with Pair("ours", hosts) as pair:
            pair.ask("profile", str(path))
            _predictions(name, pair, CostModel(Profile.load(path)))
        for model in list(WORKLOADS)[:3]:
            with Pair("ours", hosts) as pair:
                _buckets(name, model, pair, f"profile={path}", -(-rounds // 2))


def _predictions(name: str, pair: Pair, cost: CostModel) -> None:
    draw = random.Random(0)
    # From 64 bytes to 128 MiB, which is beyond the profile.
    points = [(each, 8 * round(2 ** draw.uniform(3, 24))) for each in COLLECTIVES * 8]
    measured = zip(points, pair.ask("collectives", points)[0], strict=True)
    errors = [abs(cost.seconds(*point) / seconds - 1) for point, seconds in measured]
    print(
        f"\n{name}: {len(errors)} predictions at random sizes; the worst is {max(errors):.0%} off"
    )
    verdict(f"the median is within 15%: {median(errors):.1%}", median(errors) <= 0.15)


def _buckets(name: str, model: str, pair: Pair, chosen: str, rounds: int) -> None:
    workload, steps = WORKLOADS[model]
    # Limits that give the same buckets are one trial.
    plans = {each: tuple(pair.ask("buckets", workload, each)[0]) for each in (*SWEEP, chosen)}
    variants = {plan: variant for variant, plan in reversed(plans.items())}
    trials = {
        plan: partial(pair.step_ms, workload, variants[plan], -(-steps // 4)) for plan in variants
    }
    times = interleave(trials, rounds)
    best, ours = min((plans[each] for each in SWEEP), key=lambda p: median(times[p])), plans[chosen]
    # The least of many noisy figures is too low, so the winner runs again.
    again = interleave({plan: trials[plan] for plan in (best, ours)}, 2 * rounds * (best != ours))
    ratio = 1 if best == ours else median_of(operator.truediv, again[ours], again[best])
    print(f"\n{f'{name}, {model}':28}{'buckets':>8}{'ms':>9}")
    for plan in dict.fromkeys(plans.values()):
        title = "the profile's" if variants[plan] == chosen else variants[plan]
        mark = "  <- chosen" if plan == ours else ""
        print(f"  {title:26}{len(plan):8}{median(times[plan]):9.1f}{mark}")
    verdict(f"the chosen buckets are within 5% of the best: {ratio:.3f}", ratio <= 1.05)
