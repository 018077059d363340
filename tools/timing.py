"""Times the collectives of a job, and the processor that they run beside."""

import os
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..ops import Communicator
from ..ops.profile import Machine

COLLECTIVES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "send",
)
Point = tuple[str, int]  # a collective, and the bytes of its larger buffer

_PASSES = 5
_BATCH_SECONDS = 0.008
_PARTS = 8


def ladder(ranks: int, largest: int) -> list[int]:
    """Sizes that double from one float32 a rank, and end at about `largest`."""
    sizes = [4 * ranks]
    while 3 * sizes[-1] <= largest:
        sizes.append(2 * sizes[-1])
    return [*sizes, largest // sizes[0] * sizes[0]]


class Timer:
    """All ranks must make the same calls, and get the same answers."""

    def __init__(self, comm: Communicator, largest: int) -> None:
        self._comm = comm
        # Zeros, so that repeated sums stay finite. Filled, so that every page is a real one.
        self._buffers = [np.full(largest // 4, 0, np.float32) for _ in range(2)]

    def seconds(
        self, points: Sequence[Point], show: Callable[[list[Point]], Iterable[Point]] = iter
    ) -> list[float]:
        """The slowest rank's medians. It takes turns, so that a noisy moment spoils no point."""
        repeats: dict[Point, int] = {}
        samples: dict[Point, list[float]] = {point: [] for point in points}
        for point in show(list(points) * _PASSES):
            call = self._call(*point)
            if point not in repeats:
                repeats[point] = self._repeats(call)
            # A message is timed there and back.
            ways = 2 if point[0] == "send" else 1
            samples[point] += (each / ways for each in self._batch(call, repeats[point]))
        return [self._slowest(statistics.median(samples[point])) for point in points]

    def _repeats(self, call: Callable[[], object]) -> int:
        call()  # may have to connect first
        repeats = 1
        for _ in range(2):
            each = self._slowest(min(self._batch(call, repeats)))
            if each * repeats > _BATCH_SECONDS / 2:
                break
            repeats = int(_BATCH_SECONDS / each) + 1
        return repeats

    def machine(self, ranks_on_host: int) -> Machine:
        call = self._call("all_reduce", self._buffers[0].nbytes)
        processor, wall = time.process_time(), time.perf_counter()
        self._batch(call, 3)
        used = (time.process_time() - processor) / (time.perf_counter() - wall)
        threads = os.environ.get("OMP_NUM_THREADS", "")
        computing = ranks_on_host * (int(threads) if threads.isdecimal() else 1)
        has_spare_core = len(os.sched_getaffinity(0)) >= computing + ranks_on_host
        figures = (*_training_costs(self._comm.barrier), 0 if has_spare_core else min(used, 1))
        return Machine(*map(self._slowest, figures))

    def _slowest(self, seconds: float) -> float:
        return float(self._comm.all_reduce(np.array(seconds, np.float64), "max"))

    def _batch(self, call: Callable[[], object], repeats: int) -> list[float]:
        """The seconds a call in each of its parts."""
        # Untimed, these fill the caches and use up the burst that a shaped link allows.
        for _ in range(repeats // 2):
            call()
        self._comm.barrier()
        parts = min(repeats, _PARTS)
        clock = [time.perf_counter()]
        for _ in range(parts):
            for _ in range(repeats // parts):
                call()
            clock.append(time.perf_counter())
        return list(np.diff(clock) / (repeats // parts))

    def _call(self, collective: str, nbytes: int) -> Callable[[], object]:
        comm = self._comm
        whole, other = (buffer[: nbytes // 4] for buffer in self._buffers)
        parts, part = whole.reshape(comm.size, -1), other[: whole.size // comm.size]
        last = comm.size - 1

        def there_and_back() -> None:
            if comm.rank == 0:
                comm.send(whole, last)
                comm.recv(whole, last)
            elif comm.rank == last:
                comm.recv(whole, 0)
                comm.send(whole, 0)

        calls: dict[str, Callable[[], object]] = {
            "all_reduce": lambda: comm.all_reduce(whole),
            "reduce": lambda: comm.reduce(whole),
            "broadcast": lambda: comm.broadcast(whole),
            "all_gather": lambda: comm.all_gather(part, out=parts),
            "gather": lambda: comm.gather(part, out=parts),
            "scatter": lambda: comm.scatter(part, parts),
            "reduce_scatter": lambda: comm.reduce_scatter(whole, out=part),
            "all_to_all": lambda: comm.all_to_all(whole, out=other),
            "send": there_and_back,
        }
        return calls[collective]


def _training_costs(barrier: Callable[[], object]) -> tuple[float, float, float]:
    """From three small networks, in each of which one of the costs outweighs the others."""
    ops, tiny = _step(barrier, layers=30, width=1, batch=1)
    _, square = _step(barrier, layers=1, width=512, batch=512)
    _, wide = _step(barrier, layers=1, width=1024, batch=1)
    # A first layer has two products. Each byte of gradient is written, and then read by the update.
    return tiny / ops, square / (2 * 512**3), wide / (2 * 4 * 1024**2)


def _step(barrier: Callable[[], object], layers: int, width: int, batch: int) -> tuple[int, float]:
    """The ops and the seconds of a training step, while all ranks compute."""
    import paddle

    from ..transpiler.ir import adapter_for

    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        value: Any = paddle.static.data("x", [batch, width])
        for _ in range(layers):
            value = paddle.nn.Linear(width, width)(value)
        paddle.optimizer.Momentum(0.0).minimize(paddle.mean(value))
    exe, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    exe.run(startup, scope=scope)
    feed = {"x": np.ones((batch, width), np.float32)}
    barrier()
    times = []
    for _ in range(15):
        start = time.perf_counter()
        exe.run(main, feed=feed, scope=scope)
        times.append(time.perf_counter() - start)
    return len(adapter_for(main).read(main).ops), statistics.median(times)
