"""Chooses the size of buckets: by a model of the step if there is a profile, or else by rule."""

import itertools
import math
import warnings

from ...ops.cost_model import PROFILE_VARIABLE, CostModel
from ..analysis.gradients import Gradient
from ..analysis.roles import TrainingGraph
from ..codecs.packing import packed_bytes
from ..ir.graph import Graph
from ..ir.paddle_ops import output_axis
from .buckets import Bucket, fill_buckets
from .spec import Spec

# Its start, fence and wait, and the list of its gradients.
_OPS_A_BUCKET = 4
# What a batch or a sequence is taken to be if the program leaves its size open.
_OPEN_SIZE = 32
_SMALLEST_LIMIT = 16 << 10
# Predictions this close say less than what the model leaves out, such as caches and late ranks.
_TIE = 1.005


def bucket_limit(training: TrainingGraph, draft: Spec, most: float = math.inf) -> int:
    """The limit for `fill_buckets`, which also closes a bucket at `most` gradients."""
    types = [each.type for each in training.gradients if not each.var.sparse]
    total = sum(type_.nbytes for type_ in types)
    hosts, cost = draft.backend.hosts, draft.cost
    between_hosts = any(hosts)
    by_rule = limit_by_rule(total, between_hosts)
    if cost is None or len(hosts) == 1 or not cost.profile.machine.op_seconds:
        return by_rule
    if cost.crosses_hosts != between_hosts:
        warnings.warn(
            f"paddle-collective: {PROFILE_VARIABLE} was measured on {cost.profile.backend}, but "
            f"this job uses {draft.backend.transport if between_hosts else 'shm'}, so it gets "
            "the default buckets. Run `paddle-collective profile` on this job's hosts.",
            RuntimeWarning,
            stacklevel=1,
        )
        return by_rule
    packed = packed_bytes(draft.codec, types) if draft.codec else total
    model = StepModel(training, cost, cost.members(hosts), packed / max(total, 1))
    limits = [
        _SMALLEST_LIMIT << step for step in range((total // _SMALLEST_LIMIT).bit_length() + 1)
    ]
    steps = {each: model.seconds(fill_buckets(training.gradients, each, most)) for each in limits}
    tied = [each for each in limits if steps[each] <= _TIE * min(steps.values())]
    return min(tied, key=lambda limit: abs(math.log(limit / by_rule)))


def limit_by_rule(total: int, between_hosts: bool) -> int:
    """Each bucket costs three ops and a wait for all ranks, so they should not be many.

    But the network idles until the first is full, and the last cannot overlap anything, so there
    a bucket should be a small part of the whole.
    """
    return min(max(total // 40, 256 << 10), 2 << 20) if between_hosts else 4 << 20


class StepModel:
    """One rank's processor, which makes gradients and then updates, and one link beside it."""

    def __init__(
        self, training: TrainingGraph, cost: CostModel, members: int, sent_part: float = 1
    ) -> None:
        self._cost, self._members, self._machine = cost, members, cost.profile.machine
        self._sent_part = sent_part  # of a bucket's bytes
        durations = [self._machine.op_seconds] * (len(training.graph.ops) + 1)
        for gradient in training.gradients:
            # One product gives the weight's gradient, and another the input's.
            products = 2 * _multiply_adds(training.graph, gradient)
            durations[gradient.ready] += products * self._machine.multiply_add_seconds
            if not gradient.var.sparse:
                durations[gradient.ready] += gradient.type.nbytes * self._machine.byte_seconds
        self._time_at = list(itertools.accumulate(durations))

    def seconds(self, buckets: list[Bucket]) -> float:
        """From the start of the step to the end of the last update."""
        machine = self._machine
        delay = link_is_free = clock = 0.0
        arrivals = []
        for bucket in buckets:
            sent = round(self._sent_part * bucket.nbytes)
            transfer = self._cost.seconds("all_reduce", sent, self._members)
            delay += _OPS_A_BUCKET * machine.op_seconds
            link_is_free = max(link_is_free, self._time_at[bucket.ready] + delay) + transfer
            arrivals.append(link_is_free)
            delay += machine.busy * transfer
            clock = self._time_at[bucket.ready] + delay
        for bucket, arrival in zip(buckets, arrivals, strict=True):
            # An update is an op or two for each parameter.
            work = len(bucket.gradients) * machine.op_seconds + bucket.nbytes * machine.byte_seconds
            clock = max(clock, arrival) + work
        return clock


def _multiply_adds(graph: Graph, gradient: Gradient) -> int:
    """Each weight of a matrix or a filter is used once for each row or pixel of its output."""
    shape, total = gradient.type.shape, 0
    if len(shape) < 2 or not gradient.type.elements:
        return 0
    for op in gradient.parameter.readers:
        if not op.backward or (axis := output_axis(op)) is None:
            continue
        incoming = (var for var in op.inputs if any(each.backward for each in var.writers))
        if output := next(filter(None, map(graph.type_of, incoming)), None):
            values = math.prod(_OPEN_SIZE if size < 0 else size for size in output.shape)
            total += gradient.type.elements * values // shape[axis]
    return total
