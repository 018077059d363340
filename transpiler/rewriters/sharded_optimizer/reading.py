"""Reads what the ops from each raw gradient to its update do, so that one kernel can do it all."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...analysis.gradients import Gradient
from ...analysis.optimizers import OptimizerReader
from ...analysis.roles import TrainingGraph
from ...ir import paddle_ops
from ...ir.graph import Op, TensorType, Var
from ...ir.paddle_ops import Optimizer
from ...plan.buckets import Bucket
from .spec import ShardRule

_MASTER_KEY = "@MASTER"


@dataclass
class _Approach:
    """What becomes of a gradient before the optimizer gets it."""

    source: Var
    ops: list[Op] = field(default_factory=list)
    norms: list[Op] = field(default_factory=list)
    factor: Var | None = None
    l1: float = 0
    l2: float = 0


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
        approaches: list[_Approach] = []
        for bucket in buckets:
            folded = [
                *filter(None, (self._fold(each, found[each].op) for each in bucket.gradients))
            ]
            self.scattered.append(len(folded) == len(bucket.gradients))
            given = (_Approach(found[each].gradient) for each in bucket.gradients)
            approaches += folded if self.scattered[-1] else given

        self._scalars: dict[Var, int] = {}
        self.operands = [each.source for each in approaches]  # of our op
        for (gradient, optimizer), approach in zip(found.items(), approaches, strict=True):
            self.rules[gradient.parameter.name] = self._rule(gradient, optimizer, approach)
            self.operands += optimizer.parameter, *optimizer.powers
        self.operands += self._scalars
        # The ops that take a raw gradient's norm, each with its parameter's number.
        self.norms = {op: number for number, each in enumerate(approaches) for op in each.norms}
        replaced = {*self.norms, *(each.op for each in found.values())}
        replaced.update(op for each in approaches for op in each.ops)
        replaced.update(self._constants_only_for(replaced))
        self.replaced = sorted(replaced, key=lambda op: op.index)

    def _rule(self, gradient: Gradient, optimizer: Optimizer, approach: _Approach) -> ShardRule:
        type_ = self._graph.type_of(approach.source)
        if type_ is None or type_.dtype != gradient.type.dtype:
            name = gradient.parameter.name
            self._optimizers.refuse(f"`{name}` is {gradient.type} and its gradient {type_}")
        settings = optimizer.settings._replace(
            l1=approach.l1, l2=approach.l2 + optimizer.settings.l2
        )
        rate, factor, skip = map(self._number, (optimizer.rate, approach.factor, optimizer.skip))
        elements, state = gradient.type.elements, self._state_of(gradient, optimizer)
        return ShardRule(optimizer.kind, settings, elements, rate, factor, skip, state)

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

    def _fold(self, gradient: Gradient, optimizer: Op) -> _Approach | None:
        """None unless all that is done is global-norm clipping, and then weight decay."""
        var, approach = gradient.var, _Approach(gradient.var)
        if var.detached:
            return None
        users = _users(var, gradient.ready)
        while (
            users[1:]
            and users[0].type == paddle_ops.SQUARED_NORM
            and users[0].index >= self._backward_end
        ):
            approach.norms.append(users.pop(0))
        stages = (paddle_ops.PRODUCTS, self._take_factor), ({paddle_ops.SUM}, self._take_decay)
        for types, take in stages:
            if not users or (op := users[0]).type not in types:
                continue
            others = [each for each in op.inputs if each is not var]
            if len(op.inputs) != 2 or len(others) != 1:
                return None
            if not take(gradient, op, others[0], approach):
                return None
            approach.ops.append(op)
            [result] = op.outputs
            if result is not var and (len(users) > 1 or result.persists or result.detached):
                return None
            var, users = result, _users(result, op.index + 1)
        return approach if users == [optimizer] and var is optimizer.updates[0][1] else None

    def _take_factor(self, gradient: Gradient, op: Op, factor: Var, approach: _Approach) -> bool:
        approach.factor, type_ = factor, self._graph.type_of(factor)
        is_scalar = type_ is not None and type_.is_float and set(type_.shape) <= {1}
        is_final = all(each.index < op.index for each in factor.writers)
        # Without a norm it is no clipping but the user's own product, which they may fetch.
        return is_scalar and is_final and bool(approach.norms)

    def _take_decay(self, gradient: Gradient, op: Op, term: Var, approach: _Approach) -> bool:
        if (
            not (scale := _made_only_for(term, op, paddle_ops.SCALE))
            or len(gradient.parameter.writers) > 1
        ):
            return False
        factor, source = paddle_ops.factor_of(self._graph, scale), scale.inputs[0]
        if factor is None:
            return False
        approach.ops.append(scale)
        if sign := _made_only_for(source, scale, paddle_ops.SIGN):
            approach.ops.append(sign)
            approach.l1, source = factor, sign.inputs[0]
        else:
            approach.l2 = factor
        return source is gradient.parameter

    def _constants_only_for(self, ops: set[Op]) -> set[Op]:
        inputs = {var for op in ops for var in op.inputs if var not in self._scalars}
        constants = (
            var for var in inputs if [op.type for op in var.writers] == [paddle_ops.CONSTANT]
        )
        return {var.writers[0] for var in constants if ops.issuperset(var.readers)}


def _users(var: Var, start: int) -> list[Op]:
    users = {op for op in (*var.readers, *var.writers) if op.index >= start}
    return sorted(users, key=lambda op: op.index)


def _made_only_for(var: Var, reader: Op, op_type: str) -> Op | None:
    is_private = var.readers == [reader] and not var.persists
    return var.writers[0] if is_private and [op.type for op in var.writers] == [op_type] else None
