"""Follows the batch's axis through a forward pass, to find where a replica's rows meet."""

from collections.abc import Collection, Iterator

from ..ir import axes
from ..ir.batch_norm import uses_batch_statistics
from ..ir.graph import Graph, Kind, Op, Var
from .batch import Batch


class Rows:
    def __init__(self, graph: Graph, batch: Batch) -> None:
        self._graph, self._batch = graph, batch
        feeds = {v: graph.type_of(v) for v in batch.data if v.kind is Kind.FEED}
        shapes = [each.shape for each in feeds.values() if each and each.shape]
        is_open = any(-1 in shape for shape in shapes)
        # What the batch's axis shows as in a shape.
        self._sizes = {-1} if is_open else {shape[0] for shape in shapes} - {1}
        self._axis = {var: found[0] for var in feeds if (found := self._candidates(var))}
        if not is_open:
            self._axis = {var: axis for var, axis in self._axis.items() if axis == 0}
        self.unclear_feed = min((v.name for v in feeds if len(batch.open_axes(v)) > 1), default="")
        # Figures about all rows, with the op that has made them so.
        self.pooled: dict[Var, str] = {}
        self._meetings: dict[Op, str] = {}
        measured = set[Var]()
        for op in batch.ops:
            given = [var for var in op.inputs if var in batch.data and var not in measured]
            if op.type in axes.MEASURES or not (given or op.varies):
                measured.update(op.outputs)
            elif op.outputs and not op.is_static_collective and not op.backward:
                self._follow(op, given)

    def where_they_meet(self, allowed: Collection[Op], is_synchronised: bool) -> Iterator[str]:
        """What makes a row's loss depend on the other rows of the same run, and a way out."""
        for op in self._batch.ops:
            is_norm = uses_batch_statistics(self._graph, op) and not is_synchronised
            if is_norm and not self._batch.data.isdisjoint(op.outputs):
                yield "BatchNorm takes each replica's own statistics. Pass sync_batch_norm=True."
            elif op in self._meetings and op not in allowed:
                yield sees_own_rows(self._meetings[op])

    def _follow(self, op: Op, given: list[Var]) -> None:
        rows = [var for var in given if var in self._axis]
        earlier = next(filter(None, map(self.pooled.get, given)), None)
        places = {
            place
            for var in rows
            for place in axes.axis_in_result(self._graph, op, var, self._axis[var])
        }
        combines = bool(rows) and self._axis[rows[0]] in axes.combined_axes(self._graph, op)
        found = {var: self._place(rows, places, var) for var in op.outputs} if rows else {}
        if combines and self._count(op.outputs[0]) < self._count(rows[0]):
            found = {}
        for var in op.outputs:  # which an op may write anew
            self._axis.pop(var, None)
            self.pooled.pop(var, None)
        self._axis |= {var: axis for var, axis in found.items() if axis is not None}
        name = op.type if combines or None in places or len(places) > 1 else None
        if any(var in self._axis for var in op.outputs):
            if name := earlier or name:
                self._meetings[op] = name
        elif name := name or (earlier if all(var in self.pooled for var in given) else None):
            self.pooled |= dict.fromkeys(op.outputs, name)

    def _place(self, rows: list[Var], places: set[int | None], result: Var) -> int | None:
        candidates, rank = self._candidates(result), len(axes.all_axes(self._graph, result))
        if places:
            kept = (rank + place for place in places if place is not None)
            return min((axis for axis in kept if axis in candidates), default=None)
        axis = self._axis[rows[0]]
        if -1 not in self._sizes:
            return next((each for each in (axis, 0) if each in candidates), None)
        earlier = self._candidates(rows[0]).index(axis)
        return candidates[min(earlier, len(candidates) - 1)] if candidates else None

    def _candidates(self, var: Var) -> list[int]:
        type_ = self._graph.type_of(var)
        return [i for i, size in enumerate(type_.shape if type_ else ()) if size in self._sizes]

    def _count(self, var: Var) -> int:
        return len(self._candidates(var))


def sees_own_rows(name: str) -> str:
    return f"`{name}` sees only each replica's own rows. Give it static.all_gather(x)."
