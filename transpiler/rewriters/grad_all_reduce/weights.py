"""Tells the algorithm what each run counts for. csrc/core has the rest, in weights.h."""

from ...ir.graph import Var
from ...ir.own_ops import OwnOp
from ...plan.spec import Spec
from ...plan.weighting import crossing_ops, weight_is_known
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter

WEIGH = OwnOp("weigh", numbers=("has_value", "has_size"))
SEED = OwnOp("seed", writes=True)
CLEAR_IF_NO_DATA = OwnOp("clear_if_no_data", writes=True)


def weigh_runs(editor: Editor[Emitter], spec: Spec) -> None:
    training, weight = editor.training, editor.training.weight
    assert weight and spec.weighting
    if count := weight.count:
        emit, value = editor.at(weight_is_known(training)), count.value
        if value and not _is_float(editor, value):
            value = emit.writer.cast(value, "float64")
        emit.add(WEIGH, list(filter(None, (value, count.sized))), bool(value), bool(count.sized))
    if spec.weighting.crosses and weight.source != "none" and spec.replicas > 1:
        _seed(editor)


def _seed(editor: Editor[Emitter]) -> None:
    """A replica passes on the others' gradients too, so only its own loss may have its weight."""
    training, weight = editor.training, editor.training.weight
    assert weight
    for op in weight.seeds:
        editor.after(op).add(SEED, op.outputs)
    crossing, from_others = set(crossing_ops(training)), set[Var]()
    for op in training.graph.ops[weight.seeds[0].index :] if weight.seeds else ():
        if op in crossing or not from_others.isdisjoint(op.inputs):
            from_others.update(op.outputs)
        elif op.backward and not weight.divisors.isdisjoint(op.inputs):
            spoiled = [var for var in op.outputs if var.readers and _is_float(editor, var)]
            if spoiled:
                editor.after(op).add(CLEAR_IF_NO_DATA, spoiled)


def _is_float(editor: Editor[Emitter], var: Var) -> bool:
    type_ = editor.training.graph.type_of(var)
    return type_ is not None and type_.is_float
