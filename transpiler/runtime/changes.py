"""Follows what a script does to a main program after `transpile()`."""

import dataclasses
from collections.abc import Collection

from ..analysis import Role, roles_of_gained
from ..decisions import VariablePlan
from ..errors import TranspileError
from ..ir import Program, adapter_for
from ..ir.executor import notes_on
from ..ir.graph import Graph
from ..lowering import lowering_for
from ..plan import Plan
from ..rollback import roll_back_until_due
from ..verifier import verify

_WAY_OUT = (
    "Call transpile() after the last minimize(), or in a fleet script give every optimizer to "
    "fleet.distributed_optimizer(). Do not prune the program, or fetch only some optimizer's ops."
)


def note_as_verified(program: Program, graph: Graph) -> None:
    writers = {name: len(var.writers) for name, var in graph.variables.items()}
    notes_on(program).update(text=adapter_for(program).digest(program), writers=writers)


def is_verified(program: Program) -> bool:
    return bool(notes_on(program).get("text") == adapter_for(program).digest(program))


def catch_up(plan: Plan) -> None:
    """Take in the lasting variables that the plan's main program has gained."""
    if not is_verified(main := plan.main_program):
        _take_in(plan, adapter_for(main).read(main))


def keep_local(plan: Plan, names: Collection[str]) -> None:
    """For gained variables that some ranks lack."""
    decisions = plan._decisions
    variables = (
        each._replace(role=Role.UNSHARED) if each.name in names and each.role.is_broadcast else each
        for each in decisions.variables
    )
    plan._decisions = dataclasses.replace(
        decisions, variables=tuple(variables), unshared=frozenset(names)
    )


def prepare_to_run(plan: Plan, program: Program, graph: Graph, is_editable: bool) -> None:
    """For a program with the plan's ops that has changed, or has been made from one."""
    _take_in(plan, graph)
    decisions, ir = plan._decisions, adapter_for(program)
    known = notes_on(program).get("writers") or notes_on(plan.main_program)["writers"]
    # What counts data goes on in every run.
    paced = {e.name for e in decisions.variables if e.role.is_replicated or e.role is Role.UNSHARED}
    if decisions.replicas > 1:
        try:
            _verify(plan, graph)
        except TranspileError as error:
            raise RuntimeError(f"the program has changed since transpile(), and {error}") from None
    late = [
        var
        for name, var in graph.variables.items()
        if name in paced and len(var.writers) > known.get(name, 0)
    ]
    if late and decisions.accumulate_steps > 1:
        if not is_editable:
            raise RuntimeError(
                f"ops that write `{late[0].name}` were added after transpile(), and would also "
                "run when gradients only accumulate. Run the program itself, not a "
                "CompiledProgram, or add them before transpile()."
            )
        assert plan._key
        with ir.writing(program) as writer:
            lowering = lowering_for(writer, decisions, plan._cluster, plan._key)
            roll_back_until_due(lowering, graph.ops[0], late)
        graph = ir.read(program)
    note_as_verified(program, graph)


def _verify(plan: Plan, graph: Graph) -> None:
    decisions = plan._decisions
    for name in decisions.with_role(Role.SHARDED):
        var = graph.variables.get(name)
        for op in (*var.readers, *var.writers) if var else ():
            if not op.type.startswith("pdc_"):
                raise TranspileError(
                    f"an op `{op.type}` uses `{name}`, which no rank has whole. Use GradAllReduce."
                )
    meeting = [name for name in decisions.meeting if name in graph.variables]
    verify(graph, decisions.local, meeting, _WAY_OUT)


def _take_in(plan: Plan, graph: Graph) -> None:
    decisions = plan._decisions
    known = {each.name: each.role for each in decisions.variables}
    gained = [
        VariablePlan(var.name, type_, role)
        for var, role in roles_of_gained(graph, known, decisions.meeting).items()
        if (type_ := graph.type_of(var))
    ]
    plan._decisions = dataclasses.replace(
        decisions,
        variables=(*decisions.variables, *gained),
        gained=decisions.gained | {each.name for each in gained},
    )
