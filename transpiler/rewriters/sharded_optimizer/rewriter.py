import dataclasses
import os

from ....ops.cluster import whole_number
from ....ops.settings import switch
from ...analysis.roles import TrainingGraph
from ...analysis.update_settings import update_settings
from ...errors import TranspileError, checking_arguments
from ...ir import Program, adapter_for
from ...plan.buckets import fill_buckets, plans_of
from ...plan.spec import Capability, Spec
from ...plan.state import Placement
from ...plan.tuning import bucket_limit
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter
from ..collective import MAX_COUNT, Collective
from ..grad_all_reduce.step import all_reduce, step
from ..grad_all_reduce.table_rows import find_tables
from .hooks import ShardHooks
from .reading import ShardReader
from .spec import SHARE_NORMS, UPDATE_SHARDS, ShardedSpec

_SMALLEST_SWAP_BYTES = 1 << 20


class ShardedOptimizer(Collective):
    """Let each rank keep the optimizer's state for its own part of the model, and update only that.

    It stands in for the program's SGD, Momentum, Adam or AdamW, and computes what `GradAllReduce`
    does, to rounding.

    Args:
        offload_dir: A folder on a fast local disk, in which to keep that state and not in memory.
        min_ranks: Refused: a rank's part of the state would be lost with it.
        accumulate_steps, sync_batch_norm, backend, timeout: As for `GradAllReduce`.
    """

    mode = "sharded_optimizer"
    _serves = Capability.GPU
    _hooks = ShardHooks()

    def __init__(
        self,
        *,
        offload_dir: str | os.PathLike[str] | None = None,
        accumulate_steps: int = 1,
        sync_batch_norm: bool = False,
        min_ranks: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(2, min_ranks=min_ranks, backend=backend, timeout=timeout)
        with checking_arguments():
            self.accumulate_steps = whole_number("accumulate_steps", accumulate_steps, 1, MAX_COUNT)
            self.sync_batch_norm = switch("sync_batch_norm", sync_batch_norm)
        self.offload_dir = None if offload_dir is None else _folder(offload_dir)

    def _plan(self, training: TrainingGraph, draft: Spec) -> Spec:
        if draft.backend.on_gpu and self.offload_dir:
            raise TranspileError(
                "offload_dir serves only the CPU. On a GPU the shard stays in that GPU's memory: "
                "leave offload_dir out, and use more ranks if it does not fit."
            )
        buckets = fill_buckets(training.gradients, limit := bucket_limit(training, draft))
        update = ShardReader(training, buckets, self.accumulate_steps > 1)
        spec = draft.extended(
            ShardedSpec,
            state=draft.state.changing(update.types, placement=Placement.SHARDED),
            buckets=plans_of(training, buckets),
            settings=update_settings(training, update.replaced),
            bucket_bytes=limit,
            accumulate_steps=self.accumulate_steps,
            updated_by=update.rules,
            scattered=tuple(update.scattered),
            normed=tuple(update.norms.values()),
            shard_types=update.types,
            masters=update.masters,
        )
        spec = dataclasses.replace(spec, tables=tuple(find_tables(training, spec)))
        sums = sum(bucket.nbytes for bucket in buckets) if self.accumulate_steps > 1 else 0
        swaps = spec.state_bytes // spec.replicas + sums >= _SMALLEST_SWAP_BYTES
        return dataclasses.replace(spec, offload_dir=self.offload_dir) if swaps else spec

    def _rewrite(self, editor: Editor[Emitter], spec: ShardedSpec) -> None:
        training, buckets = editor.training, editor.buckets
        update = ShardReader(training, buckets, spec.accumulate_steps > 1)
        state = editor.at_start().variables(spec.shard_types, spec.shard_types)
        with step(editor, spec, state) as can_reuse_memory:
            # A scattered bucket gives each rank only its part, and the update waits for that.
            whole = [bucket for bucket in buckets if not spec.scattered[bucket.number]]
            all_reduce(editor, can_reuse_memory, awaited=whole)
            if update.norms:
                emit = editor.at(min(op.index for op in update.norms))
                types = filter(None, (training.graph.type_of(op.outputs[0]) for op in update.norms))
                emit.add(SHARE_NORMS, [*map(emit.writer.zeros_instead_of, update.norms, types)])
            editor.in_place_of(update.replaced).add(UPDATE_SHARDS, update.operands)

    def _check_startup(self, startup: Program, spec: ShardedSpec) -> None:
        ir, moments = adapter_for(startup), spec.shard_types.keys() - spec.masters.keys()
        if others := moments & ir.initialised_by(startup) - ir.zeroed_by(startup):
            raise TranspileError(
                f"ShardedOptimizer starts the optimizer's state at zero, but the startup program "
                f"gives `{min(others)}` other values. Use GradAllReduce."
            )


def _folder(given: object) -> str:
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str) or not path or not path.isprintable():
        raise TranspileError(f"offload_dir must be a folder's path, or None, not {given!r}.")
    return os.path.abspath(os.path.expanduser(path))
