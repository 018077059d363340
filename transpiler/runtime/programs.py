"""Small programs that run in a plan's scopes, beside its own two."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from ...ops import gpu
from ..analysis.roles import Role
from ..ir import Program, adapter_for
from ..ir.executor import notes_on
from ..plan.state import Placement
from ..rewrite.emitter import Emitter
from ..rewrite.paddle_emitter import emitter_for
from .changes import catch_up
from .plan import Plan, PlanOfStep


def require_plan(plan: object) -> None:
    """Also brings it up to date with its main program."""
    if not isinstance(plan, Plan):
        raise TypeError(
            f"plan must be what transpile() or plan_of() returned, not {type(plan).__name__}."
        )
    catch_up(plan)


@contextmanager
def opened(plan: Plan | PlanOfStep, scope: Any) -> Iterator[tuple[Plan, Any]]:
    """The plan and the scope that a call between steps is meant for."""
    if not isinstance(plan, PlanOfStep):
        require_plan(plan)
        yield plan, scope
    elif scope is not None:
        raise ValueError("a compiled step has a scope of its own, so leave out scope=.")
    else:
        with plan.between_steps() as both:
            yield both


def executor_for(plan: Plan, thread: int = 0) -> Any:
    if plan.spec.backend.on_gpu:
        return paddle.static.Executor(gpu.place_of(thread, plan.spec.threads))
    return paddle.static.Executor(paddle.CPUPlace() if plan.spec.backend.is_for_cpu else None)


def program_of(plan: Plan, build: Callable[[Emitter], None]) -> Program:
    assert plan.key is not None
    ir = adapter_for(plan.main_program)
    program = ir.new_program()
    notes_on(program)["between steps"] = True
    with ir.writing(program) as writer:
        build(emitter_for(writer, plan.spec, plan.cluster, plan.key))
    return program


def broadcast_program(plan: Plan, root: int, names: Sequence[str] | None = None) -> Program:
    """Of those variables, or of all, and of the state that the algorithm has added."""
    state = plan.spec.state

    def build(emit: Emitter) -> None:
        emit.broadcast(state.broadcast if names is None else names, root)
        for each in (each for each in state.entries if each.role is Role.SNAPSHOT):
            emit.writer.assign(*emit.variables([each.source, each.name]))
        if added := state.where(
            lambda each: each.role is Role.ADDED and each.placement is Placement.REPLICATED
        ):
            emit.broadcast(added, root)
        plan.hooks.after_broadcast(emit, root)

    return program_of(plan, build)
