"""The same step for a backend on which Paddle's own collective ops move the data."""

from ...analysis.gating import update_ops
from ...errors import TranspileError
from ...ir.graph import TensorType, Var
from ...plan.buckets import Bucket
from ...rewrite.editor import Editor
from ...rewrite.paddle_emitter import PaddleEmitter, gradient_packs, sum_name
from .paddle_weights import Shares
from .step import SharingSpec, followed_scale, roll_back_early_state


def average_gradients(editor: Editor[PaddleEmitter], spec: SharingSpec) -> None:
    if spec.sparse:
        raise TranspileError(
            f"the gradient of `{spec.sparse[0]}` is sparse, and Paddle's own collectives cannot "
            'send that. Build the embedding with sparse=False, or on the CPU use backend="auto".'
        )
    runs, emit = spec.accumulate_steps, editor.at_start()
    writer = emit.writer
    is_due = emit.is_multiple(emit.step, runs) if runs > 1 else None
    if scale := followed_scale(editor, spec):
        _follow_loss_scale(emit, editor.buckets, scale)
    shares = Shares(editor, spec)
    for bucket, emit in editor.after_producers():
        for pack in gradient_packs([bucket]):
            vector = emit.fuse(pack)
            if is_due is None:
                emit.unfuse(writer.all_reduce(shares.of_update(vector, pack)), pack)
                continue
            total = _sum_of(emit, bucket)
            writer.assign(writer.binary("add", total, shares.of_run(vector, pack)), total)
            with writer.branch(is_due):
                emit.unfuse(writer.all_reduce(shares.of_update(total, pack)), pack)
                writer.assign(writer.full(TensorType(pack.dtype, (pack.elements,)), 0), total)
                # This changes nothing, but keeps the branches in order.
                writer.assign(emit.step, emit.counter())
    if runs > 1:
        editor.only_if_due(update_ops(editor.training))
    roll_back_early_state(editor, spec)


def _sum_of(emit: PaddleEmitter, bucket: Bucket) -> Var:
    elements = sum(each.type.elements for each in bucket.gradients)
    return emit.keep(sum_name(emit.key, bucket.number), TensorType(bucket.dtype, (elements,)))


def _follow_loss_scale(emit: PaddleEmitter, buckets: list[Bucket], scale: Var) -> None:
    writer, unit, dtype = emit.writer, emit.unit_of(scale), emit.spec.state.types[scale.name].dtype
    gap = writer.binary("subtract", scale, unit)
    # Zero also in the first run, when there is no unit yet.
    change = writer.binary("multiply", writer.binary("multiply", gap, gap), unit)
    factor = writer.binary("divide", scale, unit)
    with writer.branch(emit.with_number("greater_than", change, 0, dtype)):
        for bucket in buckets:
            if bucket.nbytes and bucket.dtype == dtype:
                total = _sum_of(emit, bucket)
                writer.assign(writer.binary("multiply", total, factor), total)
    writer.assign(scale, unit)
