from ...ops.cluster import whole_number
from ..analysis import TrainingGraph
from ..buckets import Bucket, default_limit, fill_buckets
from ..editor import Editor
from ..errors import TranspileError, checking_arguments
from .collective import MAX_COUNT, Collective


class GradAllReduce(Collective):
    """Average gradients over replicas while the backward pass is still running.

    Args:
        nrings: An upper bound on the collectives in flight. It never changes the result.
        compression: Must be None; there are no codecs yet.
        bucket_bytes: A bucket is sent once it holds this much. None suits the backend.
        accumulate_steps: Sum gradients locally, and average and update on every so-many-th run.
        backend: "auto", "shm" or "gloo". Defaults to PADDLE_COLLECTIVE_BACKEND, then "auto".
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
        if compression is not None:
            raise TranspileError(f"compression={compression!r} is not available yet. Leave it out.")
        with checking_arguments():
            self.accumulate_steps = whole_number("accumulate_steps", accumulate_steps, 1, MAX_COUNT)
            if bucket_bytes is not None:
                bucket_bytes = whole_number("bucket_bytes", bucket_bytes, 1, 2**63 - 1)
            self.bucket_bytes = bucket_bytes

    def _plan(
        self, training: TrainingGraph, memory_groups: tuple[int, ...]
    ) -> tuple[list[Bucket], dict[str, int]]:
        limit = self.bucket_bytes or default_limit(training.gradients, any(memory_groups))
        options = {"bucket_bytes": limit, "accumulate_steps": self.accumulate_steps}
        return fill_buckets(training.gradients, limit), options

    def _rewrite(self, editor: Editor, buckets: list[Bucket]) -> None:
        for number, bucket in enumerate(buckets):
            editor.start_all_reduce(number, bucket)
            if bucket is not buckets[-1]:
                editor.hold_back(bucket.ready, buckets[number + 1].ready)
        editor.wait_for_all(buckets)
        if self.accumulate_steps > 1:
            editor.update_only_when_due()

    def _rewrites_one_rank(self) -> bool:
        return self.accumulate_steps > 1
