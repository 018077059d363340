"""The weights of csrc/core's weights.h, from Paddle's own ops."""

import functools
from typing import Any

from ....ops.settings import MAX_WEIGHT
from ...ir.graph import TensorType, Var
from ...plan.weighting import weight_is_known
from ...rewrite.editor import Editor
from ...rewrite.paddle_emitter import WEIGHT_SUMS, Pack, PaddleEmitter, sum_name
from ...runtime.plan import Plan
from ...runtime.scopes import has_value, read
from .step import SharingSpec

# A replica with no data has this weight, which counts only if none has more. It must fit float32.
_NO_DATA, _LEAST = 1e-30, 1e-15


class Shares:
    """Making it adds the ops that find the weights. Its methods add ops where the writer stands."""

    def __init__(self, editor: Editor[PaddleEmitter], spec: SharingSpec) -> None:
        training, weight, runs = editor.training, editor.training.weight, spec.accumulate_steps
        assert weight
        self._emit = emit = editor.at(weight_is_known(training))
        self._plain = runs * (1 if spec.adds_up else spec.replicas)
        self._factor: Var | None = None
        self._divisor: Var | None = None
        if weight.source == "none":
            return
        is_double = any(bucket.dtype == "float64" for bucket in spec.buckets)
        self._type = TensorType("float64" if is_double else "float32", (1,))
        self._number = number = functools.partial(emit.writer.full, self._type)
        # Only where a gradient can be NaN, since a branch makes the host wait for a device.
        self._may_be_spoiled = bool(weight.reads_means or not weight.count or weight.count.value)
        count = number(weight.number)
        for part in (weight.count.value, weight.count.sized) if weight.count else ():
            if part and weight.count:
                own = part if part is weight.count.value else emit.writer.count_elements(part)
                own = emit.writer.reshape(emit.writer.cast(own, self._type.dtype), (1,))
                count = emit.writer.binary("multiply", count, own)
        if weight.count and weight.count.value:
            count = self._checked(count)
        if runs > 1:
            self._accumulate(count, emit.is_multiple(emit.step, runs))
        else:
            count = self._if_positive(count, count, number(_NO_DATA))
            self._divisor = emit.writer.binary("divide", emit.writer.all_reduce(count), count)

    def of_run(self, vector: Var, pack: Pack) -> Var:
        """What to add to the sums."""
        if not self._factor:
            return vector
        writer = self._emit.writer
        weighed = writer.binary("multiply", vector, writer.cast(self._factor, pack.dtype))
        return self._cleared(weighed, pack, writer.binary("equal", self._factor, self._number(0)))

    def of_update(self, vector: Var, pack: Pack) -> Var:
        """What to add up over ranks. Divided first, so that no half float overflows."""
        if not self._divisor:
            return self._emit.with_number("divide", vector, self._plain, pack.dtype)
        writer = self._emit.writer
        share = writer.binary("divide", vector, writer.cast(self._divisor, pack.dtype))
        has_none = writer.binary("greater_than", self._divisor, self._number(_LEAST / _NO_DATA))
        return self._cleared(share, pack, has_none)

    def _cleared(self, vector: Var, pack: Pack, condition: Var) -> Var:
        writer = self._emit.writer
        if self._may_be_spoiled:
            with writer.branch(condition):
                writer.assign(writer.full(TensorType(pack.dtype, (pack.elements,)), 0), vector)
        return vector

    def _if_positive(self, number: Var, then: Var, otherwise: Var) -> Var:
        is_positive = self._emit.writer.binary("greater_than", number, self._number(0))
        return self._emit.writer.where(is_positive, then, otherwise)

    def _checked(self, count: Var) -> Var:
        """No op of Paddle's can stop the step, so a bad count is 0, and raises afterwards."""
        writer = self._emit.writer
        writer.assign(count, self._emit.keep(sum_name(self._emit.key, "WEIGHT"), self._type))
        is_bounded = writer.binary("less_equal", count, self._number(MAX_WEIGHT))
        count = writer.where(is_bounded, count, self._number(0))
        return self._if_positive(count, count, self._number(0))

    def _accumulate(self, count: Var, is_due: Var) -> None:
        emit, number, binary = self._emit, self._number, self._emit.writer.binary
        unit, total, self._divisor = (
            emit.keep(sum_name(emit.key, n), self._type) for n in WEIGHT_SUMS
        )
        stand_in = emit.writer.where(is_due, number(_NO_DATA), number(0))
        count = self._if_positive(binary("add", count, unit), count, stand_in)
        emit.writer.assign(self._if_positive(unit, unit, count), unit)
        self._factor = binary("divide", count, self._if_positive(unit, unit, number(1)))
        emit.writer.assign(binary("add", total, self._factor), total)
        with emit.writer.branch(is_due):
            everyones = emit.writer.all_reduce(binary("multiply", unit, total))
            emit.writer.assign(binary("divide", everyones, unit), self._divisor)
            emit.writer.assign(number(0), unit)
            emit.writer.assign(number(0), total)
            emit.writer.assign(emit.step, emit.counter())  # keeps the branches in order


def require_valid_weight(plan: Plan, scope: Any) -> None:
    name = sum_name(str(plan.key), "WEIGHT")
    if has_value(scope, name) and not 0 <= (count := read(scope, name).item()) <= MAX_WEIGHT:
        raise RuntimeError(
            f"the weight of rank {plan.rank} is {count:g}, but must be from 0 to 1e15, so this "
            "step has left out its data. plan.explain() says where it comes from. Check that "
            "count, or pass weight=1 to transpile() for a plain mean."
        )
