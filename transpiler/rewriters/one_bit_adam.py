from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...ops.cluster import whole_number
from ..analysis.optimizers import OptimizerReader
from ..analysis.roles import TrainingGraph
from ..codecs import OneBit
from ..codecs.codec import MAX_WARMUP_STEPS
from ..codecs.packing import Shape
from ..errors import TranspileError, checking_arguments
from ..plan.buckets import Bucket, fill_buckets
from ..plan.spec import Capability, Spec
from ..plan.tuning import bucket_limit
from .grad_all_reduce.momentum_first import Rule, read_rules
from .grad_all_reduce.rewriter import AllReduceSpec, GradAllReduce


@dataclass(frozen=True, kw_only=True)
class OneBitAdamSpec(AllReduceSpec):
    freeze_step: int

    algorithm = "one_bit_adam"

    def shape_in_codec(self, name: str) -> Shape:
        # The momentum already carries a step's error into the next. With all of the residual on
        # top, the steps oscillate where Adam's would not; with only `beta1` of it, idle values
        # would drift.
        beta1 = float(np.float32(self.updated_by[name].settings.beta1))
        return super().shape_in_codec(name)._replace(kept=(1 + beta1) / 2)

    def explain_more(self) -> Iterator[str]:
        yield from super().explain_more()
        yield "    refreshes of the second moments add about 1.2% of the traffic"


class OneBitAdam(GradAllReduce):
    """Train with the program's Adam or AdamW, then send signs, and refresh its variance rarely.

    Args:
        freeze_step: The last step that is not compressed. A sixth of the run is a good start.
        min_ranks: Refused: a refresh could not be taken back after a failure.
        backend, timeout: As for `GradAllReduce`.
    """

    _serves = Capability.GPU

    def __init__(
        self,
        *,
        freeze_step: int,
        min_ranks: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        with checking_arguments():
            steps = whole_number("freeze_step", freeze_step, 1, MAX_WARMUP_STEPS)
        super().__init__(
            compression=OneBit(steps), min_ranks=min_ranks, backend=backend, timeout=timeout
        )
        self._freeze_step = steps

    @property
    def freeze_step(self) -> int:
        return self._freeze_step

    def _plan(self, training: TrainingGraph, draft: Spec) -> Spec:
        if draft.sparse:
            raise TranspileError(
                f"OneBitAdam cannot send the sparse gradient of `{draft.sparse[0]}`. "
                "Build the embedding with sparse=False, or use GradAllReduce with a codec."
            )
        buckets = fill_buckets(
            training.gradients, self.bucket_bytes or bucket_limit(training, draft)
        )
        spec = draft.extended(OneBitAdamSpec, freeze_step=self.freeze_step)
        return self._with_buckets(training, spec, buckets)

    def _own_rules(
        self, training: TrainingGraph, spec: Spec, buckets: list[Bucket]
    ) -> dict[str, Rule]:
        subject = "OneBitAdam stands in for plain Adam or AdamW"
        way_out = 'Use GradAllReduce(compression="int8"), which takes any optimizer.'
        reader = OptimizerReader(training, ["adam"], subject, way_out)
        return read_rules(training, reader, buckets, "frozen adam", accumulates=False)
