"""What `compile()` returns."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import paddle

from ...ops.cluster import Cluster
from ...ops.process import tune_process
from ...ops.settings import choose_weight
from ..errors import CheckpointError, TranspileError, checking_arguments
from ..ir import Program, tracing
from ..plan.state import Placement
from ..runtime.between_steps import start_late
from ..runtime.job import Job
from ..runtime.join import is_joining
from ..runtime.launch import launched_cluster, say_once
from ..runtime.plan import Plan, PlanOfStep
from ..runtime.scheduler import give_scheduler, start_of
from .arguments import Call, Shapes
from .forward import EAGER_WAY_OUT, refuse
from .optimizer import plain_optimizer
from .program import SHAPE, Capture
from .state import SharedState

_CAPTURES_KEPT = 8
_NOT_KEPT = (
    "each step changes `{}` for the next, but {} would lose it. Keep it in a Layer, by "
    "register_buffer()."
)


class Rewriter(Protocol):
    def __call__(self, main: Program, weight: Any, pairs: Any, running: Plan | None) -> Plan:
        """Transpiles. It returns the running plan, if that can carry out this program too."""


class Step:
    """`step(*tensors)` is `loss_fn`, `backward()`, the optimizer's `step()` and `clear_grad()`."""

    def __init__(
        self, rewriter: Rewriter, loss_fn: Any, optimizer: Any, input_spec: Any, weight: Any
    ) -> None:
        _require_dygraph()
        if not callable(loss_fn):
            raise TranspileError(
                f"loss_fn must be a function that returns the loss, not {type(loss_fn).__name__}."
            )
        with checking_arguments():
            self._weight = weight if callable(weight) else choose_weight(weight)
            tune_process()  # now, before the math library has computed anything
        self._rewriter, self._loss_fn = rewriter, loss_fn
        self._optimizer = plain_optimizer(optimizer)
        self._scheduler_start = start_of(self._optimizer._learning_rate)
        self._state, self._scratch = SharedState(self._optimizer), paddle.static.Scope()
        self._shapes, self._captures = Shapes(), list[Capture]()  # the last used comes first
        self._plan: Plan | None = None
        self.plan = _Plan(self, launched_cluster())
        self._example = None if input_spec is None else Call.from_spec(input_spec)
        if self._example:
            self._prepare(self._example)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        call = Call(arguments, named)
        capture, outside = self._prepare(call)
        capture.gradients.require_untouched()
        if capture.check and not call.is_empty:
            capture.check.run(self._loss_fn, call, outside, self._scratch)
            capture.check = None
            self._state.take_in()
        places = self._require_plan().places
        with places.around_run() if places else nullcontext():
            result = self._run(capture, call, outside)
            self._state.give_back()
        self._example = None
        return result

    def _run(self, capture: Capture, call: Call, outside: list[Any]) -> Any:
        try:
            return capture.run([*call.tensors, *outside])
        except Exception as error:  # each kernel fails in its own way
            if not call.is_empty:
                raise
            raise ValueError(
                f"rank {self.plan.rank} was given a batch of no rows, on which Paddle's kernels "
                "fail. Leave out a last batch that has fewer rows than there are ranks, or let the "
                "ranks without a share skip it, inside `with join(step.plan):`."
            ) from error

    def _prepare(self, call: Call) -> tuple[Capture, list[Any]]:
        """The capture that is true to the script as it is now, with its tensors in the scope."""
        cause = None
        for capture in self._captures:
            if isinstance(outside := capture.outside_tensors(call), str):
                cause = cause or outside
            elif retyped := self._use(capture):
                cause = f"the type of `{retyped}`"
            else:
                return capture, outside
        self._use(capture := self._capture(call, cause))
        if isinstance(outside := capture.outside_tensors(call), str):
            refuse(f"{outside} changes by itself, as by another thread.", None)
        return capture, outside

    def _use(self, capture: Capture) -> str | None:
        if capture is not self._state.capture:
            assert self._plan
            self._state.bind(capture, self._plan)
            others = (each for each in self._captures if each is not capture)
            self._captures = [capture, *others][:_CAPTURES_KEPT]
        return self._state.take_in()

    def _capture(self, call: Call, cause: str | None) -> Capture:
        _require_dygraph()
        with paddle.set_grad_enabled(True):
            capture = Capture(self._loss_fn, self._optimizer, self._weight, call, self._shapes)
        if cause:
            self._note_cause(capture, cause)
        with tracing.static_mode():
            plan = self._rewriter(capture.main, capture.weight, capture.pairs, self._plan)
        if plan.places and capture.carried:
            raise TranspileError(_NOT_KEPT.format(capture.carried, "a job with min_ranks"))
        if plan is not self._plan:
            self._start(plan, capture, cause)
        capture.start(plan, self._state.scope)
        return capture

    def _note_cause(self, capture: Capture, cause: str) -> None:
        name = cause.strip("`")
        if name in capture.written and all(name in each.written for each in self._captures[:2]):
            if len(self._captures) > 1:
                refuse(
                    f"it changes {cause}, which it also reads, so every step would be another.",
                    capture.forward.line_with(name),
                    "Do that outside loss_fn, or keep the value in a tensor.",
                )
        elif cause != SHAPE and not any(name in each.written for each in self._captures):
            say_once(
                f"{cause} has changed, so the step is captured again. That is slow: keep a number "
                "that changes often in a tensor."
            )

    def _start(self, plan: Plan, capture: Capture, cause: str | None) -> None:
        old, scope = self._plan, self._state.scope
        if old and (obstacle := _obstacle_to_new_plan(old, scope)):
            raise TranspileError(
                f"{cause} has changed, and with it what the ranks exchange, but {obstacle}."
            )
        # The executor would write a scheduler's rate to the global scope, so it gets none.
        plan.main_program = capture.main.clone()
        self._state.bind(capture, plan)
        self._state.take_in()
        try:
            with tracing.static_mode():
                start_late(plan, scope)
        except RuntimeError as error:
            if old is None:
                raise
            raise RuntimeError(
                f"{cause} has changed on rank {plan.rank}, and with it what the ranks exchange. "
                "All ranks must make such a change before the same step; for sizes, give compile() "
                f"an input_spec with None for each that varies. {error}"
            ) from None
        self._state.give_back(everything=True)
        if old:
            plan.life_in(scope).checkpoints += old.life_in(scope).checkpoints
        self._plan, self._captures = plan, [capture]

    @contextmanager
    def _between_steps(self) -> Iterator[tuple[Plan, Any]]:
        self._require_plan()
        if self._example:  # a layer may have been frozen since
            self._prepare(self._example)
        elif retyped := self._state.take_in():
            raise TranspileError(f"the type of `{retyped}` has changed. Call the step first.")
        plan, capture = self._require_plan(), self._captures[0]
        scheduler = self._optimizer._learning_rate
        give_scheduler(plan.main_program, scheduler, capture.update.rate, self._scheduler_start)
        try:
            with tracing.static_mode():
                yield plan, self._state.scope
        finally:
            self._state.give_back(everything=True)

    def _require_plan(self) -> Plan:
        if self._plan is None:
            raise TranspileError(
                "the step has not been captured yet, because it has seen no batch. To use its plan "
                "before the first call, give compile() an example: input_spec=[x, y], with tensors "
                "or paddle.static.InputSpecs."
            )
        return self._plan


