"""The recommender on a 1 Gbit link, where only the rows that it uses of its table travel."""

import operator
from functools import partial
from statistics import median

from link import can_make_link, slow_link
from pair import Pair, interleave, median_of, verdict
from workloads import RECOMMENDER, TABLE

STEPS = 6


def measure(rounds: int) -> None:
    if not can_make_link("embedding rows"):
        return
    with slow_link() as hosts, Pair("ours", hosts) as apart, Pair("ours") as near:
        pairs = {"shared memory": near, "1 Gbit": apart}
        trials = {
            name: partial(p.step_ms, RECOMMENDER, "together", STEPS) for name, p in pairs.items()
        }
        times = interleave(trials, 3 * rounds)
        before = apart.ask("sent")
        trials["1 Gbit"]()
        sent = max(map(operator.sub, apart.ask("sent"), before)) / STEPS
    print(
        "\nrecommender, ms a step: " + ", ".join(f"{n} {median(t):.1f}" for n, t in times.items())
    )
    fewer = 4 * TABLE[0] * TABLE[1] / sent
    ratio = median_of(operator.truediv, times["1 Gbit"], times["shared memory"])
    verdict(
        f"{sent:,.0f} bytes a step are at least 50x fewer than the table: {fewer:.1f}", fewer >= 50
    )
    verdict(f"the step takes at most 1.15x that on shared memory: {ratio:.3f}", ratio <= 1.15)
