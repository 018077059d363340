from ...ops.cluster import whole_number
from ..analysis import TrainingGraph
from ..buckets import Bucket
from ..compression import MAX_WARMUP_STEPS, OneBit
from ..errors import TranspileError, checking_arguments
from ..tuning import Fabric
from ..updates import BucketUpdate, RuleKind, UpdateReader
from .collective import Choices
from .grad_all_reduce import GradAllReduce

_WAY_OUT = 'Use GradAllReduce(compression="int8"), which takes any optimizer.'


class OneBitAdam(GradAllReduce):
    """Train with the program's Adam or AdamW, then send signs, and refresh its variance rarely.

    Args:
        freeze_step: The last step that is not compressed. A sixth of the run is a good start.
        backend, timeout: As for `GradAllReduce`.
    """

    def __init__(
        self, *, freeze_step: int, backend: str | None = None, timeout: float | None = None
    ) -> None:
        with checking_arguments():
            steps = whole_number("freeze_step", freeze_step, 1, MAX_WARMUP_STEPS)
        super().__init__(compression=OneBit(steps), backend=backend, timeout=timeout)
        self._freeze_step = steps

    @property
    def freeze_step(self) -> int:
        return self._freeze_step

    def _plan(self, training: TrainingGraph, fabric: Fabric) -> Choices:
        for gradient in training.gradients:
            if gradient.var.sparse:
                raise TranspileError(
                    f"OneBitAdam cannot send the sparse gradient of `{gradient.parameter.name}`. "
                    "Build the embedding with sparse=False, or use GradAllReduce with a codec."
                )
        return super()._plan(training, fabric)._replace(options={"freeze_step": self.freeze_step})

    def _own_updates(
        self, training: TrainingGraph, buckets: list[Bucket]
    ) -> tuple[BucketUpdate, ...]:
        subject = "OneBitAdam stands in for plain Adam or AdamW"
        reader = UpdateReader(training, ("adam", "adamw"), subject, _WAY_OUT)
        return reader.read(buckets, RuleKind.FROZEN_ADAM, self.accumulate_steps > 1)
