"""The steps that all rewriters share: analyse, plan, rewrite, verify."""

import dataclasses
import gc
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle

from ...ops import gpu, settings
from ...ops.cluster import Cluster, whole_number
from ...ops.cost_model import CostModel
from ...ops.paddle_devices import library_for_device, resolve_backend
from ..analysis import Role, TrainingGraph, analyse
from ..buckets import Bucket
from ..compression import Compression, choose_compression, codec_of
from ..decisions import BucketPlan, Decisions, Exchange, Options, VariablePlan
from ..editor import Editor
from ..errors import TranspileError, checking_arguments
from ..gradients import unsafe_lookups
from ..ir import Program, adapter_for
from ..ir.executor import is_cpu
from ..ir.graph import Graph, TensorType
from ..lowering import lowering_for
from ..packing import plan_packing
from ..plan import Plan
from ..runtime.changes import note_as_verified
from ..runtime.guard import guard
from ..runtime.plans import register
from ..runtime.shard_access import seal_shards, takes_any_velocity
from ..shard_reader import ShardedUpdate
from ..tuning import Fabric
from ..update_settings import update_settings
from ..updates import BucketUpdate
from ..verifier import verify

MAX_COUNT = 2**31 - 1

_numbers = itertools.count(1)


class Choices(NamedTuple):
    """A rewriter's part of the plan."""

    exchange: Exchange
    options: Options  # all ranks must agree on these
    buckets: list[Bucket]
    updates: tuple[BucketUpdate, ...] = ()  # by bucket, where we carry them out
    sharded: ShardedUpdate | None = None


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
    compression: Compression = None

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
        After a `TranspileError` both programs are as they were. No socket is opened here, unless
        Paddle's own ops serve a device: then this waits for all ranks.
        """
        self._refuse_paddle_hooks()
        with checking_arguments():
            cluster = self._describe_cluster(rank, endpoints, current_endpoint)
            backend = resolve_backend(self.backend, self._needs_own_ops())
            if backend == "nccl":
                gpu.require_gpu()
            groups = settings.memory_groups("gloo" if backend == "paddle" else backend, cluster)
            cost = None if backend in ("nccl", "paddle") else CostModel.from_env()
        startup = (
            paddle.static.default_startup_program() if startup_program is None else startup_program
        )
        main = paddle.static.default_main_program() if main_program is None else main_program
        ir = adapter_for(main, "main_program")
        if type(adapter_for(startup, "startup_program")) is not type(ir):
            raise TranspileError(
                "one of the two programs is a legacy program and the other a PIR one. Pass the "
                "startup program that the main one was built with."
            )

        graph = ir.read(main)
        _refuse_second_time(main, graph)
        training = self._analyse(graph, params_grads)
        choices = self._plan(training, Fabric(groups, cost))
        decisions = self._decide(training, groups, backend, choices)
        initialised = ir.initialised_by(startup)
        if startup_program is None and initialised.isdisjoint(decisions.with_role(Role.TRAINED)):
            raise TranspileError(
                "the default startup program initialises none of the main program's parameters. "
                "Pass the one that you will run as startup_program."
            )
        self._check_startup(startup, decisions)

        originals = startup.clone(), main.clone()
        key = None
        pads_rows = decisions.backend_is_for_cpu and unsafe_lookups(graph)
        has_work = decisions.packing or self._rewrites_one_replica()
        if decisions.replicas > 1 or has_work or pads_rows:
            key = f"paddle_collective.plan_{next(_numbers)}"

            def rewrite(program: Program) -> dict[str, TensorType]:
                with ir.writing(program) as writer:
                    lowering = lowering_for(writer, decisions, cluster, key)
                    editor = Editor(training, decisions, lowering)
                    with editor.around_static_collectives():
                        if pads_rows:
                            editor.pad_own_rows()
                        self._rewrite(editor, choices)
                    editor.finish()
                return lowering.state

            trial = main.clone()
            state = rewrite(trial)
            graph = ir.read(trial)
            verify(graph, decisions.local, decisions.meeting)
            with ir.writing(startup) as writer, checking_arguments():
                names = [name for name in decisions.broadcast if name in initialised]
                lowering = lowering_for(writer, decisions, cluster, key)
                lowering.join(self.timeout, names)
                lowering.create_state(state)
            rewrite(main)

        startup._origin_program, main._origin_program = originals
        self.startup_program, self.main_program, self.wait_port = startup, main, wait_port
        self.rank, self.nranks, self.endpoints = cluster.rank, cluster.size, list(cluster.endpoints)
        self.current_endpoint = cluster.endpoints[cluster.rank]
        self.other_endpoints = [each for each in self.endpoints if each != self.current_endpoint]
        plan = Plan(cluster.rank, startup, main, decisions, cluster, key, self.timeout)
        if not decisions.backend_is_for_cpu:
            plan._is_for_cpu = is_cpu(paddle.framework._current_expected_place_())
        note_as_verified(main, graph)
        register(plan)
        if takes_any_velocity(decisions):
            seal_shards()
        guard.watch()
        return plan

    def _describe_cluster(
        self, rank: int | str | None, endpoints: str | Iterable[str] | None, current: str | None
    ) -> Cluster:
        return Cluster.describe(rank, endpoints, current)

    def _analyse(self, graph: Graph, params_grads: Any) -> TrainingGraph:
        return analyse(graph, params_grads)

    def _needs_own_ops(self) -> bool:
        """Whether Paddle's collective ops could not carry out the plan."""
        return self.compression is not None

    def _plan(self, training: TrainingGraph, fabric: Fabric) -> Choices:
        raise TranspileError("Collective is only a base class. Use GradAllReduce.")

    def _rewrite(self, editor: Editor, choices: Choices) -> None:
        raise NotImplementedError

    def _check_startup(self, startup: Program, decisions: Decisions) -> None:
        """Refuse a startup program that the plan cannot be carried out with."""

    def _rewrites_one_replica(self) -> bool:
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
        backend: str,
        choices: Choices,
    ) -> Decisions:
        library = library_for_device() if backend == "paddle" else None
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
            for bucket in choices.buckets
        )
        decisions = Decisions(
            type(self).__name__,
            choices.exchange,
            {"nrings": self.nrings, **choices.options},
            memory_groups,
            library,
            variables,
            bucket_plans,
            tuple(each.parameter.name for each in training.gradients if each.var.sparse),
            on_gpu=backend == "nccl",
            settings=_settings_to_agree_on(training, choices),
        )
        if decisions.on_gpu and decisions.sparse:
            raise TranspileError(
                f"the gradient of `{decisions.sparse[0]}` is sparse. On a GPU, Paddle adds up its "
                "rows in no fixed order, so the replicas would drift apart. Build the embedding "
                "with sparse=False."
            )
        if library and (decisions.threads > 1):
            raise TranspileError(
                f"Paddle's own collective ops cannot serve {decisions.threads} threads in one "
                "process. Pass threads=1, and start a rank for each device with fleetrun. Or, on "
                'the CPU or a GPU, use backend="auto".'
            )
        return self._amend(decisions, choices)

    def _amend(self, decisions: Decisions, choices: Choices) -> Decisions:
        """Add what only some rewriters decide: here, a codec's part."""
        codec = codec_of(self.compression)
        if codec is None:
            return decisions
        if decisions.library:
            raise TranspileError(
                f"{codec.name} needs our own ops, but this job uses Paddle's collective ops. "
                'Leave out compression, or train on the CPU or a GPU with backend="auto".'
            )
        groups = tuple(bucket.parameters for bucket in decisions.buckets)
        rules = {name: rule for each in choices.updates for name, rule in each.rules.items()}
        packing = plan_packing(
            codec,
            decisions.memory_groups,
            (decisions.meeting,) if decisions.meeting else groups,
            decisions.types,
            rules,
        )
        return dataclasses.replace(decisions, packing=packing)

    def _codec_options(self) -> Options:
        return (
            {}
            if self.compression is None
            else {"compression": str(choose_compression(self.compression))}
        )


def _settings_to_agree_on(training: TrainingGraph, choices: Choices) -> tuple[str, ...]:
    """Where replicas blend what each has computed alone, no drift would show that they differ."""
    if choices.sharded:
        return update_settings(training, choices.sharded.replaced)
    if choices.updates or choices.exchange is Exchange.MEET:
        return update_settings(training, [op for each in choices.updates for op in each.ops])
    return ()


def _refuse_second_time(main: Program, graph: Graph) -> None:
    if hasattr(main, "_origin_program") or graph.is_transpiled:
        raise TranspileError(
            "the main program has already been transpiled. Call transpile() once for each program."
        )
