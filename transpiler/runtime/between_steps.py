"""Collectives on a plan's variables, outside its steps."""

from typing import Any

from ...ops._core import Occasion
from ...ops.cluster import whole_number
from ..analysis.roles import Role
from ..plan.state import Placement
from .changes import catch_up, keep_local
from .checkpoint.agreement import check_weights
from .checkpoint.together import ranks_of, together
from .job import Job
from .plan import Plan, PlanOfStep
from .programs import broadcast_program, executor_for, opened, program_of
from .scopes import handle_in, has_value, read


def broadcast_parameters(plan: Plan | PlanOfStep, root: int = 0, *, scope: Any = None) -> None:
    """Give every replica one rank's parameters, buffers and optimizer state. All ranks call it.

    Use it after one rank has loaded or set weights; of several threads, its first counts.
    `scope` defaults to those of the plan's open `Replicas`, or else to the global scope.
    """
    with opened(plan, scope) as (own, own_scope):
        root = whole_number("root", root, 0, own.size - 1)
        if own.places and not (own.places.loop and own.places.loop.is_over):
            own.places.require_no_loop("broadcast_parameters()")
            own.places.root = root
        elif own.key:
            _broadcast(Job(own, own_scope), root)


def _broadcast(job: Job, root: int) -> None:
    if job.spec.backend.library:  # whose ops would take a step's data for the broadcast
        with together(job, Occasion.SYNCHRONIZE) as ranks:
            ranks.each(lambda: None)
    job.note_changes()
    job.run(broadcast_program(job.plan, root))
    job.accept_changes()


def synchronize(plan: Plan | PlanOfStep, *, scope: Any = None) -> None:
    """Average now what differs between replicas: LocalSGD's parameters, and running statistics.

    All ranks must call it. Use it before evaluating or saving. The schedule of averages and
    the outer optimizer go on as before. `scope` is as for `broadcast_parameters`.
    """
    with opened(plan, scope) as (own, own_scope):
        if own.places:
            own.places.call_together("synchronize()", lambda: _synchronize(own, own_scope))
        else:
            _synchronize(own, own_scope)


def _synchronize(plan: Plan, scope: Any) -> None:
    spec = plan.spec
    names = spec.state.averaged + spec.state.with_role(Role.STATISTICS)
    if names and spec.replicas > 1:
        job = Job(plan, scope)
        if spec.state.averaged or spec.backend.library:
            check_weights(job, Occasion.SYNCHRONIZE)
        job.run(program_of(plan, lambda emit: emit.average(names)))
        job.accept_changes()


def start_late(plan: Plan, scope: Any) -> None:
    """For a plan with a startup program of its own, in a scope that the model's has filled."""
    if plan.key is None:
        return
    spec, executor = plan.spec, executor_for(plan)
    sharded = (name for name in spec.state.placed(Placement.SHARDED) if has_value(scope, name))
    whole = {name: read(scope, name) for name in sharded}
    executor.run(plan.startup_program, scope=scope)
    for name, values in whole.items():
        scope.find_var(name).get_tensor().set(values, executor.place)
    names = [name for name in spec.state.broadcast if has_value(scope, name)]
    executor.run(broadcast_program(plan, 0, names), scope=scope)


def share_gained(plan: Plan, scope: Any) -> None:
    """After the startup program, whose own broadcast knows only what there was at `transpile()`."""
    catch_up(plan)
    # Threads run the startup program one after another, so Replicas broadcasts afterwards.
    if plan.size == 1 or plan.spec.threads > 1:
        return
    spec = plan.spec
    own = {name: str(spec.state.types[name]) for name in spec.state.gained}
    # A script may keep a moving average on one rank only.
    with ranks_of(plan, handle_in(scope, plan), Occasion.STARTUP) as ranks:
        gained = ranks.each(lambda: own)
    keep_local(plan, [name for name in own if any(each.get(name) != own[name] for each in gained)])
    if names := [n for n in plan.spec.state.broadcast if n in own and has_value(scope, n)]:
        program = program_of(plan, lambda emit: emit.broadcast(sorted(names), 0))
        executor_for(plan).run(program, scope=scope)
