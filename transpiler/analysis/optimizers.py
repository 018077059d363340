"""Reads the optimizer's ops, and checks that an update of our own can stand in for them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NoReturn

from ..errors import TranspileError
from ..ir.graph import Op
from ..ir.paddle_ops import Optimizer, class_of_optimizer, kind_of_optimizer, read_optimizer
from .gating import update_ops
from .gradients import Gradient
from .roles import TrainingGraph


class OptimizerReader:
    """It takes the `kinds` of `Optimizer`. `subject` and `way_out` frame its refusals."""

    def __init__(
        self, training: TrainingGraph, kinds: Collection[str], subject: str, way_out: str
    ) -> None:
        self._training, self._graph = training, training.graph
        self._kinds, self._subject, self._way_out = kinds, subject, way_out

    def refuse(self, fault: str) -> NoReturn:
        raise TranspileError(f"{self._subject}, but {fault}. {self._way_out}")

    def read(self, gradients: Iterable[Gradient], accumulates: bool) -> dict[Gradient, Optimizer]:
        found = {gradient: self._optimizer_of(gradient) for gradient in gradients}
        ops = [each.op for each in found.values()]
        for op, count in Counter(ops).items():
            if count > 1 or len(_updating(op.updates[0][1].readers)) > 1:
                self.refuse(f"`{op.updates[0][0].name}` shares its gradient, or has several")
        self._require_movable(set(ops))
        if accumulates:
            self._require_nothing_else_to_skip(set(ops))
        return found

    def _optimizer_of(self, gradient: Gradient) -> Optimizer:
        name, ops = gradient.parameter.name, _updating(gradient.parameter.writers)
        if len(ops) != 1:
            self.refuse(f"`{name}` is updated by {'several optimizers' if ops else 'hand'}")
        [op] = ops
        if kind_of_optimizer(op) not in self._kinds:
            self.refuse(f"`{name}` is updated by {class_of_optimizer(op)} (the op `{op.type}`)")
        try:
            optimizer = read_optimizer(self._graph, op)
        except ValueError as setting:
            self.refuse(f"the optimizer of `{name}` has {setting}")
        if optimizer.kind not in self._kinds:
            self.refuse(f"the optimizer of `{name}` has use_nesterov=True")
        return optimizer

    def _require_movable(self, ops: set[Op]) -> None:
        """All updates will happen where the last one stands."""
        read: set[object] = set()
        written: set[object] = set()
        for op in self._graph.ops[: max((op.index for op in ops), default=0)]:
            if op in ops:
                read.update(op.inputs)
                written.update(op.outputs)
            elif not (written.isdisjoint(op.inputs) and read.isdisjoint(op.outputs)):
                self.refuse(f"an op `{op.type}` has to run between two parameters' updates")

    def _require_nothing_else_to_skip(self, ops: set[Op]) -> None:
        for op in update_ops(self._training):
            for var in op.outputs if op not in ops else ():
                if var.persists:
                    self.refuse(
                        f"with accumulate_steps, `{op.type}` would have to skip `{var.name}` too"
                    )


def _updating(ops: Sequence[Op]) -> list[Op]:
    return [op for op in ops if op.updates]
