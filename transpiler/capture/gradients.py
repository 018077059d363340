"""Notices what eager code has done to the gradients of parameters, which a program would miss."""

import functools
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import paddle

from ..errors import TranspileError
from ..ir.executor import wrap
from ..ir.sparse import dense_gradient
from .forward import refuse

_gone: Counter[int] = Counter()  # the hooks that have been removed, by the id of a tensor
_registered = Counter[None]()  # on any tensor


class Gradients:
    def __init__(self, parameters: Sequence[Any]) -> None:
        _count_hooks()
        self._parameters, self._hooks_seen = list(parameters), -1

    def require_untouched(self) -> None:
        if self._hooks_seen != _registered[None]:
            for each in filter(_has_hook, self._parameters):
                refuse(f"`{each.name}` has a hook on its gradient.", None)
            self._hooks_seen = _registered[None]
        found = paddle.base.core.eager.get_all_grads(self._parameters)
        for parameter in (p for p, e in zip(self._parameters, found, strict=True) if e is not None):
            if (gradient := dense_gradient(parameter)) is not None and gradient.numpy().any():
                raise TranspileError(
                    f"`{parameter.name}` has a gradient from an eager backward(), which a compiled "
                    "step cannot add to its own. Add that term to loss_fn, or call "
                    "optimizer.clear_grad() first."
                )
            parameter.clear_gradient(False)


def _has_hook(tensor: Any) -> bool:
    """Paddle does not list them, but it numbers them."""
    if tensor.stop_gradient:
        return False
    tensor._remove_grad_hook(number := tensor._register_grad_hook(lambda gradient: gradient))
    return bool(number >= _note_removal(tensor))


def _note_removal(tensor: Any) -> int:
    if id(tensor) not in _gone:
        weakref.finalize(tensor, _gone.pop, id(tensor))
    _gone[id(tensor)] += 1
    return _gone[id(tensor)]


@functools.cache
def _count_hooks() -> None:
    @wrap(paddle.Tensor, "register_hook")
    def _(paddles: Any, *arguments: Any, **named: Any) -> Any:
        _registered[None] += 1
        return paddles(*arguments, **named)

    @wrap(paddle.base.dygraph.tensor_patch_methods.TensorHookRemoveHelper, "remove")
    def _(paddles: Any, helper: Any) -> Any:
        if was_there := paddles(helper):
            _note_removal(helper._tensor)
        return was_there
