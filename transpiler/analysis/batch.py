"""The part of a forward pass that depends on a replica's batch, and which sizes go together."""

import functools
from collections.abc import Collection, Hashable
from typing import NamedTuple

from ..ir import arithmetic, axes
from ..ir.graph import SETTING, Graph, Kind, Op, Var


class _Size(NamedTuple):
    origin: Var  # a feed, or the result of an op that decides its own size
    axes: int  # how many sizes that only a run shows it is the product of

    @property
    def rows(self) -> "_Size":
        return _Size(self.origin, 1)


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
        # What differs between replicas. All else is from parameters, constants and collectives.
        feeds = (var for var in graph.variables.values() if var.kind is Kind.FEED)
        self.data = {var for var in feeds if not var.name.startswith(SETTING)}
        for op in self.ops:
            if op.varies or not (self.data.isdisjoint(op.inputs) or self._is_shared(op)):
                self.data.update(v for v in op.outputs if v.kind is Kind.TEMPORARY)
        self._same: dict[_Size, _Size] = {}

    def _is_shared(self, op: Op) -> bool:
        """A scalar's mean over ranks is followed further, since it may stand for a count."""
        if arithmetic.fills_a_scalar(self._graph, op):
            return True
        if arithmetic.takes_mean_over_ranks(self._graph, op):
            return not self.is_scalar(self._graph.describe(op)[0]["x"][0])
        return op.is_static_collective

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

    def spans_batch(self, var: Var, along: Collection[int]) -> bool:
        """Where all sizes are declared, the first is taken for the batch's."""
        return set(self.open_axes(var) or [0]).issubset(along)

    def size_of(self, var: Var, along: Collection[int]) -> Hashable:
        """Equal for those that are fixed multiples of each other."""
        if not (open_axes := self.open_axes(var)):
            return "declared"
        size = self._sizes.get(var, _Size(var, len(open_axes)))
        kept = len(set(open_axes).difference(along))
        return self._root(_Size(size.origin, size.axes - kept))

    def _root(self, size: _Size) -> _Size:
        while size in self._same:
            size = self._same[size]
        return size

    def _equate(self, one: _Size, other: _Size) -> None:
        if self._root(one) != self._root(other):
            self._same[self._root(other)] = self._root(one)

    @functools.cached_property
    def _sizes(self) -> dict[Var, _Size]:
        """Tensors that meet in an op have the same rows, and but for a product the same lengths."""
        sizes: dict[Var, _Size] = {}
        for op in self.ops:
            given = [var for var in op.inputs if var in self.data and self.open_axes(var)]
            if not (given := given and axes.sized_like(self._graph, op, given)):
                continue
            known = {var: sizes.get(var) or _Size(var, len(self.open_axes(var))) for var in given}
            source = max(given, key=lambda var: known[var].axes)
            size = known[source]
            for other in known.values():
                self._equate(size.rows, other.rows)
                if other.axes == size.axes and not axes.is_product(op):
                    self._equate(size, other)
            for var in op.outputs:
                gained = len(self.open_axes(var)) - len(self.open_axes(source))
                sizes[var] = _Size(size.origin, size.axes + gained * (op.type not in axes.RESHAPES))
        return sizes
