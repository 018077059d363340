"""What transpiling and tuning add to a rank's memory on one host, and whether that grows."""

from pair import Pair, verdict
from workloads import CLASSES, RECOMMENDER, RESNET18, TRANSFORMER, WIDE, WIDE_X10, Workload

MIB = 2**20
ALLOWED = 64 * MIB
PEAKS = {
    "wide": WIDE,
    "wide x 10": WIDE_X10,
    "ResNet-18": RESNET18,
    "Transformer": TRANSFORMER,
    "recommender": RECOMMENDER,
}
# With the steps of each of ten stretches. A batch has from one row up to all.
LONG_RUNS = {
    "784-512-512-10": (Workload(1024, (784, 512, 512, CLASSES)), 1000),
    "ResNet-18": (RESNET18, 100),
}


def _usage(workload: Workload, variant: str, is_tuned: bool) -> dict[str, int]:
    with Pair("ours") as pair:
        pair.ask("set_variable", "PADDLE_COLLECTIVE_TUNE", str(int(is_tuned)))
        pair.ask("train", workload, variant, 0)
        started = pair.ask("memory")
        pair.ask("train", workload, variant, 10)
        trained = pair.ask("memory")
    return {
        "started": max(rank["resident"] for rank in started),
        **{key: max(rank[key] for rank in trained) for key in ("peak", "shared")},
    }


def _peaks(name: str, workload: Workload) -> None:
    plain, untuned = (_usage(workload, each, False) for each in ("untranspiled", "together"))
    tuned = _usage(workload, "together", True)
    peaks = (f"{each['peak'] / MIB:.0f}" for each in (plain, untuned, tuned))
    print(f"\n{name}, MiB a rank at the peak: untranspiled, untuned, tuned: {', '.join(peaks)}")
    # The ops allocate when the startup program runs; the shared part may not be touched yet.
    ours = untuned["started"] - plain["started"] + untuned["shared"]
    verdict(f"we allocate at most 64: {ours / MIB:.1f}", ours <= ALLOWED)
    ratio = tuned["peak"] / min(plain["peak"], untuned["peak"])
    verdict(f"the peak is at most 1.15x the lower of the other two: {ratio:.3f}", ratio <= 1.15)


def _long_run(name: str, workload: Workload, steps: int) -> None:
    resident = []
    with Pair("ours") as pair:
        for _ in range(10):
            pair.ask("train", workload, "varying together", steps)
            resident.append(max(rank["resident"] for rank in pair.ask("memory")) / MIB)
    print(f"\n{name}, batches of random sizes, MiB after each {steps} steps")
    print("  " + " ".join(f"{each:.0f}" for each in resident))
    growth = resident[-1] / resident[0]
    verdict(f"it stays within 2% of the first: {growth:.3f}", growth <= 1.02)


def measure(_rounds: int) -> None:
    for name, workload in PEAKS.items():
        _peaks(name, workload)
    for name, (workload, steps) in LONG_RUNS.items():
        _long_run(name, workload, steps)
