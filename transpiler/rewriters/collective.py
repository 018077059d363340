"""The steps that all rewriters share: analyse, plan, rewrite, verify."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from ...ops import settings
from ...ops.cluster import Cluster, whole_number
from ...ops.loader import load_ops
from ..analysis import Role, TrainingGraph, analyse
from ..buckets import Bucket
from ..comm_init import startup_edits, watched_variables
from ..editor import Editor
from ..errors import TranspileError, checking_arguments
from ..ir import Program, adapter_for
from ..ir.edits import OpType
from ..ir.graph import Graph
from ..plan import BucketPlan, Decisions, Plan, VariablePlan
from ..runtime.at_exit import prepare_for_exit
from ..verifier import verify

MAX_COUNT = 2**31 - 1


@contextmanager
def _without_collector() -> Iterator[None]:
    """A graph is many small objects and no garbage: searching it would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Collective:
    """Base class of the rewriters. Its hooks are private."""

    mode: str | None = None

    def __init__(
        self, nrings: int, *, backend: str | None = None, timeout: float | None = None
    ) -> None:
        with checking_arguments():
            self.nrings = whole_number("nrings", nrings, 1, MAX_COUNT)
            self.backend = settings.choose_backend(backend)
            self.timeout = settings.choose_timeout(timeout)
        self.endpoints: list[str] | None = None
        self.current_endpoint: str | None = None
        self.other_endpoints: list[str] | None = None
        self.nranks: int | None = None
        self.rank: int | None = None
        self.startup_program: Program = None
        self.main_program: Program = None
        self.wait_port = True

    @_without_collector()
    def transpile(
        self,
        startup_program: Program = None,
        main_program: Program = None,
        rank: int | str | None = None,
        endpoints: str | Iterable[str] | None = None,
        current_endpoint: str | None = None,
        wait_port: bool = True,
        *,
        params_grads: Any = None,
    ) -> Plan:
        """Rewrite both programs in place, after `minimize()` and before the startup program runs.

        The programs default to Paddle's default ones, and the rank and endpoints to the
        launcher's. `wait_port` has no effect: the startup program always waits for its peers.
        `params_grads`, as `minimize()` returns it, names the gradients where they cannot be found.
        After a `TranspileError` both programs are as they were. No socket is opened here.
        """
        self._refuse_paddle_hooks()
        with checking_arguments():
            cluster = Cluster.describe(rank, endpoints, current_endpoint)
            groups = settings.memory_groups(self.backend, cluster)
        startup = (
            paddle.static.default_startup_program() if startup_program is None else startup_program
        )
        main = paddle.static.default_main_program() if main_program is None else main_program
        adapter_for(startup, "startup_program")
        ir = adapter_for(main, "main_program")

        graph = ir.read(main)
        _refuse_second_time(main, graph)
        training = analyse(graph, params_grads)
        buckets, options = self._plan(training, groups)
        decisions = self._decide(training, groups, buckets, options)
        initialised = ir.initialised_by(startup)
        if startup_program is None and initialised.isdisjoint(decisions.with_role(Role.TRAINED)):
            raise TranspileError(
                "the default startup program initialises none of the main program's parameters. "
                "Pass the one that you will run as startup_program."
            )

        originals = ir.clone(startup), ir.clone(main)
        handle = None
        if cluster.size > 1 or self._rewrites_one_rank():
            edits = startup_edits(decisions, cluster, self.timeout, initialised)
            editor = Editor(training, edits, watched_variables(decisions))
            editor.begin_step()
            self._rewrite(editor, buckets)
            editor.end_step()
            load_ops()
            trial = ir.clone(main)
            ir.edit_main(trial, edits)
            verify(ir.read(trial), decisions.local)
            ir.edit_main(main, edits)
            ir.edit_startup(startup, edits)
            handle = edits.handle

        startup._origin_program, main._origin_program = originals
        self.startup_program, self.main_program, self.wait_port = startup, main, wait_port
        self.rank, self.nranks, self.endpoints = cluster.rank, cluster.size, list(cluster.endpoints)
        self.current_endpoint = cluster.endpoints[cluster.rank]
        self.other_endpoints = [each for each in self.endpoints if each != self.current_endpoint]
        plan = Plan(cluster.rank, startup, main, decisions, handle)
        prepare_for_exit(plan)
        return plan

    def _plan(
        self, training: TrainingGraph, memory_groups: tuple[int, ...]
    ) -> tuple[list[Bucket], dict[str, int]]:
        """Choose the buckets, and state the options on which all ranks must agree."""
        raise TranspileError("Collective is only a base class. Use GradAllReduce.")

    def _rewrite(self, editor: Editor, buckets: list[Bucket]) -> None:
        raise NotImplementedError

    def _rewrites_one_rank(self) -> bool:
        """Whether there is anything to do in a job with no peers."""
        return False

    def _refuse_paddle_hooks(self) -> None:
        if hooks := [name for name in dir(self) if name.startswith("_transpile_")]:
            raise TranspileError(
                f"{type(self).__name__} defines {hooks[0]}, a hook of Paddle's own transpiler that "
                "would never be called. Make that change to the program before transpile()."
            )

    def _decide(
        self,
        training: TrainingGraph,
        memory_groups: tuple[int, ...],
        buckets: list[Bucket],
        options: dict[str, int],
    ) -> Decisions:
        variables = tuple(
            VariablePlan(var.name, type_, role)
            for var, role in training.roles.items()
            if (type_ := training.graph.type_of(var))
        )
        bucket_plans = tuple(
            BucketPlan(
                tuple(gradient.parameter.name for gradient in bucket.gradients),
                bucket.gradients[0].type.dtype,
                bucket.nbytes,
            )
            for bucket in buckets
        )
        options = {"nrings": self.nrings, **options}
        return Decisions(type(self).__name__, options, memory_groups, variables, bucket_plans)


def _refuse_second_time(main: Program, graph: Graph) -> None:
    if hasattr(main, "_origin_program") or any(op.type == OpType.BEGIN_STEP for op in graph.ops):
        raise TranspileError(
            "the main program has already been transpiled. Call transpile() once for each program."
        )
