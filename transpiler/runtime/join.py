"""Lets ranks with different numbers of batches finish together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from ...ops._core import Occasion, abandon_join, begin_join, steps_begun
from ..ir import adapter_for
from ..ir.writer import STATIC_HANDLE
from ..plan.refusals import require
from ..plan.spec import Capability
from .checkpoint.agreement import check_weights
from .checkpoint.together import Together
from .job import Job
from .plan import Plan, PlanOfStep
from .programs import executor_for, opened, program_of
from .replicas import open_replicas
from .scheduler import restore_scheduler, scheduler_state
from .scopes import handle_in

_open: list[Plan] = []


@contextmanager
def join(plan: Plan | PlanOfStep, *, scope: Any = None) -> Iterator[None]:
    """Wrap a loop whose length differs between ranks. All ranks must enter it.

    A rank that has run out of data waits at the block's end, and serves the others' collectives.
    Gradients are averaged over the ranks that are still active. All leave with the parameters,
    optimizer state and scheduler of the rank that ran longest.
    """
    with opened(plan, scope) as (own, given):
        own_scope, handle = _begin(own, given)
    if handle is None:
        yield
        return
    _open.append(own)
    try:
        yield
        steps = steps_begun(handle)
        with opened(plan, scope):
            executor_for(own).run(program_of(own, own.hooks.finish_join), scope=own_scope)
    except BaseException as error:
        abandon_join(handle, type(error).__name__)
        raise
    finally:
        _open.clear()
    _follow_longest(own, handle, steps)


def is_joining(plan: Plan) -> bool:
    return plan in _open


def _begin(plan: Plan, scope: Any) -> tuple[Any, int | None]:
    """Returns the scope, and the handle unless this rank is alone."""
    with adapter_for(plan.main_program).writing(plan.main_program) as writer:
        obstacle = "a training program with a static collective" * writer.uses(STATIC_HANDLE)
    require(plan.spec, Capability.JOIN, obstacle)
    if plan.size == 1:
        return scope, None
    if _open:
        raise RuntimeError("join() cannot be nested: a rank can serve only one program at a time.")
    if replicas := open_replicas(plan, scope):
        scope = replicas.scopes[0]
    scope = paddle.static.global_scope() if scope is None else scope
    if not (handle := handle_in(scope, plan)):
        raise RuntimeError(
            "the startup program has not run in this scope since transpile(). Run it before join()."
        )
    # A rank with no batches takes part in no drift check, and what it had set would be lost.
    check_weights(Job(plan, scope), Occasion.JOIN)
    begin_join(handle)
    return scope, handle


def _follow_longest(plan: Plan, handle: int, steps: int) -> None:
    """A scheduler lives in Python, and has stood still on the ranks that ran out."""
    main = plan.main_program
    if getattr(main, "lr_scheduler", None) is not None:
        ranks = Together.through(plan.rank, handle, Occasion.JOIN)
        states = ranks.each(lambda: (steps, scheduler_state(main)))
        restore_scheduler(main, max(states, key=lambda each: each[0])[1])
