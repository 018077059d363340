"""What transpiling adds to a rank's memory on one host."""

from pair import Pair, verdict
from workloads import WIDE, WIDE_X10, Workload

MIB = 2**20
ALLOWED = 64 * MIB


def _usage(workload: Workload, variant: str) -> dict[str, int]:
    with Pair("ours") as pair:
        pair.ask("train", workload, variant, 0)
        started = pair.ask("memory")
        pair.ask("train", workload, variant, 5)
        trained = pair.ask("memory")
    return {
        "started": max(rank["resident"] for rank in started),
        **{key: max(rank[key] for rank in trained) for key in ("peak", "shared")},
    }


def measure(_rounds: int) -> None:
    for name, workload in {"wide": WIDE, "wide x 10": WIDE_X10}.items():
        alone, together = _usage(workload, "alone"), _usage(workload, "together")
        # The ops allocate when the startup program runs; the shared part may not be touched yet.
        ours = together["started"] - alone["started"] + together["shared"]
        growth = together["peak"] - alone["peak"]
        print(f"\n{name}, MiB a rank: gradients {workload.gradient_bytes / MIB:.1f}")
        print(f"  shared memory {together['shared'] / MIB:.1f}")
        print(f"  peak alone {alone['peak'] / MIB:.0f}, together {together['peak'] / MIB:.0f}")
        verdict(f"we allocate at most 64: {ours / MIB:.1f}", ours <= ALLOWED)
        verdict(
            f"the peak grows by at most 64 and the gradients: {growth / MIB:.1f}",
            growth <= ALLOWED + workload.gradient_bytes,
        )
