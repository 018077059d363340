"""BatchNorm over all replicas. Paddle's ops stay, and ours give them the statistics of all."""

from ...ir.own_ops import OwnOp
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter

# They claim to write the activations too. That keeps all ops in one chain, and so on one of the
# executor's threads: at a fork it wakes another, which takes a core from a peer that we wait for.
START = OwnOp("statistics_start", writes=True, numbers=("layer",))
FINISH = OwnOp("statistics_finish", writes=True, numbers=("layer",))
START_GRADIENT = OwnOp("channel_sums_start", writes=True, numbers=("layer", "sends"))
FINISH_GRADIENT = OwnOp("channel_sums_finish", writes=True, numbers=("layer", "present"))


def synchronise_batch_norms(editor: Editor[Emitter]) -> None:
    layers = editor.training.batch_norms
    # Between two of Paddle's ops, what follows the first comes before what precedes the second.
    for number, layer in enumerate(layers):
        editor.after(layer.op).add(FINISH, [*layer.running, *layer.saved, layer.y], number)
        for op, _, made in layer.backward:
            present = sum(1 << bit for bit, var in enumerate(made) if var)
            editor.after(op).add(FINISH_GRADIENT, [layer.x, *filter(None, made)], number, present)
    for number, layer in enumerate(layers):
        emit = editor.at(layer.op.index)
        emit.add(START, [layer.x, *layer.running], number)
        emit.writer.use_stored_statistics(layer.op)
        for op, given, made in layer.backward:
            operands = [layer.x, given, *layer.scale]
            editor.at(op.index).add(START_GRADIENT, operands, number, bool(made[0]))
