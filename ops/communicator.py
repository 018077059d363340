"""Collectives on arrays, outside any program."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import arrays, settings
from ._core import Session, onebit_chunk
from .cluster import Cluster, whole_number
from .exiting import leave_jobs_at_exit
from .transports import load_transport, transport_of

Array = Any  # a NumPy array or a Paddle tensor

MAX_COUNT = 2**48


class _Reductions(dict[str, int]):
    def __missing__(self, typed: object) -> int:
        if (name := str(typed).strip().lower()) not in self:
            raise ValueError(f"op must be one of {', '.join(self)}, not {typed!r}.")
        return self[name]


# Numbered as in csrc/core/base/dtype.h.
REDUCTIONS = _Reductions(sum=1, mean=0, prod=2, min=3, max=4)


class Communicator:
    """The ranks of a job. Making one waits for all of them.

    All ranks must call the same collectives in the same order. With `async_op=True` a call returns
    a handle at once, whose `wait()` gives what the plain call returns.

    Args:
        rank: This process's place in `endpoints`.
        endpoints: "address:port" for each rank, as a list or a comma-separated string.
        backend: "auto" (unless PADDLE_COLLECTIVE_BACKEND is set), "shm", "gloo" or "libfabric".
        timeout: Seconds to wait for a silent rank. Defaults to PADDLE_COLLECTIVE_TIMEOUT, then 600.
    """

    def __init__(
        self,
        rank: int | str | None,
        endpoints: str | Iterable[str] | None,
        *,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        cluster = Cluster.describe(rank, endpoints)
        seconds, chosen = settings.choose_timeout(timeout), settings.choose_backend(backend)
        if chosen in ("nccl", "paddle") and backend is not None:
            raise ValueError(
                f'backend="{chosen}" serves only programs. Use auto, shm, gloo or libfabric.'
            )
        groups = settings.memory_groups(chosen, cluster)
        load_transport(transport := transport_of(chosen), groups)
        leave_jobs_at_exit()
        job = cluster.rank, cluster.endpoints, cluster.job_id
        session = Session.open(*job, groups, transport, seconds)
        self._begin(session, cluster.rank, cluster.size)

    def _begin(self, session: Any, rank: int, size: int) -> None:
        self._session, self._rank, self._size = session, rank, size

    @classmethod
    def from_env(
        cls, *, backend: str | None = None, timeout: float | None = None
    ) -> "Communicator":
        """Join the job that the launcher started."""
        return cls(None, None, backend=backend, timeout=timeout)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    def close(self) -> None:
        """Wait for the transfers under way, and raise any failure that no `wait()` has raised."""
        self._session.close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._session.close()
        else:
            self._session.abandon()

    def __repr__(self) -> str:
        return f"<Communicator of rank {self._rank} of {self._size}>"

    def all_reduce(self, a: Array, op: str = "sum", *, async_op: bool = False) -> Any:
        """Replace `a` by its "sum", "mean", "prod", "min" or "max" over ranks, and return it."""
        return self._session.all_reduce(a, REDUCTIONS[op], async_op)

    def reduce(self, a: Array, root: int = 0, op: str = "sum", *, async_op: bool = False) -> Any:
        """As `all_reduce`, but only the root's array changes."""
        return self._session.reduce(a, self._member("root", root), REDUCTIONS[op], async_op)

    def broadcast(self, a: Array, root: int = 0, *, async_op: bool = False) -> Any:
        """Replace `a` by the root's, and return it."""
        return self._session.broadcast(a, self._member("root", root), async_op)

    def all_gather(self, a: Array, *, out: Array = None, async_op: bool = False) -> Any:
        """Return all ranks' arrays, in the shape `(size, *a.shape)`."""
        return self._session.gather(a, -1, out, async_op)

    def gather(self, a: Array, root: int = 0, *, out: Array = None, async_op: bool = False) -> Any:
        """As `all_gather` on the root. The others get None, and their `out` is not used."""
        return self._session.gather(a, self._member("root", root), out, async_op)

    def scatter(
        self, out: Array, parts: Array = None, root: int = 0, *, async_op: bool = False
    ) -> Any:
        """Fill `out` with the root's `parts[rank]`, and return it. Only the root needs `parts`."""
        root = self._member("root", root)
        if root == self._rank and isinstance(parts, list | tuple):
            parts = arrays.stack(parts)
        return self._session.scatter(out, parts, root, async_op)

    def reduce_scatter(
        self, a: Array, op: str = "sum", *, out: Array = None, async_op: bool = False
    ) -> Any:
        """Reduce `a` over ranks, split it evenly along axis 0, and return this rank's part."""
        return self._session.reduce_scatter(a, REDUCTIONS[op], out, async_op)

    def all_to_all(
        self,
        a: Array,
        *,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        out: Array = None,
        async_op: bool = False,
    ) -> Any:
        """Split `a` along axis 0, send each rank its part, and return what came, in rank order.

        The counts give the rows for each rank, and from each. With `send_counts` alone, the ranks
        first tell each other theirs, and that waits even with `async_op`.
        """
        if send_counts is None and recv_counts is None:
            return self._session.all_to_all(a, out, async_op)
        shape = arrays.plain(a, False, "a")[0].shape
        if not shape:
            raise ValueError("a is split along axis 0, so it needs an axis.")
        even = [shape[0] // self._size] * self._size
        send = self._counts("send_counts", even if send_counts is None else send_counts)
        if sum(send) != shape[0]:
            raise ValueError(f"send_counts must add up to a's {shape[0]} rows, not {sum(send)}.")
        if recv_counts is None:
            recv_counts = self.all_to_all(np.array(send, np.int64))
        receive = self._counts("recv_counts", recv_counts)
        return self._session.uneven_all_to_all(a, send, receive, out, async_op)

    def onebit_errors(self, count: int) -> tuple[Array, Array]:
        """The worker error and server error, both zero, for compressing an array of this size."""
        chunk = onebit_chunk(whole_number("count", count, 0, MAX_COUNT), self._size)
        return np.zeros(chunk * self._size, np.float32), np.zeros(chunk, np.float32)

    def compressed_all_reduce(
        self, a: Array, worker_error: Array, server_error: Array, *, async_op: bool = False
    ) -> Any:
        """Replace float32 `a` by its mean over ranks at one bit a value, and return it.

        What the bits cannot say stays in the two errors, and is added in the next call.
        """
        return self._session.compressed_all_reduce(a, worker_error, server_error, async_op)

    def send(self, a: Array, peer: int, tag: int = 0, *, async_op: bool = False) -> Any:
        """Send `a` to the peer's `recv` with the same tag. This waits for the peer to listen."""
        return self._session.send(a, self._peer(peer), _tag(tag), async_op)

    def recv(self, out: Array, peer: int, tag: int = 0, *, async_op: bool = False) -> Any:
        """Fill `out` with the peer's oldest message that has this tag, and return it."""
        return self._session.receive(out, self._peer(peer), _tag(tag), async_op)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait for all ranks. Those that are missing are named every 30 s, and at the timeout."""
        return self._session.barrier(async_op)

    def new_group(self, ranks: Iterable[int]) -> "Communicator | None":
        """A communicator of some ranks, numbered in the order given, or None for any other rank.

        All ranks must call this, with the same list.
        """
        members = [self._member("each of ranks", rank) for rank in ranks]
        if not members or len(set(members)) < len(members):
            raise ValueError(f"ranks must list one rank or more, each once, not {members}.")
        if (session := self._session.subgroup(members)) is None:
            return None
        group = object.__new__(Communicator)
        group._begin(session, members.index(self._rank), len(members))
        return group

    def _member(self, name: str, rank: Any) -> int:
        if type(rank) is int and 0 <= rank < self._size:
            return rank  # a whole small collective takes little longer than the general check
        return whole_number(name, rank, 0, self._size - 1)

    def _peer(self, rank: Any) -> int:
        if (peer := self._member("peer", rank)) == self._rank:
            raise ValueError(f"peer must be another rank, but this is rank {peer}.")
        return peer

    def _counts(self, name: str, given: Any) -> list[int]:
        counts = given.tolist() if hasattr(given, "tolist") else given
        if not isinstance(counts, Iterable) or len(counts := list(counts)) != self._size:
            raise ValueError(f"{name} must have a count for each of the {self._size} ranks.")
        return [whole_number(f"each of {name}", count, 0, MAX_COUNT) for count in counts]


def _tag(tag: Any) -> int:
    return whole_number("tag", tag, 0, 2**63 - 1)
