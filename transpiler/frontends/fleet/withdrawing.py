"""Takes our ops out of a program again, so that a further optimizer can join its first."""

import inspect
from typing import Any

from ...errors import TranspileError
from ...ir import Program, adapter_for
from ...ir.executor import notes_on
from ...rewriters.collective import Collective
from ...runtime.plans import attached_to


def note_owner(main: Program, optimizer: Any) -> None:
    notes_on(main)["optimizer"] = optimizer


def owner_of(main: Program) -> Any:
    """The distributed optimizer that has transpiled this very program, if any."""
    plan = attached_to(main)
    return notes_on(main).get("optimizer") if plan and plan.main_program is main else None


def withdraw_plan(main: Program, successor: Collective) -> None:
    """The startup program keeps the old plan's ops, which then only connect and broadcast."""
    if not (plan := attached_to(main)) or plan.main_program is not main:
        return
    owner = owner_of(main)
    has_moved_ops = plan.spec.moves_ops or (plan.spec.backend.library and plan.key)
    if has_moved_ops or not owner or _settings_of(owner.fleet_rewriter) != _settings_of(successor):
        raise TranspileError(
            "this program has already been transpiled, and a second optimizer can join the first "
            "only on the CPU, under the same strategy, and without gradient_merge, sharding or "
            "dgc. Give each a program of its own, or wrap only the one whose minimize() comes last."
        )
    ir = adapter_for(main)
    ops = ir.read(main).ops
    with ir.writing(main) as writer:
        writer.remove([op for op in ops if op.own and not op.is_static_collective])
    del notes_on(main)["plan"], main._origin_program


def _settings_of(rewriter: Collective) -> tuple[Any, ...]:
    names = inspect.signature(type(rewriter)).parameters
    return type(rewriter), *(getattr(rewriter, name, None) for name in names)
