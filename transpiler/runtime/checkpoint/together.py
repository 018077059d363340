"""Keeps the ranks in step between two steps, so that all succeed or all raise."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from ....ops import Communicator
from ....ops._core import Occasion, gather_between_steps
from ...errors import CheckpointError
from ..job import Job
from ..plan import Plan


class Together:
    def __init__(self, rank: int, gather: Callable[[bytes], bytes]) -> None:
        self._rank, self._gather = rank, gather

    @classmethod
    def through(cls, rank: int, handle: int, occasion: Occasion) -> "Together":
        """On a plan's own communicator, a rank that is in a step instead is noticed at once."""
        return cls(rank, lambda own: gather_between_steps(handle, occasion, own))

    def each(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result, which must be JSON. If any rank raises, all do."""
        failure = None
        try:
            message = {"result": action()}
        except Exception as error:
            is_ours = isinstance(error, CheckpointError)
            failure, message = error, {"error": str(error) if is_ours else repr(error)}
        messages = list(map(json.loads, self._share(json.dumps(message).encode())))
        if failure:
            raise failure
        for rank, each in enumerate(messages):
            if "error" in each:
                raise CheckpointError(f"on rank {rank}: {each['error']}")
        return [each["result"] for each in messages]

    def first(self, action: Callable[[], Any]) -> Any:
        """Only rank 0 acts."""
        return self.each(lambda: action() if self._rank == 0 else None)[0]

    def _share(self, own: bytes) -> list[bytes]:
        sizes = np.frombuffer(self._gather(np.int64(len(own)).tobytes()), "int64")
        longest = int(sizes.max())
        padded = self._gather(own.ljust(longest))
        return [padded[at : at + longest] for at in range(0, len(padded), longest)]


def together(job: Job, occasion: Occasion) -> AbstractContextManager[Together]:
    return ranks_of(job.plan, next(iter(job.handles), None), occasion)


@contextmanager
def ranks_of(plan: Plan, handle: int | None, occasion: Occasion) -> Iterator[Together]:
    if handle:
        yield Together.through(plan.rank, handle, occasion)
    elif plan.size == 1:
        yield Together(0, lambda own: own)
    else:
        where = plan.rank, plan.cluster.endpoints
        with Communicator(*where, backend="auto", timeout=plan.timeout) as ranks:
            yield Together(plan.rank, lambda own: ranks.all_gather(_as_array(own)).tobytes())


def _as_array(data: bytes) -> Any:
    return np.frombuffer(bytearray(data), "uint8")
