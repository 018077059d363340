"""The real allreduce on a simulated network, beside the bandwidth's limit and the prediction."""

import ctypes

from binding import compiled
from pair import verdict

from paddle_collective.ops.cost_model import LinkModel, bus_factor

LATENCY, BYTES_A_SECOND = 50e-6, 1.25e9
SIZES = (4, 64 << 10, 1 << 20, 100_000_000)
HOSTS = (4, 23, 64, 256, 1000, 1024)


def measure(_rounds: int) -> None:
    simulate = compiled("simulation.cc").simulate
    simulate.restype = ctypes.c_double
    simulate.argtypes = ctypes.c_int, ctypes.c_size_t, ctypes.c_double, ctypes.c_double
    model, times, errors = LinkModel(LATENCY, BYTES_A_SECOND), {}, []
    print("\nSIMULATED, 10 Gbit and 50 us: ms of an allreduce, and the prediction over that")
    print(f"{'hosts':>7}" + "".join(f"{size:20,}" for size in SIZES))
    for hosts in HOSTS:
        print(f"{hosts:7}", end="")
        # Every host's sums are really taken, which past this takes minutes.
        for size in (each for each in SIZES if each * hosts <= 256 * SIZES[-1]):
            times[hosts, size] = seconds = simulate(hosts, size, LATENCY, BYTES_A_SECOND)
            errors.append(model.seconds("all_reduce", size, hosts) / seconds)
            print(f"{1000 * seconds:14.3f}{errors[-1]:6.2f}", end="", flush=True)
        print()
    ratio = times[256, SIZES[-1]] * BYTES_A_SECOND / SIZES[-1] / bus_factor("all_reduce", 256)
    verdict(f"100 MB among 256 take at most 1.15x the limit: {ratio:.3f}", ratio <= 1.15)
    worst = max(abs(each - 1) for each in errors)
    verdict(f"every prediction is within 15%: {worst:.0%}", worst <= 0.15)
