"""Things that users do with a Communicator. Each function is one rank's part."""

import gc
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from paddle_collective.ops import CommunicationError, Communicator


def failure_of(action):
    began = time.monotonic()
    try:
        action()
    except CommunicationError as error:
        return str(error), time.monotonic() - began
    return None


def ones(count=6, dtype="float32"):
    return np.ones(count, dtype)


# What most ranks call, what the last calls, and how messages show the two.
DIFFERENCES = {
    "kind": (
        lambda comm: comm.all_reduce(ones()),
        lambda comm: comm.broadcast(ones()),
        ("all_reduce (6 x float32, sum)", "broadcast from rank 0 (6 x float32)"),
    ),
    "count": (
        lambda comm: comm.all_gather(ones(4)),
        lambda comm: comm.all_gather(ones(5)),
        ("all_gather (4 x float32)", "all_gather (5 x float32)"),
    ),
    "small and large": (
        lambda comm: comm.all_reduce(ones(1)),
        lambda comm: comm.all_reduce(ones(3_000_000)),
        ("(1 x", "(3000000 x"),
    ),
    "dtype": (
        lambda comm: comm.broadcast(ones()),
        lambda comm: comm.broadcast(ones(dtype="int32")),
        ("x float32", "x int32"),
    ),
    "root": (
        lambda comm: comm.gather(ones(), 0),
        lambda comm: comm.gather(ones(), 1),
        ("gather to rank 0", "gather to rank 1"),
    ),
    "reduction": (
        lambda comm: comm.reduce_scatter(ones(), "sum"),
        lambda comm: comm.reduce_scatter(ones(), "max"),
        (", sum)", ", max)"),
    ),
    "route": (
        lambda comm: comm.all_to_all(ones()),
        lambda comm: comm.barrier(),
        ("all_to_all (2 x float32 a rank)", "barrier"),
    ),
    "splits": (
        lambda comm: comm.all_to_all(ones(), send_counts=[2, 2, 2], recv_counts=[2, 2, 2]),
        lambda comm: comm.all_to_all(ones(), send_counts=[2, 2, 2], recv_counts=[1, 2, 2]),
        ("rank 0 sends 2 values to rank 2", "which expects 1"),
    ),
    "group": (
        lambda comm: comm.new_group([0, 1]),
        lambda comm: comm.new_group([1, 0]),
        ("the lists given to new_group differ", "same list"),
    ),
}


def calls_differ(backend):
    results = {}
    for name, calls in DIFFERENCES.items():
        with Communicator.from_env(backend=backend, timeout=30) as comm:
            own = calls[comm.rank == comm.size - 1]
            results[name] = failure_of(lambda: own(comm)), failure_of(comm.barrier)  # noqa: B023
    return results


def rounds_alike(comm):
    random = np.random.default_rng(comm.rank)
    floats = [comm.all_reduce(random.normal(size=count).astype("float32")) for count in (9, 99_999)]
    special = np.array([np.nan if comm.rank == 1 else 1, np.inf, comm.rank], "float32")
    extremes = [comm.all_reduce(special.copy(), op) for op in ("min", "max")]
    return floats, extremes, comm.all_reduce(np.full(1, 40_000, "float16"), "mean")


def handles(comm):
    if comm.rank == 1:
        comm.recv(ones(), 0)
    # Nothing but the handles keeps these arrays, and one has no handle.
    started = [comm.all_reduce(np.full(50_000, float(n)), async_op=True) for n in range(8)]
    comm.all_reduce(ones(1_000_000), async_op=True)
    gc.collect()
    was_done = started[0].done()
    if comm.rank == 0:
        comm.send(ones(), 1)
    last = comm.all_gather(np.array(comm.rank))
    all_done = all(handle.done() for handle in started)
    return was_done, all_done, [set(handle.wait()) for handle in reversed(started)], last.tolist()


def releases_the_gil(comm):
    ticks = []
    timer = threading.Timer(0.1, lambda: ticks.append(time.monotonic()))
    timer.start()
    if comm.rank == 1:
        time.sleep(0.6)
    comm.barrier()
    ended = time.monotonic()
    timer.join()
    return ended - ticks[0]


def messages(comm):
    """Tags are taken out of order, while a receive stays open over a collective."""
    found = []
    late = comm.recv(ones(1), 2, tag=9, async_op=True) if comm.rank == 0 else None
    if comm.rank == 1:
        letters = [(5, 1), (6, 2), (5, 3)]
        for each in [comm.send(ones(70_000) * n, 0, tag, async_op=True) for tag, n in letters]:
            each.wait()
    if comm.rank == 0:
        found = [set(comm.recv(ones(70_000), 1, tag)) for tag in (6, 5, 5)]
    comm.barrier()
    if comm.rank == 2:
        comm.send(ones(1) * 4, 0, tag=9)
    if late:
        found.append(set(late.wait()))
    wrong = {1: lambda: comm.send(ones(3), 2), 2: lambda: comm.recv(ones(4), 1)}
    return found, failure_of(wrong.get(comm.rank, lambda: None))


