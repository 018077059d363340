from ...ops.cluster import whole_number
from ..analysis import TrainingGraph
from ..buckets import Bucket, fill_buckets
from ..decisions import Exchange, Options
from ..editor import Editor
from ..errors import checking_arguments
from ..tuning import Fabric, bucket_limit
from .collective import MAX_COUNT, Choices, Collective, refuse_compression


class GradAllReduce(Collective):
    """Average gradients over replicas while the backward pass is still running.

    Args:
        nrings: An upper bound on the collectives in flight. It never changes the result.
        compression: Must be None; there are no codecs yet.
        bucket_bytes: A bucket is sent once it holds this much. None chooses by the profile in
            PADDLE_COLLECTIVE_PROFILE, or without one to suit the backend.
        accumulate_steps: Sum gradients locally, and average and update on every so-many-th run.
        backend: "auto" (unless PADDLE_COLLECTIVE_BACKEND is set), "shm", "gloo" or "paddle".
        timeout: Seconds to wait for a silent rank. Defaults to PADDLE_COLLECTIVE_TIMEOUT, then 600.
    """

    mode = "grad_allreduce"

    def __init__(
        self,
        nrings: int = 2,
        *,
        compression: None = None,
        bucket_bytes: int | None = None,
        accumulate_steps: int = 1,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(nrings, backend=backend, timeout=timeout)
        refuse_compression(compression)
        with checking_arguments():
            self.accumulate_steps = whole_number("accumulate_steps", accumulate_steps, 1, MAX_COUNT)
            if bucket_bytes is not None:
                bucket_bytes = whole_number("bucket_bytes", bucket_bytes, 1, 2**63 - 1)
            self.bucket_bytes = bucket_bytes

    def _plan(self, training: TrainingGraph, fabric: Fabric) -> Choices:
        limit = self.bucket_bytes or bucket_limit(training, fabric)
        options: Options = {"bucket_bytes": limit, "accumulate_steps": self.accumulate_steps}
        return Choices(Exchange.MEAN, options, fill_buckets(training.gradients, limit))

    def _rewrite(self, editor: Editor, buckets: list[Bucket]) -> None:
        with editor.step():
            for number, bucket in enumerate(buckets):
                editor.start_all_reduce(number, bucket)
                if bucket is not buckets[-1]:
                    editor.hold_back(bucket.ready, buckets[number + 1].ready)
            editor.wait_for_all(buckets)
            editor.share_rows()
            if self.accumulate_steps > 1:
                editor.update_only_when_due()

    def _rewrites_one_replica(self) -> bool:
        return self.accumulate_steps > 1
