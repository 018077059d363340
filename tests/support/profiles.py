"""Made-up profiles, whose predictions can be worked out by hand."""

from paddle_collective.ops.profile import Curve, Machine, Profile

SIZES = tuple(4 << step for step in range(0, 25, 2))


def linear(latency=1e-4, bandwidth=1e8, ranks=2, hosts=2, busy=0):
    curve = Curve(SIZES, tuple(latency + (size - SIZES[0]) / bandwidth for size in SIZES))
    machine = Machine(op_seconds=2e-5, multiply_add_seconds=1e-10, byte_seconds=1e-9, busy=busy)
    return Profile(ranks, hosts, machine, {"all_reduce": curve, "all_gather": curve})


def saved(folder, name="profile.json", **figures):
    linear(**figures).save(folder / name)
    return str(folder / name)
