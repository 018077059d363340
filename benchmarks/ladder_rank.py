"""One rank of collectives.py: ENGINE FOLDER [COLLECTIVE...]. It writes its times to a file."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import engines
import numpy as np

# Bytes of the larger buffer, as nccl-tests counts them. One that is split has a value a rank.
SIZES = sorted((4, 1 << 10, 5_000_000, *(16 << (10 + 2 * step) for step in range(7))))
# Many short batches, so that most of them miss the moments in which the machine does other work.
BATCH_SECONDS = 0.0005
POINT_SECONDS = 0.04
MIN_BATCHES = 7


class Ladder:
    def __init__(self, engine: engines.Engine, batch_seconds: float = BATCH_SECONDS) -> None:
        self.engine, self._batch_seconds = engine, batch_seconds
        self._number = np.zeros(1, "float32")
        self._add_up = self._calls(self._number)["allreduce"]
        if self._mean(engine.rank) != (engine.size - 1) / 2:
            sys.exit("allreduce gave a wrong sum")

    def _calls(self, whole: np.ndarray) -> dict[str, Callable]:
        part = -(-whole.size // self.engine.size)
        others = (np.full(count, 0, "float32") for count in (part * self.engine.size, part))
        return self.engine.calls(whole, *others)

    def _mean(self, number: float) -> float:
        self._number[0] = number
        self._add_up()
        return float(self._number[0]) / self.engine.size

    def _batch(self, call: Callable, repeats: int) -> float:
        self._add_up()  # as a barrier
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    def microseconds(self, nbytes: int, only: list[str]) -> dict[str, float]:
        """For each collective the median of its batches, after some calls to warm up."""
        # Zeros, so that repeated sums stay finite. Filled, so that every page is a real one.
        counts = (nbytes // 4, max(nbytes // 4, self.engine.size))
        unsplit, split = (self._calls(np.full(count, 0, "float32")) for count in counts)
        times = {}
        for name in only or unsplit:
            call = (unsplit if name in ("allreduce", "broadcast") else split)[name]
            call()
            repeats = 1
            for _ in range(2):
                each = self._mean(min(self._batch(call, repeats) for _ in range(2)))
                repeats = 1 + int(self._batch_seconds / each)
            count = max(MIN_BATCHES, int(POINT_SECONDS / each / repeats))
            batches = [self._batch(call, repeats) for _ in range(count)]
            times[name] = 1e6 * statistics.median(batches)
        return times


if __name__ == "__main__":
    ladder = Ladder(getattr(engines, sys.argv[1])())
    rungs = [ladder.microseconds(nbytes, sys.argv[3:]) for nbytes in SIZES]
    times = {name: [rung[name] for rung in rungs] for name in rungs[0]}
    Path(sys.argv[2], f"{ladder.engine.rank}.json").write_text(json.dumps(times))
