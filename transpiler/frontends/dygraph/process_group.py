"""What `paddle.distributed`'s eager collectives call, on a `Communicator`.

A collective has ended when it returns, whatever `sync_op` says. Messages may go on meanwhile.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from ....ops import Communicator, arrays

_REDUCTIONS = {"SUM": "sum", "MAX": "max", "MIN": "min", "PRODUCT": "prod", "AVG": "mean"}


class Task:
    def __init__(self, handle: Any = None) -> None:
        self._handle = handle

    def wait(self, *_: Any) -> bool:
        if self._handle:
            self._handle.wait()
        return True

    synchronize = wait

    def is_completed(self) -> bool:
        return not self._handle or self._handle.done()

    def is_sync(self) -> bool:
        return self._handle is None


class ProcessGroup:
    values_reduced = 0  # by all groups, for whoever wants to know what a script does by itself

    def __init__(self, ranks: Communicator) -> None:
        self._ranks = ranks

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_on_calc_stream"):
            return getattr(self, name.removesuffix("_on_calc_stream"))
        raise AttributeError(f"paddle-collective's process groups have no {name}.")

    def name(self) -> str:
        return "GLOO"  # scripts take it to mean the CPU

    def rank(self) -> int:
        return self._ranks.rank

    def size(self) -> int:
        return self._ranks.size

    def barrier(self, *_: Any) -> Task:
        self._ranks.barrier()
        return Task()

    def all_reduce(self, tensor: Any, op: Any = None, sync_op: bool = True) -> Task:
        with _in_place(tensor) as values:
            self._ranks.all_reduce(values, _reduction(op))
        ProcessGroup.values_reduced += int(tensor.size)
        return Task()

    def reduce(self, tensor: Any, dst: int, op: Any = None, sync_op: bool = True) -> Task:
        with _in_place(tensor) as values:
            self._ranks.reduce(values, dst, _reduction(op))
        return Task()

    def broadcast(self, tensor: Any, src: int, sync_op: bool = True) -> Task:
        with _in_place(tensor) as values:
            self._ranks.broadcast(values, src)
        return Task()

    def all_gather(self, out: Any, tensor: Any, sync_op: bool = True) -> Task:
        return self._deliver(self._ranks.all_gather(tensor), out)

    def gather(self, tensor: Any, out: Any, dst: int, *_: bool) -> Task:
        gathered = self._ranks.gather(tensor, dst)
        return Task() if gathered is None else self._deliver(gathered, out)

    def scatter(self, tensor: Any, parts: Any, src: int, sync_op: bool = True) -> Task:
        whole = self._stacked(parts, tensor) if src == self._ranks.rank else None
        with _in_place(tensor) as values:
            self._ranks.scatter(values, whole, src)
        return Task()

    def reduce_scatter(self, tensor: Any, parts: Any, op: Any = None, sync_op: bool = True) -> Task:
        _fill(tensor, self._ranks.reduce_scatter(self._stacked(parts, tensor), _reduction(op)))
        return Task()

    def all_to_all(self, out: Any, parts: Any, sync_op: bool = True) -> Task:
        if isinstance(parts, paddle.Tensor):
            return self.all_to_all_single(out, parts, [], [])
        self._require_one_each(out, parts)
        sent, received = ([int(each.size) for each in side] for side in (parts, out))
        whole = paddle.concat([each.detach().reshape([-1]) for each in parts])
        came = self._ranks.all_to_all(whole, send_counts=sent, recv_counts=received)
        return self._deliver(came, out)

    def all_to_all_single(
        self, out: Any, tensor: Any, received: Any, sent: Any, sync_op: bool = True
    ) -> Task:
        came = self._ranks.all_to_all(
            tensor, send_counts=sent or None, recv_counts=received or None
        )
        _fill(out, came)
        return Task()

    all_gather_into_tensor, all_to_all_tensor = all_gather, all_to_all
    reduce_scatter_tensor, scatter_tensor = reduce_scatter, scatter

    def send(self, tensor: Any, dst: int, sync_op: bool = True) -> Task:
        return Task(self._ranks.send(tensor, dst, async_op=True))

    def recv(self, tensor: Any, src: int, sync_op: bool = True) -> Task:
        return Task(self._ranks.recv(tensor, src, async_op=True))

    def send_on_calc_stream(self, tensor: Any, dst: int) -> bool:
        return self.send(tensor, dst).wait()

    def recv_on_calc_stream(self, tensor: Any, src: int) -> bool:
        return self.recv(tensor, src).wait()

    def _start_coalescing(self, *_: Any) -> None:
        """Messages go side by side as it is."""

    _end_coalescing = _start_coalescing

    def _require_one_each(self, *lists: Sequence[Any]) -> None:
        for each in lists:
            if len(each) != self._ranks.size:
                raise ValueError(
                    f"the list needs a tensor for each of the {self._ranks.size} ranks, not "
                    f"{len(each)}."
                )

    def _stacked(self, parts: Any, like: Any) -> Any:
        if isinstance(parts, paddle.Tensor):
            return parts.detach().reshape([self._ranks.size, *like.shape])
        self._require_one_each(parts)
        return arrays.stack(parts)

    def _deliver(self, whole: Any, out: Any) -> Task:
        if isinstance(out, paddle.Tensor):
            _fill(out, whole)
        else:
            self._require_one_each(out)
            _fill_each(out, whole)
        return Task()


def _reduction(op: Any) -> str:
    return _REDUCTIONS[op.name] if op is not None else "sum"


@contextmanager
def _in_place(tensor: Any) -> Iterator[Any]:
    """For a view with gaps, a copy that is then written back."""
    if not isinstance(tensor, paddle.Tensor) or tensor.is_contiguous():
        yield tensor
        return
    copy = arrays.empty_like(tensor, tensor.shape)
    arrays.view_of(copy)[...] = arrays.view_of(tensor)
    yield copy
    arrays.view_of(tensor)[...] = arrays.view_of(copy)


def _fill(out: Any, values: Any) -> None:
    _fill_each([out], values)


def _fill_each(outs: Sequence[Any], values: Any) -> None:
    sizes = [int(each.size) for each in outs]
    if sum(sizes) != values.size or any(each.dtype != values.dtype for each in outs):
        raise ValueError(
            f"the result has {values.size} values of {values.dtype}, but the tensors for it have "
            f"{sum(sizes)} of {outs[0].dtype}."
        )
    parts = np.split(arrays.view_of(values).reshape(-1), np.cumsum(sizes[:-1], dtype="int64"))
    for out, part in zip(outs, parts, strict=True):
        arrays.view_of(out)[...] = part.reshape(out.shape)
