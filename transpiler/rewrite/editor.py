"""The places in a main program at which a rewriter adds ops. Each gives an emitter there."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from ..analysis.roles import TrainingGraph
from ..ir.graph import Op, Var
from ..plan.buckets import Bucket, buckets_in
from .emitter import Emitter

E = TypeVar("E", bound=Emitter)


class Editor(Generic[E]):
    def __init__(self, training: TrainingGraph, emitter: E) -> None:
        self.training, self.buckets = training, buckets_in(training, emitter.spec.buckets)
        self._emitter, self._writer, self._ops = emitter, emitter.writer, training.graph.ops
        self._replaced: Sequence[Op] = ()
        emitter.declared = training.graph.variables

    def at(self, index: int) -> E:
        """Before the op with that index."""
        self._writer.go_before(self._ops[index] if index < len(self._ops) else None)
        return self._emitter

    def at_start(self) -> E:
        return self.at(0)

    def at_end(self) -> E:
        return self.at(len(self._ops))

    def after(self, op: Op) -> E:
        return self.at(op.index + 1)

    def after_producers(self) -> Iterator[tuple[Bucket, E]]:
        """For each bucket. What is added there runs at once, and may write undeclared."""
        for bucket, following in zip(self.buckets, [*self.buckets[1:], None], strict=False):
            emitter = self.at(bucket.ready)
            if read := [each.var for each in bucket.gradients if each.is_read_early]:
                emitter.claim(read)
            yield bucket, emitter
            if following:
                self._hold_back(bucket.ready, following.ready)

    def before_consumers(self, buckets: Sequence[Bucket]) -> Iterator[tuple[Bucket, E]]:
        """Late, but in order, so that early buckets update while later ones travel."""
        places = [len(self._ops)]
        for bucket in reversed(buckets):
            places.append(min(places[-1], bucket.needed))
        for bucket in buckets:
            yield bucket, self.at(places.pop())

    def only_if_due(self, ops: Sequence[Op]) -> None:
        """In runs in which the optimizer updates. No place among the ops is left afterwards."""
        with self._writer.branch(self.after(ops[-1]).update_is_due(by_optimizer=True)):
            self._writer.move(ops)

    def in_place_of(self, ops: Sequence[Op]) -> E:
        """Where the last of them stands. They leave the program when the rewrite ends."""
        self._replaced = ops
        return self.after(ops[-1])

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Also puts the user's own collectives into one order with all that is added meanwhile.

        They block, so ranks whose executors chose different orders could wait for each other.
        """
        collectives = [op for op in self._ops if op.is_static_collective]
        for op in collectives:
            self.after(op).order_static_collectives()
        yield
        for op in collectives:
            self.at(op.index).order_static_collectives()
        if any(var.detached for var in self.training.graph.variables.values()):
            self._writer.order_detached_reads()
        if self._replaced:  # last, because places are found by these
            self._writer.remove(self._replaced)

    def _hold_back(self, start: int, end: int) -> None:
        """Keep the backward ops from `start` on behind what has been inserted there.

        Left to itself, the executor may put off a start op until the backward pass is nearly over.
        """
        for op in self._ops[start:end]:
            for var in op.inputs if op.backward else ():
                if self._is_activation_gradient(var):
                    self.at(op.index).hold_back(var)
                    return

    @functools.cached_property
    def _gradients(self) -> set[Var]:
        return {gradient.var for gradient in self.training.gradients}

    def _is_activation_gradient(self, var: Var) -> bool:
        return (
            var not in self._gradients
            and not var.sparse
            and any(op.backward for op in var.writers)
            and (type_ := self.training.graph.type_of(var)) is not None
            # Paddle aborts the process if a custom op takes a scalar in place.
            and type_.shape != ()
        )
