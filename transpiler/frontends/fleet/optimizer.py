"""An optimizer whose `minimize()` also transpiles."""

import contextlib
from collections.abc import Iterator
from typing import Any

import paddle
from paddle.distributed import fleet

from ...errors import TranspileError
from ...ir import Program, adapter_for
from ...ir.executor import notes_on
from ...runtime.between_steps import start_late
from ...runtime.plan import Plan
from ...runtime.plans import attached_to
from . import job
from .fields import check_fields
from .rewriters import rewriter_for
from .withdrawing import note_owner, owner_of, withdraw_plan
from .wrappers import before_minimize, wrapped

_callers: list[object] = []  # one for each call of an optimizer's method that is under way


def distributed_optimizer(optimizer: Any, strategy: Any = None) -> Any:
    """Stand in for fleet's. After its `minimize()`, the result has the `plan`.

    `strategy` defaults to the one that `fleet.init` was given. A field that would change the result
    and that we do not carry out raises `TranspileError`.
    """
    if job.is_left_to_paddle():
        return fleet.distributed_optimizer(optimizer, strategy)
    return DistributedOptimizer(optimizer, strategy)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Optimizers call each other, and only the outermost call transpiles."""
    _callers.append(None)
    try:
        yield
    finally:
        _callers.pop()


def build_by_itself(paddles: Any, optimizer: Any, *arguments: Any, **named: Any) -> Any:
    """Around a method of Paddle's optimizers, which a script may call in place of ours.

    It may have given fleet this optimizer, or another one of the same program.
    """
    if _callers or job.is_left_to_paddle():
        return paddles(optimizer, *arguments, **named)
    loss: Any = arguments[0] if arguments else named.get("loss")
    main = loss.block.program if hasattr(loss, "block") else paddle.static.default_main_program()
    if owner := owner_of(main):
        withdraw_plan(main, owner.fleet_rewriter)
    with building():
        result = paddles(optimizer, *arguments, **named)
    if ours := getattr(optimizer, "_given_to_fleet", None):
        ours.adopt_programs()
    if owner and not owner_of(main):
        owner.transpile_for_fleet(notes_on(main).get("startup"), main)
    return result


class DistributedOptimizer:
    """What it lacks, it reads from the optimizer, and sets there."""

    __slots__ = ("_changes", "_given", "_mains", "fleet_layers", "fleet_rewriter")

    def __init__(self, optimizer: Any, strategy: Any) -> None:
        if isinstance(optimizer, DistributedOptimizer) or not hasattr(optimizer, "minimize"):
            raise TranspileError(
                f"optimizer must be one of Paddle's, not {type(optimizer).__name__}. Call "
                "distributed_optimizer() once for each."
            )
        if strategy is None:
            strategy = getattr(fleet.fleet, "_user_defined_strategy", None)
        strategy = fleet.DistributedStrategy() if strategy is None else strategy
        if not isinstance(strategy, fleet.DistributedStrategy):
            raise TranspileError(
                f"strategy must be a fleet.DistributedStrategy, not {type(strategy).__name__}."
            )
        check_fields(strategy.strategy)
        self.fleet_rewriter = rewriter_for(strategy.strategy)
        self._changes = before_minimize(optimizer, strategy.strategy)
        self.fleet_layers = wrapped(optimizer, strategy.strategy)
        self._given = optimizer
        self._mains: list[Program] = []
        self.adopt_programs()
        optimizer._given_to_fleet = self

    @property
    def plan(self) -> Plan | None:
        """None until `minimize()`."""
        return attached_to(self._mains[-1]) if self._mains else None

    def minimize(
        self,
        loss: Any,
        startup_program: Any = None,
        parameter_list: Any = None,
        no_grad_set: Any = None,
        *,
        parameters: Any = None,
    ) -> Any:
        """Return the optimizer's ops and the (parameter, gradient) pairs, as fleet's does."""
        if not hasattr(loss, "block"):
            raise TranspileError(f"loss must be a program's tensor, not {type(loss).__name__}.")
        chosen = parameters if parameter_list is None else parameter_list
        withdraw_plan(main := loss.block.program, self.fleet_rewriter)
        with building():
            minimized = self.fleet_layers[-1].minimize(loss, startup_program, chosen, no_grad_set)
        self.transpile_for_fleet(startup_program, main, minimized)
        return minimized

    # A script that takes the two halves of minimize() apart must not train each rank alone.

    def apply_gradients(self, params_grads: Any) -> Any:
        withdraw_plan(main := params_grads[0][0].block.program, self.fleet_rewriter)
        with building():
            ops = self.fleet_layers[-1].apply_gradients(params_grads)
        self.transpile_for_fleet(None, main, params_grads)
        return ops

    def apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any) -> Any:
        with paddle.static.program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads)

    def adopt_programs(self) -> None:
        """Transpile those in which the optimizer that we were given has minimized by itself."""
        for main in list(getattr(self._given, "_learning_rate_map", ())):
            if any(main is each for each in self._mains):
                continue
            graph = adapter_for(main).read(main)
            if not any(each.updates for op in graph.ops for each in op.walk()):
                continue
            if self._changes:
                raise TranspileError(
                    f"strategy.{self._changes[0]} changes what minimize() builds, but the "
                    "optimizer has minimized by itself. Call minimize() only on what "
                    "distributed_optimizer() returns."
                )
            withdraw_plan(main, self.fleet_rewriter)
            startup = notes_on(main).get("startup", paddle.static.default_startup_program())
            if adapter_for(startup).initialised_by(startup).isdisjoint(graph.variables):
                raise TranspileError(
                    "the optimizer has already minimized, with another startup program than the "
                    "default one. Call distributed_optimizer() under the same program_guard."
                )
            # If the startup program has run as it now is, it will not run again.
            digest, scope = notes_on(startup).get("last run", (None, None))
            has_run = digest == adapter_for(startup).digest(startup)
            self.transpile_for_fleet(startup, main, started_in=scope if has_run else None)

    def transpile_for_fleet(
        self, startup: Any, main: Program, params_grads: Any = None, started_in: Any = None
    ) -> None:
        """`started_in` is the scope in which the startup program has already run."""
        cluster = job.cluster()
        if started_in:
            startup = adapter_for(main).new_program()
        where = startup, main, cluster.rank, cluster.endpoints
        try:
            plan = self.fleet_rewriter.transpile(*where)
        except TranspileError as refusal:
            try:
                # The way out of some refusals, which a fleet script has no place to take.
                plan = self.fleet_rewriter.transpile(*where, params_grads=params_grads)
            except TranspileError:
                raise refusal from None
        self._mains.append(main)
        note_owner(main, self)
        if started_in:
            start_late(plan, started_in)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:
            raise AttributeError(name)  # as in a copy that is yet to be filled
        # Paddle's wrappers inherit the optimizer's methods, but have none of its state.
        owner = next(
            (each for each in self.fleet_layers if hasattr(each, name)), self.fleet_layers[0]
        )
        return getattr(owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name in self.__slots__ else self.fleet_layers[0], name, value)
