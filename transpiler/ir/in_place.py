"""Gives tracing what dygraph code expects of `x.add_(y)` and `x[i] = y`.

In a program both only make a new value, and a view is a copy.
"""

import pkgutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import paddle
from paddle.utils import inplace_utils

from .adapter import Program

_READ_NO_VALUES = ("pd_op.shape", "pd_op.shape64", "pd_op.numel")


class _Stale(NamedTuple):
    """A value that lacks a change of its memory."""

    value: Any
    reads: int  # so far
    is_other: bool  # than the one that was changed
    frames: traceback.StackSummary


class InPlace:
    def __init__(self, main: Program, successors: Any) -> None:
        """`successors` is Paddle's table of what stands for a value in converted code."""
        self._main, self._successors, self._stale = main, successors, list[_Stale]()

    @contextmanager
    def following(self) -> Iterator[None]:
        add = self._successors.add

        def note(program: Program, old: Any, new: Any) -> None:
            self._note(old, _sharing(old))
            add(program, old, new)

        # Paddle's `add_` finds `add` by its name, with eval().
        with (
            mock.patch.object(self._successors, "add", note),
            mock.patch.object(inplace_utils, "eval", self._in_place_of, create=True),
        ):
            yield

    def first_lost(self, lasts: Callable[[Any], bool]) -> traceback.StackSummary | None:
        """Where a change was made that a later op, or a tensor that outlasts the step, misses."""
        for value, reads, is_other, frames in self._stale:
            if _reads(value) > reads or (is_other and lasts(value)):
                return frames
        return None

    def _note(self, changed: Any, values: list[Any]) -> None:
        frames = traceback.extract_stack()
        self._stale += (_Stale(e, _reads(e), not e.is_same(changed), frames) for e in values)

    def _in_place_of(self, name: str) -> Callable[..., Any]:
        def change(old: Any, *arguments: Any, **named: Any) -> Any:
            old = paddle.jit.dy2static.Ld(old)
            new = pkgutil.resolve_name(name)(old, *arguments, **named)
            is_alike = (new.dtype, new.shape) == (old.dtype, old.shape)
            if is_alike and (new.stop_gradient or not paddle.is_grad_enabled()):
                assign(new, old)
                self._note(old, [each for each in _sharing(old) if not each.is_same(old)])
                return old
            self._successors.add(self._main, old, new)
            return new

        return change


def assign(new: Any, old: Any) -> None:
    """Into its memory, with no gradient. A parameter stays one that is trained."""
    stops = old.stop_gradient
    with paddle.no_grad():
        paddle.assign(new, old)
    old.stop_gradient = stops


def _is_view(op: Any) -> bool:
    return op.name() in inplace_utils.stride_ops or op.name() == "pd_op.share_data_"


def _sharing(value: Any) -> list[Any]:
    """All that would have its memory in dygraph mode."""
    while (op := value.get_defining_op()) and _is_view(op):
        value = op.operand_source(0)
    found = [value]
    for each in found:
        views = (op for op in each.all_used_ops() if _is_view(op))
        found += [op.result(0) for op in views if op.operand_source(0).is_same(each)]
    return found


def _reads(value: Any) -> int:
    return sum(op.name() not in _READ_NO_VALUES for op in value.all_used_ops())
