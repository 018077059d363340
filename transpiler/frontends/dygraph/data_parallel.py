"""Decides which backward passes end in a mean, and lets no rank update by gradients of its own."""

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
import xxhash
from paddle.base.dygraph.base import in_to_static_mode

from ...errors import TranspileError
from ..redirect import Function
from . import groups
from .process_group import ProcessGroup
from .reducer import Reducer, averaged
from .sparse import add_last_rows

_USUAL_BUFFERS = 25 << 20, 32 << 20  # DataParallel's and fleet's. With those, we choose
_FEEDS_COMPARED = 4


class _Wrapped:
    """A model in a DataParallel, in the place of Paddle's reducer."""

    def __init__(self, wrapper: Any, reducer: Reducer) -> None:
        self.wrapper, self.reducer = weakref.ref(wrapper), reducer
        self.is_armed = False  # by a forward pass outside no_sync(), until the next update
        self.is_traced = False  # to_static has taken in forward(), which now runs no more
        self.feeds = 0

    def wants_mean(self) -> bool:
        wrapper = self.wrapper()
        return bool(wrapper and wrapper.grad_need_sync) if self.is_traced else self.is_armed


_wrapped: list["weakref.ref[_Wrapped]"] = []  # in the same order on all ranks
_by_hand: dict[tuple[int, ...], Reducer] = {}  # those of fused_allreduce_gradients
_thread = threading.local()


def _alive() -> list[_Wrapped]:
    return [each for reference in _wrapped if (each := reference())]


def _shared(parameters: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    return {name: each for name, each in parameters if not getattr(each, "no_sync", False)}


def init_reducer(paddles: Function, wrapper: Any) -> None:
    if not groups.is_ours():
        paddles(wrapper)
        return
    if wrapper.group.nranks != paddle.distributed.get_world_size():
        raise TranspileError(
            "under patch_fleet(), DataParallel averages over all ranks, so leave out group=. For a "
            "group of some, start the script with fleetrun and no patch."
        )
    parameters = _shared(wrapper._layers.named_parameters())
    layers = wrapper._layers.sublayers(include_self=True)
    is_sparse = {id(e.weight): e._sparse for e in layers if isinstance(e, paddle.nn.Embedding)}
    reducer = Reducer(
        parameters,
        tables={name for name, each in parameters.items() if id(each) in is_sparse},
        sparse={name for name, each in parameters.items() if is_sparse.get(id(each))},
        bucket_bytes=None if (size := wrapper.comm_buffer_size) in _USUAL_BUFFERS else size or 1,
    )
    wrapper._reducer = _Wrapped(wrapper, reducer)
    _wrapped.append(weakref.ref(wrapper._reducer, _wrapped.remove))


def forward(paddles: Function, wrapper: Any, /, *inputs: Any, **named: Any) -> Any:
    if not isinstance(own := getattr(wrapper, "_reducer", None), _Wrapped):
        return paddles(wrapper, *inputs, **named)
    _note_forward(own, wrapper.grad_need_sync, [*inputs, *named.values()])
    return wrapper._layers(*inputs, **named)


def _note_forward(own: _Wrapped, wants_mean: bool, inputs: list[Any]) -> None:
    if in_to_static_mode():
        own.is_traced = True
    elif paddle.is_grad_enabled():
        own.is_armed = wants_mean
        if own.feeds < _FEEDS_COMPARED:
            own.feeds += 1
            tensors = (e for e in paddle.utils.flatten(inputs) if isinstance(e, paddle.Tensor))
            if data := b"".join(each.numpy().tobytes() for each in tensors if each.is_dense()):
                own.reducer.feeds.append(xxhash.xxh3_64_intdigest(data))


@contextmanager
def _in_backward() -> Iterator[None]:
    """Also while the mean is taken, which for a sparse gradient ends in a backward pass."""
    was_inside, _thread.is_in_backward = getattr(_thread, "is_in_backward", False), True
    try:
        yield
    finally:
        _thread.is_in_backward = was_inside


def run_backward(paddles: Function, *arguments: Any) -> Any:
    if not (_wrapped or _by_hand):
        ProcessGroup.values_reduced = 0
        return paddles(*arguments)
    models = _alive()
    if getattr(_thread, "is_in_backward", False):
        for each in models:
            each.reducer.stop_sending_early()
        return paddles(*arguments)
    wanted = [each.reducer for each in models if each.wants_mean()]
    reducers = [*(each.reducer for each in models), *_by_hand.values()]
    for reducer in reducers:
        reducer.take_in_unfrozen()
        reducer.touched.clear()
    # With several, ranks whose graphs differ might begin with different ones, and wait.
    if len(wanted) == 1:
        wanted[0].send_early()
    with _in_backward():
        try:
            result = paddles(*arguments)
        except BaseException:
            wanted.clear()
            raise
        finally:
            # Those that only take note come first: they may have the same parameters.
            for reducer in sorted(reducers, key=wanted.__contains__):
                reducer.end_pass(averages=reducer in wanted)
    ProcessGroup.values_reduced = 0
    return result


def fused_allreduce_gradients(parameter_list: Iterable[Any], hcg: Any) -> None:
    parameters = list(parameter_list)
    key = tuple(map(id, parameters))
    # A DataParallel's own knows the model's embeddings.
    own = (each.reducer for each in _alive() if each.reducer.ids == frozenset(key))
    if (reducer := next(own, None) or _by_hand.get(key)) is None:
        named = {f"parameter {at}": each for at, each in enumerate(parameters)}
        reducer = _by_hand[key] = Reducer(named)
    reducer.take_in_unfrozen()
    with _in_backward():
        reducer.average()


def apply_optimize(paddles: Function, optimizer: Any, *arguments: Any, **named: Any) -> Any:
    if paddle.in_dynamic_mode() and groups.has_peers():
        pairs = arguments[2] if len(arguments) > 2 else named["params_grads"]
        pairs = pairs if isinstance(pairs, list) else pairs["params"]
        ids = {id(parameter) for parameter, _ in pairs}
        if not ids <= averaged:
            _refuse_own_gradients([each for each, _ in pairs if id(each) not in averaged])
        for each in _alive():
            each.is_armed &= each.reducer.ids.isdisjoint(ids)
        if any(each.reducer.has_sparse for each in _alive()):
            with _in_backward():
                add_last_rows(optimizer, pairs)
    return paddles(optimizer, *arguments, **named)


def _refuse_own_gradients(parameters: list[Any]) -> None:
    own = [
        each
        for each in parameters
        if not (getattr(each, "no_sync", False) or getattr(each, "is_distributed", False))
    ]
    if sum(int(each.size) for each in own) <= ProcessGroup.values_reduced:  # by the script itself
        return
    if any(id(own[0]) in each.reducer.ids for each in _alive()):
        way_out = (
            "Its DataParallel was not called for the last backward pass, or only inside no_sync(). "
            "Call the wrapper and not the Layer in it, or call fused_allreduce_gradients() first."
        )
    else:
        way_out = (
            "Add these lines before you train, and give each rank its share of the data, as by "
            "paddle.io.DistributedBatchSampler:\n"
            "    paddle.distributed.init_parallel_env()\n"
            "    model = paddle.DataParallel(model)\n"
            "Wrap a loss that has parameters too. Or train through GradAllReduce().compile()."
        )
    raise RuntimeError(
        f"this update would train `{own[0].name}` on each rank alone: its gradient has not been "
        f"averaged. {way_out} If each rank is meant to have its own, set its no_sync = True."
    )
