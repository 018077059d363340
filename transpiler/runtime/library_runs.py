"""Where Paddle's ops carry out a plan, the checks that ours make in a step go around the run."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ...ops._core import Occasion
from ..plan import Plan
from .checkpoint.agreement import check_weights
from .checkpoint.job import Job
from .programs import executor_for
from .set_weights import accept_weights, restart_set_weights

_INTERVAL = 100  # as in csrc/core/training/drift.cc


def before_library_run(plan: Plan, scope: Any) -> AbstractContextManager[None]:
    life = plan._life_in(scope)
    if life.is_in_run:
        raise RuntimeError(
            f"a transfer was abandoned: a run ended in an exception on rank {plan.rank}, so the "
            "ranks are no longer in step. Restart the job, and load a checkpoint."
        )
    run = life.runs + 1
    if run % _INTERVAL == 0 if run >= _INTERVAL else run & (run - 1) == 0:
        check_weights(Job(plan, scope), Occasion.SYNCHRONIZE)
    elif plan._decisions.meeting:
        restart_set_weights(plan, scope, executor_for(plan).place)
    return _running(plan, scope)


@contextmanager
def _running(plan: Plan, scope: Any) -> Iterator[None]:
    life = plan._life_in(scope)
    life.is_in_run = plan.size > 1
    yield
    life.is_in_run = False
    life.runs += 1
    if plan._decisions.meeting:
        accept_weights(plan, scope)
