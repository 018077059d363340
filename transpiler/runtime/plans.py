"""The plans of this process. Each lives for as long as one of its programs, or a copy of one."""

import weakref

import paddle

from ...ops._core import add_plan, close_plan
from ...ops.exiting import leave_jobs_at_exit
from ..errors import TranspileError
from ..ir import Program
from ..ir.executor import notes_on
from .plan import Plan
from .scheduler import note_scheduler

_live: list[weakref.ref[Plan]] = []


def register(plan: Plan) -> None:
    _live.append(weakref.ref(plan, _live.remove))
    attach(plan, plan.main_program)
    note_scheduler(plan.main_program)
    notes = notes_on(plan.startup_program)
    notes["starts"] = (*notes.get("starts", ()), plan)
    if plan.key:
        add_plan(plan.key, plan.places.first_document() if plan.places else plan.spec.document())
        # Paddle never frees a scope, so the handle in it would keep our threads and sockets.
        weakref.finalize(plan, close_plan, plan.key).atexit = False
    leave_jobs_at_exit()


def attach(plan: Plan, program: Program) -> None:
    notes_on(program)["plan"] = plan


def attached_to(program: Program) -> Plan | None:
    plan: Plan | None = notes_on(program).get("plan")
    return plan


def live_plans() -> list[Plan]:
    """Oldest first."""
    return [plan for each in list(_live) if (plan := each())]


def plan_of(program: Program = None) -> Plan:
    """The plan of a transpiled main program, or of a clone of one. Defaults to Paddle's default.

    This is how a fleet script gets what `transpile()` has returned.
    """
    if program is None:
        program = paddle.static.default_main_program()
    if isinstance(program, paddle.static.CompiledProgram):
        program = program._program
    if not isinstance(program, paddle.pir.Program | paddle.base.framework.Program):
        raise TypeError(f"program must be a paddle.static.Program, not {type(program).__name__}.")
    if plan := attached_to(program):
        return plan
    raise TranspileError(
        "this is no transpiled main program. Call plan_of() after transpile(), or after fleet's "
        "minimize(). If the model was built under a program_guard, pass it that main program."
    )
