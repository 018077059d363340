"""In an elastic job, a run whose gradients have not all arrived must update nothing."""

from ...analysis.gating import update_ops
from ...errors import TranspileError
from ...ir.executor import uses_onednn_everywhere
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter
from ...rewrite.fused_update import fusable_updates


def skip_update_if_void(editor: Editor[Emitter]) -> None:
    """The fused kernel does so by itself, and would not replace ops inside a branch."""
    training = editor.training
    try:
        ops = update_ops(training)
    except TranspileError as error:
        raise TranspileError(
            "min_ranks cannot serve this program. It has to skip an update, as accumulate_steps "
            f"does, and there {error}"
        ) from None
    replicated = {var for var, role in training.roles.items() if role.is_replicated}
    writers = {op for op in ops if not replicated.isdisjoint(op.outputs)}
    fused = {each.optimizer.op for each in fusable_updates(training.graph)}
    # Then the first wait comes after the last start, and is for all buckets.
    waits_late = all(each.needed >= editor.buckets[-1].ready for each in editor.buckets)
    if uses_onednn_everywhere() or not (waits_late and writers <= fused):
        editor.only_if_due(ops)
