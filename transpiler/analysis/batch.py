"""What a forward pass does with its batch: which sizes go together, and where rows meet."""

import functools
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from ..ir import arithmetic
from ..ir.batch_norm import uses_batch_statistics
from ..ir.graph import Graph, Kind, Op, Var


class _Size(NamedTuple):
    origin: Var  # a feed, or the result of an op that decides its own size
    axes: int  # how many sizes that only a run shows it is the product of


class Batch:
    """For the ops that lead to some losses."""

    def __init__(self, graph: Graph, losses: Collection[tuple[Op, Var]]) -> None:
        self._graph, self.ops = graph, list[Op]()
        needed = set[Var]()
        for op in reversed(graph.ops):
            if not needed.isdisjoint(op.outputs):
                self.ops.append(op)
                needed.update(var for var in op.inputs if not var.persists)
            needed.update(loss for seed, loss in losses if seed is op)
        self.ops.reverse()
        # What differs from run to run. All else follows from parameters and constants.
        self.data = {var for var in graph.variables.values() if var.kind is Kind.FEED}
        for op in self.ops:
            if op.varies or not self.data.isdisjoint(op.inputs):
                self.data.update(v for v in op.outputs if v.kind is Kind.TEMPORARY)
        self._same: dict[Var, Var] = {}

    @functools.cached_property
    def differentiated(self) -> set[Var]:
        """Says which of the tensors that are summed have a gradient."""
        if found := arithmetic.differentiated(self._graph):
            return found
        found = {var for var in self._graph.variables.values() if var.trainable}
        for op in self.ops:
            if not found.isdisjoint(op.inputs):
                types = zip(op.outputs, map(self._graph.type_of, op.outputs), strict=True)
                found.update(var for var, type_ in types if type_ is None or type_.is_float)
        return found

    def open_axes(self, var: Var) -> list[int]:
        """Those whose sizes only a run shows."""
        type_ = self._graph.type_of(var)
        return [axis for axis, size in enumerate(type_.shape if type_ else ()) if size < 0]

    def is_scalar(self, var: Var) -> bool:
        type_ = self._graph.type_of(var)
        return type_ is not None and set(type_.shape) <= {1}

    def spans_batch(self, var: Var, axes: Collection[int]) -> bool:
        """Where all sizes are declared, the first is taken for the batch's."""
        return set(self.open_axes(var) or [0]).issubset(axes)

    def size_of(self, var: Var, axes: Collection[int]) -> Hashable:
        """Equal for those that are fixed multiples of each other."""
        if not (open_axes := self.open_axes(var)):
            return "declared"
        size = self._sizes.get(var, _Size(var, len(open_axes)))
        return _Size(self._root(size.origin), size.axes - len(set(open_axes).difference(axes)))

    def _root(self, origin: Var) -> Var:
        while origin in self._same:
            origin = self._same[origin]
        return origin

    @functools.cached_property
    def _sizes(self) -> dict[Var, _Size]:
        """Tensors that meet in an op have the same rows."""
        sizes: dict[Var, _Size] = {}
        for op in self.ops:
            given = [var for var in op.inputs if var in self.data and self.open_axes(var)]
            if op.type in arithmetic.GATHERS and given:
                index = self._graph.describe(op)[0]["index"]
                given = index if index[0] in given else given
            if not given or (op.type in arithmetic.RESIZES and self._changes_rows(op)):
                continue
            known = [sizes.get(var) or _Size(var, len(self.open_axes(var))) for var in given]
            origin = self._root(known[0].origin)
            others = {self._root(each.origin) for each in known} - {origin}
            self._same.update(dict.fromkeys(others, origin))
            for var in op.outputs:
                gained = len(self.open_axes(var)) - len(self.open_axes(given[0]))
                is_reshaped = op.type in arithmetic.RESHAPES
                sizes[var] = _Size(origin, known[0].axes + (0 if is_reshaped else gained))
        return sizes

    def _changes_rows(self, op: Op) -> bool:
        """Features may be joined along another axis."""
        return not self._graph.describe(op)[1].get("axis") or len(op.inputs) < 2

    def where_rows_meet(self, allowed: Collection[Op], is_synchronised: bool) -> Iterator[str]:
        """What makes a row's loss depend on the other rows of the same run, and a way out."""
        pooled: dict[Var, str] = {}  # figures about all rows
        gathered, measured = set[Var](), set[Var]()
        for op in self.ops:
            rows = [var for var in op.inputs if var in self.data and var not in measured]
            if op.type in arithmetic.MEASURES or not (rows or op.varies):
                measured.update(op.outputs)
            elif op.is_static_collective or not gathered.isdisjoint(rows):
                gathered.update(op.outputs)
            elif not is_synchronised and uses_batch_statistics(self._graph, op):
                yield "BatchNorm takes each replica's own statistics. Pass sync_batch_norm=True."
            elif op not in allowed and (name := self._meeting(op, rows, pooled)):
                yield f"`{name}` sees only each replica's own rows. Give it static.all_gather(x)."

    def _meeting(self, op: Op, rows: list[Var], pooled: dict[Var, str]) -> str | None:
        has_rows = self._has_rows(op.outputs[0]) if op.outputs else []
        if len(rows) == 2 and has_rows == [True, True]:  # each row with each other
            is_new = has_rows not in map(self._has_rows, rows)
            return op.type if is_new or arithmetic.is_matrix_product(op) else None
        name = next(filter(None, map(pooled.get, rows)), None)
        if not name and rows and any(self._has_rows(rows[0])[:1]):
            name = op.type if 0 in arithmetic.axes_of(self._graph, op) else None
        if name and not any(has_rows):
            pooled.update(dict.fromkeys(op.outputs, name))
        return name if any(has_rows) else None

    def _has_rows(self, var: Var) -> list[bool]:
        """By axis."""
        type_ = self._graph.type_of(var)
        return [size in self._row_counts for size in type_.shape] if type_ else []

    @functools.cached_property
    def _row_counts(self) -> set[int]:
        """What the batch's axis shows as in a shape."""
        feeds = (self._graph.type_of(var) for var in self.data if var.kind is Kind.FEED)
        sizes = {each.shape[0] for each in feeds if each and each.shape}
        return {-1} if -1 in sizes else sizes - {1}
