"""Holds every collective against NumPy. Each rank makes the inputs of all, and checks itself."""

import functools
import itertools
from collections import defaultdict

import ml_dtypes
import numpy as np

from paddle_collective.ops import Communicator

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = (*FLOATS, "int8", "uint8", "int32", "int64", "bool")
UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
# As in ChunkSizes.
SHM_SMALL, SHM_ROUND, NET_ROUND, SLICE = 16 << 10, 128 << 10, 2 << 20, 32 << 20

COLLECTIVES = {}


def collective(reduces=False):
    def add(function):
        COLLECTIVES[function.__name__] = function, reduces
        return function

    return add


@functools.cache
def _pool(dtype):
    # So small that sums and products are exact in any order, or wrap around as integers do.
    values = np.random.default_rng(0).integers(-2, 3, 1_000_003)
    return (values % 3 > 0 if dtype == "bool" else values).astype(dtype)


class Case:
    def __init__(self, comm, number, dtype, count, op):
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.number, self.dtype, self.count, self.op = number, dtype, count, op
        self.root = number % comm.size

    def of(self, rank, *parts):
        """A rank's input, with `count` values in each part."""
        start, length = (self.number * 7 + rank * 1009) % 50_000, self.count * int(np.prod(parts))
        return np.resize(_pool(self.dtype)[start:][:length], (*parts, self.count))

    def all(self, *parts):
        return np.stack([self.of(rank, *parts) for rank in range(self.size)])

    def reduced(self, arrays):
        if self.op == "mean":
            return arrays.astype(np.float64).mean(axis=0).astype(self.dtype)
        wide = arrays.astype(np.float32) if self.dtype in FLOATS[:2] else arrays
        return UFUNCS[self.op].reduce(wide, axis=0, dtype=wide.dtype).astype(self.dtype)

    def call(self, name, *arguments, **options):
        """Every third call goes through a handle."""
        method = getattr(self.comm, name)
        if self.number % 3:
            return method(*arguments, **options)
        return method(*arguments, **options, async_op=True).wait()

    def out(self, *parts):
        """Every other call gives its own array for the result."""
        return np.ones((*parts, self.count), self.dtype) if self.number % 2 else None

    def agree(self, found, expected):
        if expected is None or found is None:
            return found is expected
        if (found.dtype, found.shape) != (expected.dtype, expected.shape):
            return False
        if self.op != "mean":
            return found.tobytes() == expected.tobytes()
        # Hosts round their own parts of a mean.
        allowed = 4 * float(ml_dtypes.finfo(self.dtype).eps)
        return np.abs(found.astype(float) - expected.astype(float)).max(initial=0) <= allowed


@collective(reduces=True)
def all_reduce(case):
    a = case.of(case.rank)
    case.call("all_reduce", a, case.op)
    return a, case.reduced(case.all())


@collective(reduces=True)
def reduce(case):
    a = case.of(case.rank)
    case.call("reduce", a, case.root, case.op)
    return a, case.reduced(case.all()) if case.rank == case.root else case.of(case.rank)


@collective(reduces=True)
def reduce_scatter(case):
    found = case.call("reduce_scatter", case.of(case.rank, case.size), case.op, out=case.out(1))
    return found, case.reduced(case.all(case.size)[:, [case.rank]])


@collective()
def broadcast(case):
    a = case.of(case.rank)
    case.call("broadcast", a, case.root)
    return a, case.of(case.root)


@collective()
def all_gather(case):
    return case.call("all_gather", case.of(case.rank), out=case.out(case.size)), case.all()


@collective()
def gather(case):
    found = case.call("gather", case.of(case.rank), case.root, out=case.out(case.size))
    return found, case.all() if case.rank == case.root else None


@collective()
def scatter(case):
    parts, out = case.of(case.root, case.size), case.of(case.rank + 1)
    given = list(parts) if case.number % 2 else parts
    case.call("scatter", out, given if case.rank == case.root else None, case.root)
    return out, parts[case.rank]


@collective()
def all_to_all(case):
    found = case.call("all_to_all", case.of(case.rank, case.size), out=case.out(case.size))
    return found, case.all(case.size)[:, case.rank]


@collective()
def uneven_all_to_all(case):
    rows = np.random.default_rng(case.number).integers(3, size=(case.size, case.size))
    inputs = [case.of(rank, rows[rank].sum()) for rank in range(case.size)]
    found = case.call(
        "all_to_all",
        inputs[case.rank],
        send_counts=rows[case.rank],
        recv_counts=rows[:, case.rank] if case.number % 4 else None,
        out=case.out(rows[:, case.rank].sum()),
    )
    parts = (
        np.split(a, counts.cumsum())[case.rank] for a, counts in zip(inputs, rows, strict=True)
    )
    return found, np.concatenate(list(parts))


@collective()
def send_and_recv(case):
    if case.size == 1:
        return None, None
    source = (case.rank - 1) % case.size
    sending = case.comm.send(case.of(case.rank), (case.rank + 1) % case.size, async_op=True)
    found = case.call("recv", case.of(case.rank), source)
    sending.wait()
    return found, case.of(source)


def around(dtype, *sizes):
    return [size // np.dtype(dtype).itemsize + off for size in sizes for off in (-1, 0, 1)]


def ops_of(dtype, reduces):
    return [*UFUNCS, *["mean"] * (dtype in FLOATS)] if reduces else [None]


def cases(size, reduces, large):
    """Small counts meet every dtype and reduction. The chunk sizes take those in turn."""
    kinds = [(dtype, op) for dtype in DTYPES for op in ops_of(dtype, reduces)]
    for dtype, op in kinds:
        yield from ((dtype, count, op) for count in (0, 1, 97, 4099))
    pieces = (-(-chunk // (64 * size)) * 64 for chunk in (SHM_SMALL, SHM_ROUND))
    edges = list(itertools.product([*pieces, SHM_ROUND, *large], range(3)))
    for turn in range(max(len(kinds), len(edges))):
        (dtype, op), (chunk, off) = kinds[turn % len(kinds)], edges[turn % len(edges)]
        yield dtype, around(dtype, chunk)[off], op


def check(comm, large=()):
    """For each collective, the cases that went wrong, and how many there were in all."""
    wrong, counts = defaultdict(list), {}
    for name, (function, reduces) in COLLECTIVES.items():
        for number, described in enumerate(cases(comm.size, reduces, large)):
            case = Case(comm, number, *described)
            if not case.agree(*function(case)):
                wrong[name].append(described)
            counts[name] = number + 1
        comm.barrier()
    return {name: (wrong[name], count) for name, count in counts.items()}


def check_backends(backends, crosses):
    results = {}
    for backend in backends:
        with Communicator.from_env(backend=backend, timeout=120) as comm:
            net_piece = -(-NET_ROUND // (64 * comm.size)) * 64
            large = [net_piece] if crosses or backend == "gloo" else [5 * SHM_ROUND]
            results[backend] = check(comm, large)
    return results


def check_slices():
    """Where hosts have several ranks, the largest chunk."""
    with Communicator.from_env() as comm:
        parts = {"all_gather": comm.size, "reduce_scatter": 4 * comm.size}
        sizes = {"all_reduce": SLICE, "broadcast": SLICE, "reduce": NET_ROUND}
        sizes |= {name: -(-SLICE // (64 * count)) * 64 for name, count in parts.items()}
        return [
            case.agree(*COLLECTIVES[name][0](case))
            for name, size in sizes.items()
            for number, count in enumerate(around("int64", size))
            for case in [Case(comm, number, "int64", count, "sum")]
        ]
