"""Small programs that run in a plan's scopes, beside its own two."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle

from ...ops import gpu
from ..ir import Program, adapter_for
from ..ir.executor import notes_on
from ..lowering import Lowering, lowering_for
from ..plan import Plan
from .changes import catch_up


def require_plan(plan: object) -> None:
    """Also brings it up to date with its main program."""
    if not isinstance(plan, Plan):
        raise TypeError(
            f"plan must be what transpile() or plan_of() returned, not {type(plan).__name__}."
        )
    catch_up(plan)


def executor_for(plan: Plan, thread: int = 0) -> Any:
    if plan._decisions.on_gpu:
        return paddle.static.Executor(gpu.place_of(thread, plan._decisions.threads))
    on_device = plan._decisions.library not in (None, "gloo")
    return paddle.static.Executor(None if on_device else paddle.CPUPlace())


def broadcast_program(plan: Plan, root: int, names: Sequence[str] | None = None) -> Program:
    program = adapter_for(plan.main_program).new_program()
    with _lowering(plan, program) as lowering:
        lowering.broadcast(plan._decisions.broadcast if names is None else names, root)
        lowering.retake_snapshots(root)
        if plan._decisions.sharding:
            lowering.settle_shards(root)
    return program


def sharing_program(plan: Plan, names: Sequence[str]) -> Program:
    """Broadcasts from rank 0, and leaves all other state alone."""
    program = adapter_for(plan.main_program).new_program()
    with _lowering(plan, program) as lowering:
        lowering.broadcast(names, 0)
    return program


def settling_program(plan: Plan, clear: bool) -> Program:
    program = adapter_for(plan.main_program).new_program()
    with _lowering(plan, program) as lowering:
        lowering.settle_shards(clear=clear)
    return program


def weights_program(plan: Plan, accept: bool) -> Program:
    program = adapter_for(plan.main_program).new_program()
    with _lowering(plan, program) as lowering:
        lowering.settle_parameters(accept)
    return program


def averaging_program(plan: Plan, names: Sequence[str]) -> Program:
    program = adapter_for(plan.main_program).new_program()
    with _lowering(plan, program) as lowering:
        lowering.average(names)
    return program


def joining_program(plan: Plan) -> Program:
    program = adapter_for(plan.main_program).new_program()
    with _lowering(plan, program) as lowering:
        lowering.finish_join()
    return program


@contextmanager
def _lowering(plan: Plan, program: Program) -> Iterator[Lowering]:
    assert plan._key is not None
    notes_on(program)["between steps"] = True
    with adapter_for(program).writing(program) as writer:
        yield lowering_for(writer, plan._decisions, plan._cluster, plan._key)
