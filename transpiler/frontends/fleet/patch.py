"""Sends an unchanged fleet script to us."""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.communication import stream

from ....ops.cluster import under_launcher
from ...ir.executor import notes_on, wrap
from ...runtime.guard import guard
from . import collectives, helpers, job
from .model import patch_model
from .optimizer import DistributedOptimizer, build_by_itself
from .saving import Runtime

Function = Callable[..., Any]

_COLLECTIVES = (
    "all_gather",
    "all_reduce",
    "alltoall",
    "broadcast",
    "reduce",
    "reduce_scatter",
    "scatter",
)


@functools.cache
def patch_fleet() -> None:
    """Make fleet, and `paddle.distributed`'s static collectives, use this package.

    It covers names that were imported earlier too, and may be called again. Dygraph and
    parameter-server scripts are left to Paddle.
    """
    roles, public = fleet.PaddleCloudRoleMaker, paddle.distributed
    _redirect(fleet.Fleet, "distributed_optimizer", _distributed_optimizer)
    _redirect(fleet.Fleet, "_minimize_impl", _minimize)
    _redirect(roles, "_gloo_init", lambda role: None)
    for helper in (helpers.barrier, helpers.all_reduce, helpers.all_gather):
        _redirect(roles, f"_{helper.__name__}", _as_method(helper))
    # It looks a variable up in the scope, but does not know PIR's class for one.
    metrics: Any = importlib.import_module("paddle.distributed.fleet.metrics.metric")
    metrics.Variable = (metrics.Variable, paddle.pir.Value)

    for name in _COLLECTIVES:
        _redirect(stream, name, getattr(collectives, name))
    for name in ("send", "recv"):
        _redirect(stream, name, collectives.send_or_recv)
    # The public ones call those. But the three that reduce first take AVG apart, and get it wrong.
    _redirect(public, "all_reduce", collectives.all_reduce)
    _redirect(public, "reduce", collectives.reduce)
    _redirect(public, "reduce_scatter", _reduce_scatter)
    _redirect(public, "barrier", collectives.barrier)
    _redirect(public, "wait", collectives.wait)

    for name in ("minimize", "backward", "apply_gradients", "_apply_optimize"):
        wrap(paddle.optimizer.Optimizer, name)(build_by_itself)
    wrap(paddle.optimizer.Optimizer, "_create_global_learning_rate")(_note_startup)
    patch_model()
    guard.claims_default_scope = _has_peers
    guard.watch()


def _has_peers() -> bool:
    return not job.is_left_to_paddle() and under_launcher() and job.cluster().size > 1


def _note_startup(paddles: Function, optimizer: Any) -> None:
    """The optimizer may be given to fleet later, outside this program_guard."""
    paddles(optimizer)
    if not paddle.in_dynamic_mode():
        main = paddle.static.default_main_program()
        notes_on(main)["startup"] = paddle.static.default_startup_program()


def _distributed_optimizer(owner: Any, optimizer: Any, strategy: Any = None) -> Any:
    owner.user_defined_optimizer = DistributedOptimizer(optimizer, strategy)
    owner._runtime_handle = Runtime()
    if owner._role_maker:
        owner._role_maker._non_distributed = False  # or with no launcher, fleet would save nothing
    return owner.user_defined_optimizer


def _minimize(owner: Any, *arguments: Any) -> Any:
    if not isinstance(owner.user_defined_optimizer, DistributedOptimizer):
        # It was wrapped before the patch.
        _distributed_optimizer(owner, owner.user_defined_optimizer)
    return owner.user_defined_optimizer.minimize(*arguments)


def _reduce_scatter(tensor: Any, tensor_list: Any, *rest: Any, **named: Any) -> None:
    collectives.reduce_scatter(tensor, tensor_list, *rest, **named)


def _as_method(function: Function) -> Function:
    return lambda _, *arguments, **named: function(*arguments, **named)


def _redirect(owner: Any, name: str, ours: Function) -> None:
    """Change the function itself and not its name, of which scripts may hold any number."""
    function = getattr(owner, name)
    paddles = types.FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    paddles.__kwdefaults__ = function.__kwdefaults__

    def choose(*arguments: Any, **named: Any) -> Any:
        return (paddles if job.is_left_to_paddle() else ours)(*arguments, **named)

    if function.__closure__:
        setattr(owner, name, functools.wraps(function)(choose))
        job.say_once(
            f"in this version of Paddle, patch_fleet() misses `{name}` wherever it has already "
            f"been imported from {owner.__name__}. Call patch_fleet() first."
        )
        return
    function.__wrapped__ = paddles  # for its signature
    function.__code__, function.__defaults__ = _forward.__code__, None
    function.__kwdefaults__ = {"_to": choose}


def _forward(*arguments: Any, _to: Function, **named: Any) -> Any:
    return _to(*arguments, **named)
