"""Lets ranks with different numbers of batches finish together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from ...ops._core import Occasion, abandon_join, begin_join, steps_begun
from ..errors import TranspileError
from ..ir import adapter_for
from ..ir.writer import STATIC_HANDLE
from ..plan import Plan
from .checkpoint.agreement import check_weights
from .checkpoint.job import Job
from .checkpoint.together import Together
from .programs import executor_for, joining_program, require_plan
from .replicas import open_replicas
from .scheduler import restore_scheduler, scheduler_state
from .scopes import handle_in

_open: list[Plan] = []


@contextmanager
def join(plan: Plan, *, scope: Any = None) -> Iterator[None]:
    """Wrap a loop whose length differs between ranks. All ranks must enter it.

    A rank that has run out of data waits at the block's end, and serves the others' collectives.
    Gradients are averaged over the ranks that are still active. All leave with the parameters,
    optimizer state and scheduler of the rank that ran longest.
    """
    require_plan(plan)
    if fault := _fault(plan):
        raise TranspileError(f"join() cannot serve {fault}. Give every rank as many batches.")
    if plan.size == 1:
        yield
        return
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
    _open.append(plan)
    try:
        yield
        steps = steps_begun(handle)
        executor_for(plan).run(joining_program(plan), scope=scope)
    except BaseException as error:
        abandon_join(handle, type(error).__name__)
        raise
    finally:
        _open.clear()
    _follow_longest(plan, handle, steps)


def _fault(plan: Plan) -> str | None:
    decisions = plan._decisions
    if decisions.sharding or not decisions.options.keys().isdisjoint(("threads", "freeze_step")):
        return decisions.rewriter
    if decisions.packing:
        return f"{decisions.rewriter} with compression={decisions.packing.codec.name!r}"
    if decisions.library or decisions.on_gpu:
        return f"the backend {decisions.backend}"
    with adapter_for(plan.main_program).writing(plan.main_program) as writer:
        has_static_collective = writer.uses(STATIC_HANDLE)
    if has_static_collective:
        return "a training program with a static collective"
    return None


def _follow_longest(plan: Plan, handle: int, steps: int) -> None:
    """A scheduler lives in Python, and has stood still on the ranks that ran out."""
    main = plan.main_program
    if getattr(main, "lr_scheduler", None) is not None:
        ranks = Together.through(plan.rank, handle, Occasion.JOIN)
        states = ranks.each(lambda: (steps, scheduler_state(main)))
        restore_scheduler(main, max(states, key=lambda each: each[0])[1])