class _Plan(PlanOfStep):
    """It outlasts a new capture, which may bring a new plan."""

    def __init__(self, step: Step, cluster: Cluster) -> None:
        self._step, self._cluster = step, cluster
        self.between_steps, self.optimizer = step._between_steps, step._optimizer

    @property
    def rank(self) -> int:
        return (self._step._plan or self._cluster).rank

    @property
    def size(self) -> int:
        return (self._step._plan or self._cluster).size

    def require_all_in_scope(self) -> None:
        for name in filter(None, (each.carried for each in self._step._captures)):
            raise CheckpointError(_NOT_KEPT.format(name, "a checkpoint"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._step._require_plan(), name)

    def __repr__(self) -> str:
        return repr(self._step._plan or f"<Plan of rank {self.rank} of {self.size}, not yet made>")


def _obstacle_to_new_plan(plan: Plan, scope: Any) -> str | None:
    spec = plan.spec
    if is_joining(plan):
        return "that cannot change inside join(). Make the change before or after that block"
    if plan.places:
        return "that cannot change in a job with min_ranks. Make the change before compile()"
    is_sharded = bool(spec.state.placed(Placement.SHARDED))
    if spec.codec or is_sharded or (plan.key and any(e.source for e in spec.state.entries)):
        return (
            f"{spec.rewriter} would lose the state that it keeps. Make the change before compile()"
        )
    if Job(plan, scope).steps % spec.accumulate_steps:
        return "some gradients have been accumulated. Make the change right after an update"
    return None


def _require_dygraph() -> None:
    if int(paddle.__version__.partition(".")[0]) == 2 or not paddle.framework.use_pir_api():
        raise TranspileError(
            f"compile() needs Paddle 3 with its default IR, and not FLAGS_enable_pir_api=0. "
            f"{EAGER_WAY_OUT}"
        )
    if not paddle.in_dynamic_mode():
        raise TranspileError(
            "compile() and its step are for dygraph mode. For a static program, call transpile()."
        )
    if paddle.device.get_device() != "cpu":
        raise TranspileError(
            'compile() serves only the CPU. Call paddle.set_device("cpu") first, or use '
            "paddle.DataParallel on this device."
        )
