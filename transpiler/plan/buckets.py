"""Groups gradients into buckets."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..analysis.gradients import Gradient
from ..analysis.roles import TrainingGraph
from ..ir.graph import Var


@dataclass
class Bucket:
    """Gradients of one dtype that travel in one collective."""

    gradients: list[Gradient]
    nbytes: int
    needed: int  # the index of the first op that reads one of them
    number: int = 0

    @property
    def ready(self) -> int:
        return self.gradients[-1].ready

    @property
    def dtype(self) -> str:
        return self.gradients[0].type.dtype

    @property
    def vars(self) -> tuple[Var, ...]:
        return tuple(gradient.var for gradient in self.gradients)


class BucketPlan(NamedTuple):
    """The same as plain data."""

    parameters: tuple[str, ...]
    dtype: str
    nbytes: int
    gradients: tuple[int, ...]  # which of the program's


def plans_of(training: TrainingGraph, buckets: Iterable[Bucket]) -> tuple[BucketPlan, ...]:
    number = {gradient.var: index for index, gradient in enumerate(training.gradients)}
    return tuple(
        BucketPlan(
            tuple(gradient.parameter.name for gradient in bucket.gradients),
            bucket.dtype,
            bucket.nbytes,
            tuple(number[var] for var in bucket.vars),
        )
        for bucket in buckets
    )


def buckets_in(training: TrainingGraph, plans: Iterable[BucketPlan]) -> list[Bucket]:
    buckets: list[Bucket] = []
    for plan in plans:
        own = [training.gradients[index] for index in plan.gradients]
        buckets.append(Bucket(own, plan.nbytes, min(each.needed for each in own), len(buckets)))
    return buckets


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
