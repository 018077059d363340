"""Reads what the ops from each raw gradient to its update do, so that one kernel can do it all."""

from collections.abc import Sequence

from ...analysis.folding import Folded, constants_only_for, fold, unfolded, users_of
from ...analysis.gradients import Gradient
from ...analysis.optimizers import OptimizerReader
from ...analysis.roles import TrainingGraph
from ...ir import paddle_ops
from ...ir.graph import Op, TensorType, Var
from ...ir.paddle_ops import Optimizer
from ...plan.buckets import Bucket
from .spec import ShardRule

_MASTER_KEY = "@MASTER"


class ShardReader:
    def __init__(
        self, training: TrainingGraph, buckets: Sequence[Bucket], accumulates: bool
    ) -> None:
        self._graph, self._backward_end = training.graph, training.gradients[-1].ready
        subject = "ShardedOptimizer stands in for SGD, Momentum, Adam and AdamW"
        way_out = "Use GradAllReduce, which takes any optimizer."
        kinds = "sgd", "momentum", "nesterov", "adam"
        self._optimizers = OptimizerReader(training, kinds, subject, way_out)
        for gradient in training.gradients:
            if gradient.var.sparse:
                self._optimizers.refuse(f"the gradient of `{gradient.parameter.name}` is sparse")
        gradients = (gradient for bucket in buckets for gradient in bucket.gradients)
        found = self._optimizers.read(gradients, accumulates)

        # These four are as `ShardedSpec` has them.
        self.scattered: list[bool] = []
        self.rules: dict[str, ShardRule] = {}
        self.types: dict[str, TensorType] = {}
        self.masters: dict[str, str] = {}
        updates: list[Folded] = []
        for bucket in buckets:
            folded = [*filter(None, (self._fold(each, found[each]) for each in bucket.gradients))]
            self.scattered.append(len(folded) == len(bucket.gradients))
            given = (unfolded(found[each]) for each in bucket.gradients)
            updates += folded if self.scattered[-1] else given

        self._scalars: dict[Var, int] = {}
        self.operands = [each.source for each in updates]  # of our op
        # The ops that take a raw gradient's norm, each with its parameter's number.
        self.norms: dict[Op, int] = {}
        for number, (gradient, update) in enumerate(zip(found, updates, strict=True)):
            self.rules[gradient.parameter.name] = self._rule(gradient, update)
            self.operands += update.optimizer.parameter, *update.optimizer.powers
            if update.factor:
                self.norms |= dict.fromkeys(_other_users(gradient, update), number)
        self.operands += self._scalars
        replaced = {*self.norms, *(op for each in updates for op in each.ops)}
        replaced |= constants_only_for(replaced, but_not=self._scalars)
        self.replaced = sorted(replaced, key=lambda op: op.index)

    def _rule(self, gradient: Gradient, update: Folded) -> ShardRule:
        type_, optimizer = self._graph.type_of(update.source), update.optimizer
        if type_ is None or type_.dtype != gradient.type.dtype:
            name = gradient.parameter.name
            self._optimizers.refuse(f"`{name}` is {gradient.type} and its gradient {type_}")
        rate, factor, skip = map(self._number, (optimizer.rate, update.factor, optimizer.skip))
        elements, state = gradient.type.elements, self._state_of(gradient, optimizer)
        return ShardRule(optimizer.kind, update.settings, elements, rate, factor, skip, state)

    def _number(self, scalar: Var | None) -> int:
        return self._scalars.setdefault(scalar, len(self._scalars)) if scalar else -1

    def _state_of(self, gradient: Gradient, optimizer: Optimizer) -> tuple[str, ...]:
        op, (dtype, shape) = optimizer.op, gradient.type
        variables = [*optimizer.moments, *op.masters]
        for var in variables:
            if others := {*var.readers, *var.writers} - {op}:
                self._optimizers.refuse(
                    f"an op `{others.pop().type}` uses `{var.name}`, which no rank would have whole"
                )
        names = [var.name for var in variables]
        if gradient.type.is_half:
            names += [] if op.masters else [gradient.parameter.name + _MASTER_KEY]
            self.masters[names[-1]] = gradient.parameter.name
        kept = TensorType("float64" if dtype == "float64" else "float32", shape)
        self.types.update(dict.fromkeys(names, kept))
        return tuple(names)

    def _fold(self, gradient: Gradient, optimizer: Optimizer) -> Folded | None:
        """None unless all that is done is global-norm clipping, and then weight decay."""
        found = fold(self._graph, optimizer, gradient.ready)
        norms, first = (
            _other_users(gradient, found),
            min(op.index for op in found.ops if found.source in op.inputs),
        )
        are_norms = all(
            op.type == paddle_ops.SQUARED_NORM and self._backward_end <= op.index < first
            for op in norms
        )
        # Without a norm it is no clipping but the user's own product, which they may fetch.
        is_clipping = are_norms and bool(norms) == bool(found.factor)
        is_raw = found.source is gradient.var and not gradient.var.detached
        return found if is_raw and is_clipping else None


def _other_users(gradient: Gradient, update: Folded) -> list[Op]:
    others = users_of(gradient.var, gradient.ready).difference(update.ops)
    return sorted(others, key=lambda op: op.index)
