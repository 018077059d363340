import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ....ops.cluster import whole_number
from ....ops.settings import switch
from ...analysis.gating import update_ops
from ...analysis.optimizers import OptimizerReader
from ...analysis.roles import TrainingGraph
from ...analysis.update_settings import update_settings
from ...codecs.codec import Compression, choose_compression
from ...codecs.packing import Shape
from ...errors import checking_arguments
from ...ir import Program
from ...ir.own_ops import OwnOp
from ...plan.buckets import Bucket, fill_buckets, plans_of
from ...plan.spec import Capability, Spec
from ...plan.tuning import bucket_limit
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter
from ...rewrite.paddle_emitter import PaddleEmitter
from ...runtime.hooks import Hooks
from ...runtime.plan import Plan
from ..collective import MAX_COUNT, Collective
from .momentum_first import (
    Rule,
    has_momentum,
    read_rules,
    require_no_gradient,
    update_through_codec,
)
from .paddle_weights import require_valid_weight
from .step import SharingSpec, all_reduce, share_rows, step
from .table_rows import find_tables
from .void_runs import skip_update_if_void
from .with_paddle_ops import average_gradients

FINISH_JOIN = OwnOp("finish_join", writes=True)


@dataclass(frozen=True, kw_only=True)
class AllReduceSpec(SharingSpec):
    # By parameter; empty unless our own ops update after the codec's warm-up.
    updated_by: dict[str, Rule] = field(default_factory=dict)

    @property
    def algorithm(self) -> str:
        return "momentum_first" if self.updated_by else "grad_all_reduce"

    @property
    def moves_ops(self) -> bool:
        return bool(self.updated_by) or super().moves_ops

    @property
    def residuals_are_scaled(self) -> bool:
        return not self.updated_by and super().residuals_are_scaled

    def shape_in_codec(self, name: str) -> Shape:
        shape, rule = super().shape_in_codec(name), self.updated_by.get(name)
        is_codecs = rule and rule.kind == "codec momentum"
        return shape._replace(momentum=rule.settings.beta1) if rule and is_codecs else shape

    def explain_more(self) -> Iterator[str]:
        if self.updated_by:
            yield "    the momentum is taken before the codec, and our own op updates"


@dataclass(frozen=True, kw_only=True)
class GradAllReduceSpec(AllReduceSpec):
    bucket_bytes: int
    accumulate_steps: int


class _Hooks(Hooks):
    def finish_join(self, emit: Emitter) -> None:
        emit.add(FINISH_JOIN, emit.variables(emit.spec.state.broadcast))

    def after_library_run(self, plan: Plan, scope: Any) -> None:
        require_valid_weight(plan, scope)

    def check_fetches(self, plan: Plan, program: Program, fetch_list: Sequence[Any]) -> None:
        if isinstance(plan.spec, AllReduceSpec) and plan.spec.updated_by:
            require_no_gradient(program, fetch_list)


class GradAllReduce(Collective):
    """Average gradients over replicas while the backward pass is still running.

    Args:
        nrings: An upper bound on the collectives in flight. It never changes the result.
        compression: "fp16", "bf16", "int8", "onebit", "topk" or "powersgd", or one of `OneBit`,
            `TopK` and `PowerSGD` with its settings. None sends gradients as they are.
        bucket_bytes: A bucket is sent once it holds this much. None chooses by the profile in
            PADDLE_COLLECTIVE_PROFILE, or without one to suit the backend.
        accumulate_steps: Sum gradients locally, and average and update on every so-many-th run.
        sync_batch_norm: Let BatchNorm take its statistics over all replicas.
        min_ranks: Go on through failures, inside `elastic()`, while there are so many ranks.
        backend: "auto" (or PADDLE_COLLECTIVE_BACKEND), "shm", "gloo", "libfabric", "nccl" or
            "paddle".
        timeout: Seconds to wait for a silent rank. Defaults to PADDLE_COLLECTIVE_TIMEOUT, then 600.
    """

    mode = "grad_allreduce"
    _serves = Capability.JOIN | Capability.ELASTIC | Capability.GPU | Capability.PADDLE_OPS
    _hooks = _Hooks()

    def __init__(
        self,
        nrings: int = 2,
        *,
        compression: Compression = None,
        bucket_bytes: int | None = None,
        accumulate_steps: int = 1,
        sync_batch_norm: bool = False,
        min_ranks: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(nrings, min_ranks=min_ranks, backend=backend, timeout=timeout)
        self.compression = choose_compression(compression)
        with checking_arguments():
            self.accumulate_steps = whole_number("accumulate_steps", accumulate_steps, 1, MAX_COUNT)
            self.sync_batch_norm = switch("sync_batch_norm", sync_batch_norm)
            if bucket_bytes is not None:
                bucket_bytes = whole_number("bucket_bytes", bucket_bytes, 1, 2**63 - 1)
            self.bucket_bytes = bucket_bytes

    def _plan(self, training: TrainingGraph, draft: Spec) -> Spec:
        limit, runs = self.bucket_bytes or bucket_limit(training, draft), self.accumulate_steps
        spec = draft.extended(GradAllReduceSpec, bucket_bytes=limit, accumulate_steps=runs)
        return self._with_buckets(training, spec, fill_buckets(training.gradients, limit))

    def _rewrite(self, editor: Editor[Emitter], spec: Any) -> None:
        with step(editor, spec) as can_reuse_memory:
            if spec.updated_by:
                update_through_codec(editor, can_reuse_memory)
                return
            all_reduce(editor, can_reuse_memory, awaited=editor.buckets)
            share_rows(editor)
            if spec.accumulate_steps > 1:
                editor.only_if_due(update_ops(editor.training))
            elif spec.min_ranks:
                skip_update_if_void(editor)

    def _rewrite_with_paddle_ops(self, editor: Editor[PaddleEmitter], spec: Any) -> None:
        average_gradients(editor, spec)

    def _with_buckets(
        self, training: TrainingGraph, spec: AllReduceSpec, buckets: list[Bucket]
    ) -> Spec:
        spec = dataclasses.replace(spec, buckets=plans_of(training, buckets))
        spec = dataclasses.replace(spec, tables=tuple(find_tables(training, spec)))
        if not (rules := self._own_rules(training, spec, buckets)):
            return spec
        # Replicas then blend what each has computed alone, so no drift would show a difference.
        parameters = (training.graph.variables[name] for name in rules)
        settings = update_settings(
            training, [op for each in parameters for op in each.writers if op.updates]
        )
        return dataclasses.replace(spec, updated_by=rules, settings=settings)

    def _own_rules(
        self, training: TrainingGraph, spec: Spec, buckets: list[Bucket]
    ) -> dict[str, Rule]:
        if not ((codec := spec.codec) and codec.keeps_velocity and has_momentum(buckets)):
            return {}
        subject = f"{codec.name} takes the momentum before the codec, in place of plain Momentum"
        way_out = 'Use compression="int8" or "powersgd", which leave the update as it is.'
        reader = OptimizerReader(training, ["momentum"], subject, way_out)
        matrices = "codec momentum" if codec.keeps_velocity == "codec" else "momentum"
        rules = read_rules(training, reader, buckets, matrices, spec.accumulate_steps > 1)
        codec.warn_about(max(rule.settings.beta1 for rule in rules.values()))
        return rules
