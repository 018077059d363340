"""Groups gradients into buckets."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from .gradients import Gradient
from .ir.graph import Var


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


def fill_buckets(gradients: Iterable[Gradient], limit: int, most: float = math.inf) -> list[Bucket]:
    """Take gradients as they become ready, and close a bucket once it holds `limit` bytes.

    So a bias never travels alone. A bucket also closes at `most` gradients. Sparse ones get none.
    Returns the buckets in the order in which they are complete.
    """
    buckets: list[Bucket] = []
    filling: dict[str, Bucket] = {}
    for gradient in gradients:
        if gradient.var.sparse:
            continue
        bucket = filling.get(gradient.type.dtype)
        if (
            bucket is None
            or bucket.nbytes >= limit
            or len(bucket.gradients) >= most
            # It cannot wait for a gradient that comes after its own are needed.
            or bucket.needed < gradient.ready
        ):
            bucket = filling[gradient.type.dtype] = Bucket([], 0, gradient.needed)
            buckets.append(bucket)
        bucket.gradients.append(gradient)
        bucket.nbytes += gradient.type.nbytes
        bucket.needed = min(bucket.needed, gradient.needed)
    return sorted(buckets, key=lambda bucket: bucket.ready)