def subgroups(comm):
    """Two groups that share rank 1 work at the same time, from two threads."""
    groups = [group for ranks in ([1, 0], [1, 2]) if (group := comm.new_group(ranks))]

    def work(group):
        with group:
            sums = {group.all_reduce(np.array(comm.rank + step)) - 2 * step for step in range(200)}
            inner = group.new_group([1])
            alone = inner and inner.all_gather(np.array(comm.rank)).tolist()
            return group.rank, sums, group.all_gather(np.array(comm.rank)).tolist(), alone

    with ThreadPoolExecutor() as pool:
        return list(pool.map(work, groups)), int(comm.all_reduce(np.array(1)))


def close_waits(comm):
    with comm.new_group(range(comm.size)) as group:
        if comm.rank == 1:
            time.sleep(0.2)
        a = ones()
        handle = group.all_reduce(a, async_op=True)
    return set(a), handle.wait() is a, failure_of(group.barrier)[0]


def an_exception_releases_the_peers(comm):
    group = comm.new_group(range(comm.size))
    comm.barrier()  # or the failure may reach a rank that is still in new_group
    if comm.rank != 1:
        return failure_of(group.barrier)
    try:
        with group:
            group.recv(ones(), 0, async_op=True)
            raise KeyError
    except KeyError:
        return None


def an_unseen_failure_is_raised_by_close(comm):
    group = comm.new_group(range(comm.size))
    group.all_reduce(ones(comm.rank), async_op=True)
    return failure_of(group.close)[0]


def a_forked_child_is_refused(comm):
    if (child := os.fork()) == 0:
        refused = "a forked child cannot" in failure_of(comm.barrier)[0]
        comm.close()
        os._exit(7 if refused else 1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), int(comm.all_reduce(np.array(1)))


def barrier_names_who_is_missing(comm, backend):
    with Communicator.from_env(backend=backend) as patient:
        comm.barrier()
        with Communicator.from_env(backend=backend, timeout=2) as hasty:
            failure = None if comm.rank == 1 else failure_of(hasty.barrier)
            patient.barrier()
    return failure


SCENARIOS = (
    rounds_alike,
    handles,
    releases_the_gil,
    messages,
    subgroups,
    close_waits,
    an_exception_releases_the_peers,
    an_unseen_failure_is_raised_by_close,
    a_forked_child_is_refused,
)


def all_of(backend):
    results = {"calls_differ": calls_differ(backend)}
    with Communicator.from_env(backend=backend, timeout=60) as comm:
        for scenario in SCENARIOS:
            comm.barrier()
            results[scenario.__name__] = scenario(comm)
        results["missing"] = barrier_names_who_is_missing(comm, backend)
    return results


def beside_training():
    import paddle
    from training import Training

    paddle.enable_static()
    training = Training().transpile()
    with Communicator.from_env() as comm:
        training.start()
        counted = [training.train([step]) and comm.all_reduce(ones(1))[0] for step in range(5)]
        paddle.disable_static()
        tensor = paddle.full([2, 3], comm.rank + 1, "bfloat16")
        address = tensor.data_ptr()
        comm.all_reduce(tensor)
        gathered = comm.all_gather(paddle.to_tensor([[comm.rank, 5], [6, 7]]).T)
        in_place = tensor.data_ptr() == address and tensor.astype("float32").numpy().tolist()
        return counted, training.parameters(), in_place, gathered.numpy().tolist()


def dies_amid(call):
    with Communicator.from_env() as comm:
        comm.barrier()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return failure_of(comm.barrier if call == "barrier" else lambda: comm.recv(ones(), 1))


def reduces_over_2_gib():
    with Communicator.from_env() as comm:
        a = np.empty((2**31 // 251 + 10, 251), np.uint8)
        a[:] = np.arange(251) * (comm.rank + 1)
        comm.all_reduce(a)
        expected = (np.arange(251) * 3).astype(np.uint8)
        return a.nbytes, all((part == expected).all() for part in np.array_split(a, 512))


def runs_long(rounds):
    def usage():
        with open("/proc/self/statm") as pages:
            resident = int(pages.read().split()[1]) * resource.getpagesize()
        return resident, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    with Communicator.from_env() as comm:
        size, marks = comm.size, []
        calls = (
            lambda a: comm.all_reduce(a, "max"),
            lambda a: comm.all_reduce(a, "min", async_op=True),
            lambda a: comm.reduce(a, 1),
            lambda a: comm.broadcast(a, 2),
            comm.all_gather,
            comm.gather,
            comm.reduce_scatter,
            lambda a: comm.all_to_all(a, async_op=True).wait(),
            lambda a: comm.scatter(a, [a] * size),
            lambda a: comm.all_to_all(a, send_counts=[len(a)] + [0] * (size - 1)),
        )
        for turn in range(rounds):
            for call in calls:
                call(ones(size * (5000 if turn % 50 == 0 else turn % 7)))
            if turn % 100 == 0:
                comm.new_group(range(size)).close()
            if turn in (rounds // 10 - 1, rounds - 1):
                marks.append(usage())
        return marks
