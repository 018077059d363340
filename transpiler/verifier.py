"""Proves that no rank's own data reaches a replicated variable without passing a collective.

This is the check on the gradient finder and the editor, so it uses nothing of theirs: only the
rewritten program, and the names that the plan declares local.
"""

from collections.abc import Collection, Iterable

from .errors import TranspileError
from .ir.edits import OpType
from .ir.graph import Graph, Kind, Op, Var

# Our ops that leave a tensor as local or as replicated as it was.
_NEUTRAL = {OpType.BEGIN_STEP, OpType.END_STEP, OpType.FENCE, OpType.UPDATE_IS_DUE}


def verify(graph: Graph, declared_local: Collection[str]) -> None:
    _Verifier(graph, frozenset(declared_local)).run(graph.ops)


class _Verifier:
    def __init__(self, graph: Graph, declared_local: frozenset[str]) -> None:
        self._declared_local = declared_local
        # For each variable that now differs between ranks, where the difference came from.
        self._origin: dict[Var, str] = {}
        for name, var in graph.variables.items():
            if var.kind is Kind.FEED:
                self._origin[var] = f"the feed `{name}`"
            elif name in declared_local:
                self._origin[var] = f"the local variable `{name}`"
        self._in_flight: set[Var] = set()

    def run(self, ops: Iterable[Op]) -> None:
        for op in ops:
            tensors = [var for var in op.inputs if var.kind is not Kind.HANDLE]
            if op.type == OpType.ALL_REDUCE_WAIT:
                self._finish_all_reduce(tensors)
                continue
            if not self._in_flight.isdisjoint(tensors):
                raise TranspileError(f"`{op.type}` uses a gradient while it is being averaged.")
            if op.type == OpType.ALL_REDUCE_START:
                self._in_flight.update(tensors)
            elif op.type not in _NEUTRAL:
                self._follow(op, None)
        if self._in_flight:
            raise TranspileError("an all_reduce is started, and nothing waits for it.")

    def _finish_all_reduce(self, tensors: list[Var]) -> None:
        if not self._in_flight.issuperset(tensors):
            raise TranspileError("the program waits for an all_reduce that nothing starts.")
        self._in_flight.difference_update(tensors)
        for var in tensors:
            self._origin.pop(var, None)

    def _follow(self, op: Op, branch_origin: str | None) -> None:
        """`branch_origin` is set where ranks may differ in whether the op runs at all."""
        outputs = op.outputs
        if op.condition is not None:
            for inner in op.body:
                self._follow(inner, branch_origin or self._origin.get(op.condition))
            written_inside = {var for inner in op.body for var in inner.outputs}
            outputs = [var for var in outputs if var not in written_inside]
        origin = branch_origin or next(filter(None, map(self._origin.get, op.inputs)), None)
        if origin is None and op.varies:
            origin = f"the op `{op.type}`"
        if origin is None:
            return
        for var in outputs:
            if var.persists and var.name not in self._declared_local:
                raise TranspileError(
                    f"the replicas would drift apart: `{op.type}` writes `{var.name}` from "
                    f"{origin}, which differs between ranks and is not averaged on the way. If it "
                    "comes through a gradient, list that in params_grads=. If each rank is meant "
                    f"to have its own `{var.name}`, set its is_distributed to True."
                )
            self._origin.setdefault(var, origin)
