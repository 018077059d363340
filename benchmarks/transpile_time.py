"""How long transpile() takes, and how that grows. Sizes may be given as arguments."""

import sys
import time
from statistics import median

from pair import verdict
from workloads import CLASSES, Workload


def _seconds(parameters: int) -> float:
    import paddle
    from paddle_steps import static_programs

    from paddle_collective.transpiler import GradAllReduce
    from paddle_collective.transpiler.ir.own_ops import load_ops

    load_ops()
    workload = Workload(8, (8,) * (parameters // 2) + (CLASSES,))
    startup, main, _ = static_programs(workload, paddle.optimizer.Adam)
    times = []
    for _ in range(3):
        programs = startup.clone(), main.clone()
        start = time.perf_counter()
        GradAllReduce().transpile(*programs, 0, "127.0.0.1:6170,127.0.0.1:6171")
        times.append(time.perf_counter() - start)
    return median(times)


def measure(_rounds: int, sizes: tuple[int, ...] = (250, 1000, 2000)) -> None:
    seconds = {size: _seconds(size) for size in sorted({1000, *sizes})}
    print("\ntranspile(), under Adam")
    for size, taken in seconds.items():
        print(f"  {size:6,} parameters {taken:6.2f} s, {1e6 * taken / size:.0f} us each")
    verdict("under 1 s for 1,000 parameters", seconds[1000] < 1)
    largest = max(seconds)
    growth = seconds[largest] / largest / (seconds[1000] / 1000)
    verdict(
        f"linear: the time a parameter at {largest:,} is {growth:.2f}x that at 1,000", growth < 1.5
    )


if __name__ == "__main__":
    measure(0, tuple(map(int, sys.argv[1:])))
