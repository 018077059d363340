"""Tells the algorithm what each run counts for. csrc/core has the rest, in weights.h."""

from collections import defaultdict

from ...analysis.roles import TrainingGraph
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
    for index, own in _own_gradients(training).items():
        if floats := [var for var in own if _is_float(editor, var)]:
            editor.at(index).add(CLEAR_IF_NO_DATA, floats)


def _own_gradients(training: TrainingGraph) -> dict[int, list[Var]]:
    """Of this replica's loss alone, by where they meet others'. Without data they may be NaN."""
    assert training.weight
    crossing, from_others, own = set(crossing_ops(training)), set[Var](), set[Var]()
    found, finished = defaultdict[int, list[Var]](list), defaultdict[int, list[Var]](list)
    for gradient in training.gradients:
        finished[gradient.ready].append(gradient.var)
    for op in training.graph.ops[: max(finished)]:
        given = [var for var in dict.fromkeys(op.inputs) if var in own]
        if op in crossing or not from_others.isdisjoint(op.inputs):
            from_others.update(op.outputs)
            own.difference_update(op.outputs)
            found[op.index] += given
        elif any(var.sparse for var in op.outputs):
            found[op.index] += given
        elif given or op in training.weight.seeds:
            own.update(op.outputs)
        found[op.index + 1] += [var for var in finished[op.index + 1] if var in own]
        own.difference_update(finished[op.index + 1])
    return found


def _is_float(editor: Editor[Emitter], var: Var) -> bool:
    type_ = editor.training.graph.type_of(var)
    return type_ is not None and type_.is_float
