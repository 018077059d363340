"""Two threads of one process, beside two processes."""

import operator
from functools import partial
from statistics import median

from pair import Host, Pair, interleave, median_of, verdict
from workloads import DEEP, WIDE

# With the steps in a round.
WORKLOADS = {"deep": (DEEP, 40), "wide": (WIDE, 6)}


def measure(rounds: int) -> None:
    print(f"\n{'samples a second':24}{'processes':>10}{'threads':>9}{'share':>8}")
    shares = {}
    for name, (workload, steps) in WORKLOADS.items():
        with Pair("ours") as processes, Pair("ours", [Host()]) as process:
            trials = {
                "processes": partial(processes.step_ms, workload, "together", steps),
                "threads": partial(process.step_ms, workload, "two threads", steps),
            }
            times = interleave(trials, rounds)
        rate = {each: 2 * workload.batch * 1000 / median(times[each]) for each in trials}
        shares[name] = median_of(operator.truediv, times["processes"], times["threads"])
        print(f"  {name:22}{rate['processes']:10,.0f}{rate['threads']:9,.0f}{shares[name]:8.0%}")
    verdict("threads reach 90% of processes on the wide model", shares["wide"] >= 0.9)
