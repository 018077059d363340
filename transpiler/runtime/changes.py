"""Follows what a script does to a main program after `transpile()`."""

import dataclasses
from collections.abc import Collection

from ..analysis.roles import Role, roles_of_gained
from ..errors import TranspileError
from ..ir import Program, adapter_for
from ..ir.executor import notes_on
from ..ir.graph import Graph
from ..plan.state import Entry, Placement, StateTable
from ..rewrite.paddle_emitter import emitter_for
from ..rewrite.verifier import verify
from .plan import Plan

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
    state = plan.spec.state
    lacking = set(names).intersection(state.broadcast)
    state = state.changing(lacking, role=Role.UNSHARED, placement=Placement.LOCAL)
    _set_state(plan, dataclasses.replace(state, unshared=frozenset(names)))


def prepare_to_run(plan: Plan, program: Program, graph: Graph, is_editable: bool) -> None:
    """For a program with the plan's ops that has changed, or has been made from one."""
    _take_in(plan, graph)
    spec, ir = plan.spec, adapter_for(program)
    known = notes_on(program).get("writers") or notes_on(plan.main_program)["writers"]
    # What counts data goes on in every run.
    paced = {e.name for e in spec.state.entries if e.role.is_replicated or e.role is Role.UNSHARED}
    if spec.replicas > 1:
        try:
            _verify(plan, graph)
        except TranspileError as error:
            raise RuntimeError(f"the program has changed since transpile(), and {error}") from None
    late = [
        var
        for name, var in graph.variables.items()
        if name in paced and len(var.writers) > known.get(name, 0)
    ]
    if late and (spec.accumulate_steps > 1 or (spec.min_ranks and not spec.state.averaged)):
        if not is_editable:
            raise RuntimeError(
                f"ops that write `{late[0].name}` were added after transpile(), and would also "
                "run when gradients only accumulate. Run the program itself, not a "
                "CompiledProgram, or add them before transpile()."
            )
        assert plan.key
        with ir.writing(program) as writer:
            emit = emitter_for(writer, spec, plan.cluster, plan.key)
            emit.roll_back_until_due(graph.ops[0], late)
        graph = ir.read(program)
    note_as_verified(program, graph)


def _verify(plan: Plan, graph: Graph) -> None:
    state = plan.spec.state
    for name in state.placed(Placement.SHARDED):
        var = graph.variables.get(name)
        for op in (*var.readers, *var.writers) if var else ():
            if not op.own:
                raise TranspileError(
                    f"an op `{op.type}` uses `{name}`, which no rank has whole. Use GradAllReduce."
                )
    verify(graph, state, _WAY_OUT)


def _take_in(plan: Plan, graph: Graph) -> None:
    state, local = plan.spec.state, (Placement.LOCAL, Placement.AVERAGED)
    known = {each.name: each.placement in local for each in state.variables}
    gained = [
        Entry.of_variable(var.name, type_, role)
        for var, role in roles_of_gained(graph, known).items()
        if (type_ := graph.type_of(var))
    ]
    names = state.gained | {each.name for each in gained}
    _set_state(plan, dataclasses.replace(state, entries=(*state.entries, *gained), gained=names))


def _set_state(plan: Plan, state: StateTable) -> None:
    plan.spec = dataclasses.replace(plan.spec, state=state)
