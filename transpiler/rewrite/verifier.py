"""Proves that no rank's own data reaches a replicated variable without passing a collective.

This is the check on the gradient finder and the editor, so it uses nothing of theirs: only the
rewritten program, and the plan's table of state.
"""

import dataclasses
from collections.abc import Iterable

from ..analysis.roles import Role
from ..errors import TranspileError
from ..ir.batch_norm import uses_stored_statistics
from ..ir.graph import Graph, Kind, Op, Var
from ..ir.own_ops import Effect
from ..ir.paddle_ops import ASSIGNMENTS, UPDATE_LOSS_SCALE
from ..ir.writer import STEPS_KEY
from ..plan.state import Placement, StateTable

_WAY_OUT = "If it comes through a gradient, list that in params_grads=."


def verify(graph: Graph, state: StateTable, way_out: str = _WAY_OUT) -> None:
    """Averaged parameters are local too, but a step that averages must leave them equal."""
    # Ops that stand in for others make a second kind of step.
    stand_ins = [own for op in graph.ops if (own := op.own) and own.instead_of]
    phases = [(set(stand_ins), way_out)]
    if stand_ins:
        phases.append(({op for each in stand_ins for op in each.instead_of}, stand_ins[0].way_out))
    for resting, advice in phases:
        working = (op for op in graph.ops if op.own not in resting)
        _Verifier(graph, state, advice).run(working)


class _Verifier:
    def __init__(self, graph: Graph, state: StateTable, way_out: str) -> None:
        self._graph, self._way_out = graph, way_out
        self._declared_local = {*state.placed(Placement.LOCAL), *state.averaged}
        self._added = {each.name for each in state.entries if each.role is Role.ADDED}
        self._averaged = list(filter(None, map(graph.variables.get, state.averaged)))
        # For each variable that now differs between ranks, where the difference came from.
        self._origin: dict[Var, str] = {}
        for name, var in graph.variables.items():
            if var.kind is Kind.FEED:
                self._origin[var] = f"the feed `{name}`"
            elif name in self._declared_local:
                self._origin[var] = f"the local variable `{name}`"
        self._in_flight: set[Var] = set()
        # Computed from our count of steps. We follow a step in which the branches on these run.
        self._schedule: set[Var] = set()

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            tensors = [var for var in op.inputs if var.kind is not Kind.OURS]
            effect, arriving = op.effect, [var for var in tensors if var in self._in_flight]
            if effect is Effect.COMPLETES and not self._in_flight.issuperset(_temporary(tensors)):
                raise TranspileError("the program waits for an all_reduce that nothing starts.")
            if effect in (Effect.COMPLETES, Effect.UPDATES, Effect.CONSUMES):
                self._in_flight.difference_update(arriving)
                self._clear(arriving)
            elif arriving:
                raise TranspileError(f"`{op.type}` uses a gradient while it is being averaged.")
            if effect is Effect.STARTS:
                self._in_flight.update(_temporary(tensors))
            elif effect is Effect.MAKES_EQUAL:
                self._clear(op.outputs)
            elif op.type == UPDATE_LOSS_SCALE:
                self._follow_loss_scaling(op)
            elif effect not in (Effect.NONE, Effect.COMPLETES):
                self._follow(op, None, surely_runs=True)
                if not op.body and any(map(self._is_schedule, op.inputs)):
                    self._schedule.update(op.outputs)
            if effect is Effect.CONSUMES:
                self._origin.update(dict.fromkeys(arriving, "a gradient that was scattered"))
        if self._in_flight:
            raise TranspileError("an all_reduce is started, and nothing waits for it.")
        self._require_equal(self._averaged)

    def _require_equal(self, parameters: Iterable[Var]) -> None:
        for var in parameters:
            if var in self._origin:
                raise TranspileError(
                    f"the replicas would drift apart: nothing averages `{var.name}`. "
                    + self._way_out
                )

    def _learns_statistics(self, op: Op) -> bool:
        is_top_level = self._graph.ops[op.index] is op
        return not (is_top_level and uses_stored_statistics(self._graph, op))

    def _is_schedule(self, var: Var) -> bool:
        return var in self._schedule or (var.kind is Kind.OURS and var.name.endswith(STEPS_KEY))

    def _clear(self, variables: Iterable[Var]) -> None:
        for var in variables:
            self._origin.pop(var, None)

    def _follow_loss_scaling(self, op: Op) -> None:
        """It sets gradients to zero in place, and what else it writes does not depend on them."""
        gradients = _temporary(op.outputs)
        rest = dataclasses.replace(op, inputs=[var for var in op.inputs if var not in gradients])
        self._follow(rest, None, surely_runs=True)

    def _follow(self, op: Op, branch_origin: str | None, surely_runs: bool) -> None:
        """`branch_origin` is set where ranks may differ in whether the op runs at all."""
        outputs = op.outputs
        if op.statistics and not self._learns_statistics(op):
            outputs = [var for var in outputs if var not in op.statistics]
        if op.condition is not None:
            is_ours = op.condition in self._schedule
            written_inside = {var for inner in op.body for var in inner.outputs}
            # Each kind of average has its own branch, which has to do the whole job.
            averaged = [var for var in self._averaged if is_ours and var in written_inside]
            self._origin.update((var, f"the local variable `{var.name}`") for var in averaged)
            for inner in op.body:
                self._follow(inner, branch_origin or self._origin.get(op.condition), is_ours)
            self._require_equal(averaged)
            outputs = [var for var in outputs if var not in written_inside]
            if is_ours:
                # Snapshots are taken when the parameters are equal.
                self._clear(var for var in written_inside if var.kind is Kind.OURS)
        overwrites = op.type in ASSIGNMENTS
        sources = () if op.on_our_ring else op.inputs[:1] if overwrites else op.inputs
        origin = branch_origin or next(filter(None, map(self._origin.get, sources)), None)
        if origin is None and op.varies:
            origin = f"the op `{op.type}`"
        if origin is None:
            if overwrites and surely_runs:
                self._clear(outputs)
            return
        for var in outputs:
            if (var.persists or var.name in self._added) and var.name not in self._declared_local:
                raise TranspileError(
                    f"the replicas would drift apart: `{op.type}` writes `{var.name}` from "
                    f"{origin}, which differs between ranks and is not averaged on the way. "
                    f"{self._way_out} If each rank is meant to have its own `{var.name}`, set its "
                    "is_distributed to True."
                )
            self._origin.setdefault(var, origin)


def _temporary(variables: Iterable[Var]) -> set[Var]:
    return {var for var in variables if not var.persists}
