"""Proves that no rank's own data reaches a replicated variable without passing a collective.

This is the check on the gradient finder and the editor, so it uses nothing of theirs: only the
rewritten program, and the names that the plan declares local.
"""

import dataclasses
from collections.abc import Collection, Iterable

from .errors import TranspileError
from .ir.graph import Graph, Kind, Op, Var
from .ir.writer import STEPS_KEY, OpType

# Our ops that leave a tensor as local or as replicated as it was.
_NEUTRAL = {
    OpType.BEGIN_STEP,
    OpType.BEGIN_LOCAL_STEP,
    OpType.BEGIN_SHARDED_STEP,
    OpType.CLAIM,
    OpType.END_STEP,
    OpType.FENCE,
    OpType.GATHER_TURNS,
    OpType.UPDATE_IS_DUE,
}
# And those whose results are the same on all replicas.
_SHARING = {
    OpType.END_LOCAL_STEP,
    OpType.GATHER_ROWS,
    OpType.SHARE_NORMS,
    OpType.SHARE_OVERFLOW,
    OpType.TAKE_TURN,
    OpType.STATIC_ALL_GATHER,
    OpType.STATIC_ALL_REDUCE,
    OpType.STATIC_BROADCAST,
}
_WAY_OUT = "If it comes through a gradient, list that in params_grads=."
_WAY_OUT_AFTER_WARM_UP = (
    "After the warm-up no mean gradient exists, because the momentum is taken before the codec: "
    'GradAllReduce(compression="int8") keeps one.'
)


def verify(
    graph: Graph,
    declared_local: Collection[str],
    meeting: Collection[str] = (),
    way_out: str = _WAY_OUT,
) -> None:
    """The parameters in `meeting` are local too, but a step that meets must leave them equal."""
    phases: list[tuple[set[OpType], str]] = [(set(), way_out)]
    own = (op for op in graph.ops if op.type in (OpType.UPDATE_START, OpType.UPDATE_WAIT))
    if not all(graph.describe(op)[1]["raw"] for op in own):
        # Each pair of ops rests while the other works: during a codec's warm-up, and after it.
        phases = [
            ({OpType.UPDATE_START, OpType.UPDATE_WAIT, OpType.SHARE_OVERFLOW}, way_out),
            ({OpType.ALL_REDUCE_START, OpType.ALL_REDUCE_WAIT}, _WAY_OUT_AFTER_WARM_UP),
        ]
    for resting, advice in phases:
        working = (op for op in graph.ops if op.type not in resting)
        _Verifier(graph, declared_local, meeting, advice).run(working)


class _Verifier:
    def __init__(
        self, graph: Graph, local: Collection[str], meeting: Collection[str], way_out: str
    ) -> None:
        self._way_out = way_out
        self._declared_local = {*local, *meeting}
        self._meeting = [graph.variables[name] for name in meeting]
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
            if op.type == OpType.ALL_REDUCE_WAIT:
                self._finish_all_reduce(tensors)
                continue
            arriving = [var for var in tensors if var in self._in_flight]
            if op.type in (OpType.UPDATE_WAIT, OpType.UPDATE_SHARDS):
                # It goes on to update, by whatever else it is given.
                self._finish_all_reduce(arriving)
            if not self._in_flight.isdisjoint(tensors):
                raise TranspileError(f"`{op.type}` uses a gradient while it is being averaged.")
            if op.type == OpType.ALL_REDUCE_START:
                self._in_flight.update(tensors)
            elif op.type == OpType.UPDATE_START:
                self._in_flight.update(var for var in tensors if not var.persists)
            elif op.type == "update_loss_scaling":
                self._follow_loss_scaling(op)
            elif op.type in _SHARING:
                self._clear(op.outputs)
            elif op.type not in _NEUTRAL:
                self._follow(op, None, surely_runs=True)
                if not op.body and any(map(self._is_schedule, op.inputs)):
                    self._schedule.update(op.outputs)
            if op.type == OpType.UPDATE_SHARDS:
                self._origin.update(dict.fromkeys(arriving, "a gradient that was scattered"))
        if self._in_flight:
            raise TranspileError("an all_reduce is started, and nothing waits for it.")
        self._require_met(self._meeting)

    def _require_met(self, parameters: Iterable[Var]) -> None:
        for var in parameters:
            if var in self._origin:
                raise TranspileError(
                    f"the replicas would drift apart: no meeting averages `{var.name}`. "
                    + self._way_out
                )

    def _is_schedule(self, var: Var) -> bool:
        return var in self._schedule or (var.kind is Kind.OURS and var.name.endswith(STEPS_KEY))

    def _clear(self, variables: Iterable[Var]) -> None:
        for var in variables:
            self._origin.pop(var, None)

    def _finish_all_reduce(self, tensors: list[Var]) -> None:
        if not self._in_flight.issuperset(tensors):
            raise TranspileError("the program waits for an all_reduce that nothing starts.")
        self._in_flight.difference_update(tensors)
        self._clear(tensors)

    def _follow_loss_scaling(self, op: Op) -> None:
        """It sets gradients to zero in place, and what else it writes does not depend on them."""
        gradients = {var for var in op.outputs if not var.persists}
        rest = dataclasses.replace(op, inputs=[var for var in op.inputs if var not in gradients])
        self._follow(rest, None, surely_runs=True)

    def _follow(self, op: Op, branch_origin: str | None, surely_runs: bool) -> None:
        """`branch_origin` is set where ranks may differ in whether the op runs at all."""
        outputs = op.outputs
        if op.condition is not None:
            is_ours = op.condition in self._schedule
            written_inside = {var for inner in op.body for var in inner.outputs}
            # Each kind of meeting has its own branch, which has to do the whole job.
            meeting = [var for var in self._meeting if is_ours and var in written_inside]
            self._origin.update((var, f"the local variable `{var.name}`") for var in meeting)
            for inner in op.body:
                self._follow(inner, branch_origin or self._origin.get(op.condition), is_ours)
            self._require_met(meeting)
            outputs = [var for var in outputs if var not in written_inside]
            if is_ours:
                # Snapshots are taken when the parameters are equal.
                self._clear(var for var in written_inside if var.kind is Kind.OURS)
        overwrites = op.type in ("assign", "assign_out")
        sources = () if op.on_our_ring else op.inputs[:1] if overwrites else op.inputs
        origin = branch_origin or next(filter(None, map(self._origin.get, sources)), None)
        if origin is None and op.varies:
            origin = f"the op `{op.type}`"
        if origin is None:
            if overwrites and surely_runs:
                self._clear(outputs)
            return
        for var in outputs:
            if var.persists and var.name not in self._declared_local:
                raise TranspileError(
                    f"the replicas would drift apart: `{op.type}` writes `{var.name}` from "
                    f"{origin}, which differs between ranks and is not averaged on the way. "
                    f"{self._way_out} If each rank is meant to have its own `{var.name}`, set its "
                    "is_distributed to True."
                )
            self._origin.setdefault(var, origin)
