"""An optimizer whose `minimize()` also transpiles."""

import contextlib
from typing import Any

import paddle
from paddle.distributed import fleet

from ..errors import TranspileError
from ..plan import Plan
from ..rewriters.sharded_optimizer import ShardedOptimizer
from . import job, saving
from .fields import check_fields
from .rewriters import rewriter_for
from .wrappers import wrapped


def distributed_optimizer(optimizer: Any, strategy: Any = None) -> Any:
    """Stand in for fleet's. After its `minimize()`, the result has the `plan`.

    `strategy` defaults to the one that `fleet.init` was given. A field that would change the result
    and that we do not carry out raises `TranspileError`.
    """
    if job.is_left_to_paddle():
        return fleet.distributed_optimizer(optimizer, strategy)
    return DistributedOptimizer(optimizer, strategy)


class DistributedOptimizer:
    """What it lacks, it reads from the optimizer, and sets there."""

    __slots__ = ("_layers", "_plan", "_rewriter")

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
        self._rewriter = rewriter_for(strategy.strategy)
        self._layers = wrapped(optimizer, strategy.strategy)
        self._plan: Plan | None = None

    @property
    def plan(self) -> Plan | None:
        """None until `minimize()`."""
        return self._plan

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
        main = _untranspiled_program_of(loss)
        chosen = parameters if parameter_list is None else parameter_list
        minimized = self._layers[-1].minimize(loss, startup_program, chosen, no_grad_set)
        self._transpile(startup_program, main, minimized)
        return minimized

    # A script that takes the two halves of minimize() apart must not train each rank alone.

    def apply_gradients(self, params_grads: Any) -> Any:
        main = _untranspiled_program_of(params_grads[0][0])
        ops = self._layers[-1].apply_gradients(params_grads)
        self._transpile(None, main, params_grads)
        return ops

    def apply_optimize(self, loss: Any, startup_program: Any, params_grads: Any) -> Any:
        with paddle.static.program_guard(_untranspiled_program_of(loss), startup_program):
            return self.apply_gradients(params_grads)

    def _transpile(self, startup: Any, main: Any, params_grads: Any) -> None:
        cluster = job.cluster()
        where = startup, main, cluster.rank, cluster.endpoints
        if isinstance(self._rewriter, ShardedOptimizer) and cluster.size > 1:
            saving.note_sharding(main)
        try:
            self._plan = self._rewriter.transpile(*where)
        except TranspileError:
            # The way out of some refusals, which a fleet script has no place to take.
            with contextlib.suppress(TranspileError):
                self._plan = self._rewriter.transpile(*where, params_grads=params_grads)
                return
            raise

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:
            raise AttributeError(name)  # as in a copy that is yet to be filled
        # Paddle's wrappers inherit the optimizer's methods, but have none of its state.
        owner = next((each for each in self._layers if hasattr(each, name)), self._layers[0])
        return getattr(owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name in self.__slots__ else self._layers[0], name, value)


def _untranspiled_program_of(value: Any) -> Any:
    main = value.block.program
    if hasattr(main, "_origin_program"):
        raise TranspileError(
            "a distributed optimizer has already transpiled this program. Give each optimizer a "
            "program of its own, or wrap only the one whose minimize() comes last."
        )
    return main
