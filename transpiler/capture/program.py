"""One capture of a whole step: its program, and all that it took for granted."""

import math
import operator
from typing import Any

import paddle

from ..errors import TranspileError
from ..ir import adapter_for, tracing
from ..ir.paddle_ops import COLLECTIVES
from ..ir.runner import Runner
from ..runtime.plan import Plan
from .arguments import Call, Shapes, feed_of, fits, leaves, replaced
from .check import Check
from .forward import Forward, refuse
from .gradients import Gradients
from .optimizer import add_update, parameters_of, settings_of
from .reach import Entry, Reach
from .watch import Watch

SHAPE = "a tensor's shape"  # as a cause of a new capture
_RUNS_WATCHED = 4  # the drift check compares what those are fed
_IS_FROZEN = operator.attrgetter("stop_gradient")


class Capture:
    def __init__(
        self, loss_fn: Any, optimizer: Any, weight: Any, call: Call, shapes: Shapes
    ) -> None:
        """`main` is then ready for `transpile()`, with `weight` and `pairs` as its arguments."""
        self._call, self._optimized = call, parameters_of(optimizer)
        functions = {"loss_fn": loss_fn} | ({"weight": weight} if callable(weight) else {})
        with tracing.static_mode():
            self.main = paddle.static.Program()
            with paddle.static.program_guard(self.main, paddle.static.Program()):
                self.forward = forward = Forward(
                    self.main, functions, call, shapes, self._optimized
                )
                self._require_plain_model()
                self.carried = forward.carried_outside()
                pairs = self._add_backward()
                gradients = {value.name: gradient for value, gradient in pairs.values()}
                self.check: Check | None = Check(self.main, forward, gradients)
                self.update = add_update(optimizer, pairs)
                for value, new in forward.rewritten:
                    paddle.assign(new, value)
        self.weight, self.pairs = forward.weight if callable(weight) else weight, [*pairs.values()]

        self._results = forward.result, [each.value for each in forward.effects]
        self._outside = [each for each in forward.feeds if each.tensor is not None]
        self._fed = {id(each.tensor) for each in self._outside}
        self._fixed = {id(each.tensor) for each in forward.variables}
        self.written = {each.name for each in forward.effects}
        self._frozen = list(map(_IS_FROZEN, self._optimized))
        self.gradients = Gradients(self._optimized)
        self._watch = Watch(self._reach(optimizer))

    def _require_plain_model(self) -> None:
        if any(isinstance(use.layer, paddle.DataParallel) for use in self.forward.uses.values()):
            raise TranspileError(
                "loss_fn calls a DataParallel, but a compiled step averages the gradients by "
                "itself. Call the Layer, and leave DataParallel and fleet.distributed_model out."
            )
        for op in adapter_for(self.main).read(self.main).ops:
            if any(each.is_static_collective or each.type in COLLECTIVES for each in op.walk()):
                name = op.type.removeprefix("pdc_static_")
                refuse(f"it has a collective, `{name}`.", self.forward.line_with(name))

    def _add_backward(self) -> dict[int, tuple[Any, Any]]:
        loss, trained = self.forward.loss, [e for e in self.forward.variables if e.is_trained]
        values = [each.value for each in trained]
        gradients = []
        try:
            if values and not loss.stop_gradient:
                gradients = paddle.autograd.ir_backward.grad(loss, values, allow_unused=True)
        except Exception as error:  # Paddle has several kinds for an op that lacks a gradient
            refuse(f"Paddle cannot build its backward pass: {error}", None)
        found = zip(trained, gradients, strict=False)
        if not (pairs := {id(e.tensor): (e.value, g) for e, g in found if g is not None}):
            raise TranspileError(
                "the loss depends on none of the optimizer's parameters that are not frozen. Give "
                "the optimizer those of the model that loss_fn calls, and call the step outside "
                "paddle.no_grad()."
            )
        return pairs

    def _reach(self, optimizer: Any) -> Reach:
        uses, settings = self.forward.uses, list(settings_of(optimizer))
        roots = self.forward.roots | {
            f"{owner}.{key}": holder.get(key) for holder, key, owner in settings
        }
        # Those that the search misses, as behind a getattr() of a name that is put together.
        known = set(map(id, Reach(self.forward.roots, uses).layers))
        roots |= {use.layer.full_name(): use.layer for at, use in uses.items() if at not in known}
        reach = Reach(roots, uses, self.forward.looked_up)
        for holder, key, owner in settings:
            reach.entries[id(holder), key] = Entry(holder, key, f"{owner}.{key}")
        return reach

    def outside_tensors(self, call: Call) -> list[Any] | str:
        """Those that are fed beside the arguments; or else why it cannot serve this call."""
        if call.form != self._call.form:
            return "an argument that is no tensor, or a tensor's dtype or number of axes,"
        if (frozen := list(map(_IS_FROZEN, self._optimized))) != self._frozen:
            changed = zip(self._optimized, frozen, self._frozen, strict=True)
            return next(f"`{each.name}.stop_gradient`" for each, new, old in changed if new != old)
        successors = self._watch.compare(self._fed, self._fixed, self.written)
        if isinstance(successors, str):
            return f"`{successors}`"
        outside = [successors.get(id(each.tensor), each.tensor) for each in self._outside]
        for feed, tensor in zip(self.forward.feeds, (*call.tensors, *outside), strict=True):
            if not fits(feed.shape, tensor) or (
                feed.tensor is not None and tensor.dtype != feed.dtype
            ):
                return SHAPE
        return outside

    def start(self, plan: Plan, scope: Any) -> None:
        # Where Paddle's ops carry out the plan, its checks go around every run.
        watched = math.inf if plan.spec.backend.library else _RUNS_WATCHED
        self._run = Runner(self.main, leaves(self._results, paddle.pir.Value), scope, watched)

    def run(self, tensors: list[Any]) -> Any:
        fetched = iter(self._run(feed_of((each.name for each in self.forward.feeds), tensors)))
        result, values = replaced(self._results, paddle.pir.Value, lambda _: next(fetched))
        for effect, value in zip(self.forward.effects, values, strict=True):
            assert effect.write
            effect.write(value)
        return result
