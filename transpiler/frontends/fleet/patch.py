"""Sends an unchanged fleet script to us."""

import functools
import importlib
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.communication import stream

from ....ops.cluster import under_launcher
from ....ops.process import tune_math_library
from ...errors import checking_arguments
from ...ir.executor import notes_on, wrap
from ...runtime.guard import guard
from ..dygraph import groups
from ..dygraph.patch import patch_dygraph
from ..redirect import Function, redirect, redirect_if
from . import collectives, helpers, job
from .fields import check_fields
from .model import patch_model
from .optimizer import DistributedOptimizer, build_by_itself
from .saving import Runtime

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
    """Make fleet, `DataParallel` and `paddle.distributed`'s collectives use this package.

    It covers names that were imported earlier too, and may be called again. Parameter servers are
    left to Paddle, and so are dygraph on a device and model parallelism.
    """
    with checking_arguments():
        tune_math_library()  # the rest can wait until it is known what kind of job this is
    roles, public = fleet.PaddleCloudRoleMaker, paddle.distributed
    _redirect(fleet.Fleet, "distributed_optimizer", _distributed_optimizer)
    _redirect(fleet.Fleet, "_minimize_impl", _minimize)
    redirect_if(_has_our_helpers, roles, "_gloo_init", lambda role: None)
    for helper in (helpers.barrier, helpers.all_reduce, helpers.all_gather):
        redirect_if(_has_our_helpers, roles, f"_{helper.__name__}", _as_method(helper))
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
    patch_dygraph()
    for name in ("distributed_model", "distributed_optimizer"):
        redirect(fleet, name, _with_checked_strategy)
    guard.claims_default_scope = _has_peers
    guard.watch()


def _has_peers() -> bool:
    return not job.is_left_to_paddle() and under_launcher() and job.cluster().size > 1


def _has_our_helpers() -> bool:
    return not job.is_left_to_paddle() or (paddle.in_dynamic_mode() and groups.has_peers())


def _with_checked_strategy(paddles: Function, *arguments: Any, **named: Any) -> Any:
    """In dygraph mode, Paddle drops most fields without a word."""
    if paddle.in_dynamic_mode() and not groups.why_left_to_paddle():
        given = arguments[1] if len(arguments) > 1 else named.get("strategy")
        strategy = given or getattr(fleet.fleet, "_user_defined_strategy", None)
        if isinstance(strategy, fleet.DistributedStrategy):
            check_fields(strategy.strategy, in_dygraph=True)
    return paddles(*arguments, **named)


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
    redirect_if(lambda: not job.is_left_to_paddle(), owner, name, ours)
