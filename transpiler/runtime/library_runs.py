"""Where Paddle's ops carry out a plan, the checks that ours make in a step go around the run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ...ops._core import Occasion
from .checkpoint.agreement import check_weights
from .job import Job
from .plan import Plan

_INTERVAL = 100  # as in csrc/core/replica/drift.cc


def before_library_run(plan: Plan, scope: Any) -> AbstractContextManager[None]:
    life = plan.life_in(scope)
    if life.is_in_run:
        raise RuntimeError(
            f"a transfer was abandoned: a run ended in an exception on rank {plan.rank}, so the "
            "ranks are no longer in step. Restart the job, and load a checkpoint."
        )
    run = life.runs + 1
    if run % _INTERVAL == 0 if run >= _INTERVAL else run & (run - 1) == 0:
        check_weights(Job(plan, scope), Occasion.SYNCHRONIZE)
    elif plan.spec.state.averaged:
        Job(plan, scope).note_changes()
    return _running(plan, scope)


@contextmanager
def _running(plan: Plan, scope: Any) -> Iterator[None]:
    life = plan.life_in(scope)
    life.is_in_run = plan.size > 1
    yield
    life.is_in_run = False
    life.runs += 1
    plan.hooks.after_library_run(plan, scope)
    if plan.spec.state.averaged:
        plan.hooks.accept_changes(Job(plan, scope))
