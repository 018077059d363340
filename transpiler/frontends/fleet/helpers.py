"""The collectives behind `fleet.util`, `fleet.metrics` and `barrier_worker`, on plain values."""

import functools
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....ops import Communicator
from . import job


@functools.cache
def _ranks() -> Communicator:
    cluster = job.cluster()
    return Communicator(cluster.rank, cluster.endpoints)


def barrier(comm_world: str = "worker") -> None:
    _workers(comm_world).barrier()


def all_reduce(input: Any, mode: str = "sum", comm_world: str = "worker") -> Any:
    ranks = _workers(comm_world)
    return ranks.all_reduce(_array(ranks, input), mode)


def all_gather(input: Any, comm_world: str = "worker") -> Any:
    ranks = _workers(comm_world)
    return ranks.all_gather(_array(ranks, input)).tolist()


def gather_arrays(own: Sequence[Any]) -> list[list[Any]]:
    """Every rank's list of arrays. They may differ in number, shape and dtype."""
    np.savez(file := io.BytesIO(), *own)
    data = np.frombuffer(file.getbuffer(), "uint8")
    sizes = _ranks().all_gather(np.array(data.size))
    padded = _ranks().all_gather(np.pad(data, (0, sizes.max() - data.size)))
    files = (io.BytesIO(each[:size]) for each, size in zip(padded, sizes, strict=True))
    return [list(np.load(each).values()) for each in files]


def _workers(comm_world: str) -> Communicator:
    if comm_world not in ("worker", "all"):
        raise ValueError(
            f'this job has only workers, so comm_world must be "worker", not {comm_world!r}.'
        )
    return _ranks()


def _array(ranks: Communicator, given: Any) -> Any:
    """A copy, in a dtype that holds every rank's values: on one, a sum may still be 0."""
    array = np.asarray(given)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"input must be numbers, not {type(given).__name__}. Fetch it first.")
    codes = ranks.all_gather(np.array(ord(array.dtype.char), "uint8"))
    dtype = np.result_type(*map(chr, codes))
    return np.array(array, dtype if dtype.kind == "f" else "int64", order="C")
