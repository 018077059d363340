"""Tells an algorithm when a script is about to set one of the parameters that it averages."""

import functools
import weakref
from collections.abc import Collection
from typing import Any

from ..ir.executor import wrap
from .plan import Plan


class _Watch:
    def __init__(self, plan: Plan, scope: Any) -> None:
        self.plan, self.scope = plan, scope
        variables = filter(None, map(scope.find_var, plan.spec.state.averaged))
        # For as long as we hold these, Paddle gives the script the very same objects.
        self.tensors = [variable.get_tensor() for variable in variables]


_watches = weakref.WeakValueDictionary[int, _Watch]()  # by the id of a tensor


def watch_writes(plan: Plan, scope: Any) -> None:
    """Anew, because the scope may have other variables by now."""
    if plan.spec.state.averaged:
        plan.life_in(scope).watch = watch = _Watch(plan, scope)
        for tensor in watch.tensors:
            _watches[id(tensor)] = watch
            _wrap_setters(tensor.__class__)


def before_writing(names: Collection[str], scope: Any) -> None:
    """For a program that writes those variables."""
    for watch in set(_watches.values()):
        plan, is_there = watch.plan, watch.scope.raw_address() == scope.raw_address()
        if is_there and any(name in names for name in plan.spec.state.averaged):
            plan.hooks.expect_changes(plan, scope)


@functools.cache
def _wrap_setters(tensors: type) -> None:
    def announced(paddles: Any, tensor: Any, *arguments: Any, **named: Any) -> Any:
        if watch := _watches.get(id(tensor)):
            watch.plan.hooks.expect_changes(watch.plan, watch.scope)
        return paddles(tensor, *arguments, **named)

    for setter in ("set", "_copy_from", "_share_data_with"):
        wrap(tensors, setter)(announced)
