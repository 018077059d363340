"""Reads the clipping and decay before an optimizer's op, so that one kernel can do all three.

The kernel rounds as these ops do, so whether they are folded into it changes no result.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..ir import paddle_ops
from ..ir.graph import Graph, Op, Var
from ..ir.paddle_ops import Optimizer, Settings
from .gradients import has_type_of


@dataclass
class Folded:
    optimizer: Optimizer
    source: Var  # the gradient before all `ops`
    settings: Settings
    ops: list[Op] = field(default_factory=list)
    factor: Var | None = None


def unfolded(optimizer: Optimizer) -> Folded:
    return Folded(optimizer, optimizer.gradient, optimizer.settings, [optimizer.op])


def fold(graph: Graph, optimizer: Optimizer, first: int = 0) -> Folded:
    """Goes back through decay and then a product, from op `first` on, if no other op sees them."""
    found, index = unfolded(optimizer), optimizer.op.index
    for types, take in (({paddle_ops.SUM}, _take_decay), (paddle_ops.PRODUCTS, _take_factor)):
        result = found.source
        op = result.maker_before(index)
        if op is None or op.index < first or op.type not in types or len(op.inputs) != 2:
            continue
        if result.persists or result.detached or users_of(result, op.index + 1) - {*found.ops}:
            continue
        for source, other in (op.inputs, op.inputs[::-1]):
            is_kept = all(each.index <= op.index or each in found.ops for each in source.writers)
            fits = source is not other and has_type_of(graph, optimizer.parameter, source)
            if is_kept and fits and not source.sparse and take(graph, op, other, found):
                found.source, index = source, op.index
                found.ops.append(op)
                break
    return found


def users_of(var: Var, first: int) -> set[Op]:
    return {op for op in (*var.readers, *var.writers) if op.index >= first}


def constants_only_for(ops: set[Op], but_not: Iterable[Var]) -> set[Op]:
    inputs = {var for op in ops for var in op.inputs}.difference(but_not)
    constants = (var for var in inputs if [op.type for op in var.writers] == [paddle_ops.CONSTANT])
    return {var.writers[0] for var in constants if ops.issuperset(var.readers)}


def _take_factor(graph: Graph, op: Op, factor: Var, found: Folded) -> bool:
    type_ = graph.type_of(factor)
    is_scalar = type_ is not None and type_.is_float and set(type_.shape) <= {1}
    if is_taken := is_scalar and all(each.index < op.index for each in factor.writers):
        found.factor = factor
    return is_taken


def _take_decay(graph: Graph, op: Op, term: Var, found: Folded) -> bool:
    parameter, last = found.optimizer.parameter, found.optimizer.op
    if found.settings.l2 or not (scale := _made_only_for(term, op, paddle_ops.SCALE)):
        return False
    sign = _made_only_for(scale.inputs[0], scale, paddle_ops.SIGN)
    first, factor = sign or scale, paddle_ops.factor_of(graph, scale)
    is_changed = any(first.index < each.index < last.index for each in parameter.writers)
    if factor is None or first.inputs[0] is not parameter or is_changed:
        return False
    found.settings = (
        found.settings._replace(l1=factor) if sign else found.settings._replace(l2=factor)
    )
    found.ops += {first, scale}
    return True


def _made_only_for(var: Var, reader: Op, op_type: str) -> Op | None:
    is_private = var.readers == [reader] and not var.persists
    return var.writers[0] if is_private and [op.type for op in var.writers] == [op_type] else None
