"""Groups gradients into buckets."""

from collections.abc import Iterable
from dataclasses import dataclass

from .gradients import Gradient
from .ir.graph import Var

# Each bucket costs three ops and a meeting of the ranks. But the network should get work early,
# and have little left when the backward pass ends.
DEFAULT_BYTES_IN_HOST = 4 << 20
DEFAULT_BYTES_BETWEEN_HOSTS = 2 << 20


@dataclass
class Bucket:
    """Gradients of one dtype that travel in one collective."""

    gradients: list[Gradient]
    nbytes: int
    needed: int  # the index of the first op that reads one of them

    @property
    def ready(self) -> int:
        return self.gradients[-1].ready

    @property
    def vars(self) -> tuple[Var, ...]:
        return tuple(gradient.var for gradient in self.gradients)


def fill_buckets(gradients: Iterable[Gradient], limit: int) -> list[Bucket]:
    """Take gradients as they become ready, and close a bucket once it holds `limit` bytes.

    So a bias never travels alone. Returns the buckets in the order in which they are complete.
    """
    buckets: list[Bucket] = []
    filling: dict[str, Bucket] = {}
    for gradient in gradients:
        bucket = filling.get(gradient.type.dtype)
        # A bucket cannot wait for a gradient that comes after its own are needed.
        if bucket is None or bucket.nbytes >= limit or bucket.needed < gradient.ready:
            bucket = filling[gradient.type.dtype] = Bucket([], 0, gradient.needed)
            buckets.append(bucket)
        bucket.gradients.append(gradient)
        bucket.nbytes += gradient.type.nbytes
        bucket.needed = min(bucket.needed, gradient.needed)
    return sorted(buckets, key=lambda bucket: bucket.ready)
