"""How much of the transfer is hidden behind computation, on a 1 Gbit link."""

import operator
import os
from functools import partial
from pathlib import Path
from statistics import median

from link import can_make_link, slow_link
from pair import Pair, interleave, median_of, verdict
from workloads import CLASSES, Workload

# The same bytes in few layers, whose last cannot overlap, and in many, which need more messages.
MODELS = {"8 layers of 1024": (1024,) * 9, "32 layers of 512": (512,) * 33}
STEPS = 2


def _pass_trials(pair: Pair, workload: Workload, *variants: str) -> dict:
    return {variant: partial(pair.step_ms, workload, variant, STEPS) for variant in variants}


def _backward_ms(times: dict[str, list[float]]) -> float:
    return median_of(operator.sub, times["no update"], times["forward"])


def _busy_ms() -> float:
    """Processor time that the whole machine has used, the kernel's TCP work included."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return 1000 * (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def measure(rounds: int) -> None:
    if not can_make_link("overlap"):
        return
    for name, widths in MODELS.items():
        _measure_model(name, Workload(256, (*widths, CLASSES)), rounds)


def _measure_model(name: str, workload: Workload, rounds: int) -> None:
    with slow_link() as hosts, Pair("ours", hosts) as pair:

        def transfer_ms() -> float:
            return 1000 * max(pair.ask("exchange", hosts[0].address, 7000, workload.gradient_bytes))

        # Choose the batch at which, on this processor, the two take about as long.
        for _ in range(2):
            passes = _pass_trials(pair, workload, "forward", "no update")
            times = interleave({"transfer": transfer_ms, **passes}, 3)
            batch = workload.batch * median(times["transfer"]) / _backward_ms(times)
            workload = workload._replace(batch=16 * max(1, round(batch / 16)))
        passes = _pass_trials(pair, workload, "forward", "no update", "alone", "together")
        times = interleave({"transfer": transfer_ms, **passes}, rounds)
        before = _busy_ms()
        transfers = [transfer_ms() for _ in range(10)]
        processor = (_busy_ms() - before) / len(transfers) / len(hosts)

    exposed = median_of(operator.sub, times["together"], times["alone"])
    hidden = 1 - exposed / median(times["transfer"])
    print(f"\n1 Gbit, {name}, {workload.gradient_bytes >> 20} MiB, batch {workload.batch}, ms")
    print(
        f"  backward pass {_backward_ms(times):.0f}, bare transfer {median(times['transfer']):.0f}"
    )
    print(f"  processor time of the bare transfer, a rank: {processor:.0f}")
    print(f"  step alone {median(times['alone']):.0f}, together {median(times['together']):.0f}")
    verdict(f"at least 70% of the transfer is hidden: {hidden:.0%}", hidden >= 0.7)
