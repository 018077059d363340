"""Collectives on a plan's variables, outside its steps."""

from typing import Any

from ...ops._core import Occasion
from ...ops.cluster import whole_number
from ..analysis import Role
from ..plan import Plan
from .changes import catch_up, keep_local
from .checkpoint.agreement import check_weights
from .checkpoint.job import Job
from .checkpoint.together import ranks_of, together
from .programs import (
    averaging_program,
    broadcast_program,
    executor_for,
    require_plan,
    sharing_program,
)
from .scopes import handle_in, has_value, read


def broadcast_parameters(plan: Plan, root: int = 0, *, scope: Any = None) -> None:
    """Give every replica one rank's parameters, buffers and optimizer state. All ranks call it.

    Use it after one rank has loaded or set weights; of several threads, its first counts.
    `scope` defaults to those of the plan's open `Replicas`, or else to the global scope.
    """
    require_plan(plan)
    root = whole_number("root", root, 0, plan.size - 1)
    if plan._key is None:
        return
    job = Job(plan, scope)
    if plan._decisions.library:  # whose ops would take a step's data for the broadcast
        with together(job, Occasion.SYNCHRONIZE) as ranks:
            ranks.each(lambda: None)
    job.settle_weights()
    job.run(broadcast_program(plan, root))
    job.settle_weights(accept=True)


def synchronize(plan: Plan, *, scope: Any = None) -> None:
    """Average now what differs between replicas: LocalSGD's parameters, and running statistics.

    All ranks must call it. Use it before evaluating or saving. It is no meeting: the schedule and
    the outer optimizer go on as before. `scope` is as for `broadcast_parameters`.
    """
    require_plan(plan)
    names = plan._decisions.meeting + plan._decisions.filled(Role.STATISTICS)
    if names and plan._decisions.replicas > 1:
        job = Job(plan, scope)
        if plan._decisions.meeting or plan._decisions.library:
            check_weights(job, Occasion.SYNCHRONIZE)
        job.run(averaging_program(plan, names))
        job.settle_weights(accept=True)


def start_late(plan: Plan, scope: Any) -> None:
    """For a plan with a startup program of its own, in a scope that the model's has filled."""
    if plan._key is None:
        return
    decisions, executor = plan._decisions, executor_for(plan)
    sharded = (name for name in decisions.with_role(Role.SHARDED) if has_value(scope, name))
    whole = {name: read(scope, name) for name in sharded}
    executor.run(plan.startup_program, scope=scope)
    for name, values in whole.items():
        scope.find_var(name).get_tensor().set(values, executor.place)
    names = [name for name in decisions.broadcast if has_value(scope, name)]
    executor.run(broadcast_program(plan, 0, names), scope=scope)


def share_gained(plan: Plan, scope: Any) -> None:
    """After the startup program, whose own broadcast knows only what there was at `transpile()`."""
    catch_up(plan)
    # Threads run the startup program one after another, so Replicas broadcasts afterwards.
    if plan.size == 1 or plan._decisions.threads > 1:
        return
    decisions = plan._decisions
    own = {name: str(decisions.types[name]) for name in decisions.gained}
    # A script may keep a moving average on one rank only.
    with ranks_of(plan, handle_in(scope, plan), Occasion.STARTUP) as ranks:
        gained = ranks.each(lambda: own)
    keep_local(plan, [name for name in own if any(each.get(name) != own[name] for each in gained)])
    if names := [n for n in plan._decisions.broadcast if n in own and has_value(scope, n)]:
        executor_for(plan).run(sharing_program(plan, sorted(names)), scope=scope)
