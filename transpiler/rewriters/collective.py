"""The steps that all rewriters share: analyse, plan, rewrite, verify."""

import copy
import dataclasses
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from ...ops import gpu, launcher, settings
from ...ops._core import MAX_PLACES, keep_for_elastic_job
from ...ops.cluster import Cluster, whole_number
from ...ops.cost_model import CostModel
from ...ops.key import hide as hide_key
from ...ops.paddle_devices import library_for_device, resolve_backend
from ...ops.transports import transport_of
from ..analysis.gradients import row_to_add, unsafe_lookups
from ..analysis.roles import Role, TrainingGraph, analyse, with_synchronised_batch_norms
from ..analysis.update_settings import update_settings
from ..analysis.weight import find_weight
from ..capture.step import Step
from ..codecs.codec import Compression, codec_of
from ..codecs.packing import plan_packing, workers_of
from ..errors import TranspileError, checking_arguments
from ..ir import Program, adapter_for
from ..ir.executor import is_cpu
from ..ir.graph import Graph, TensorType
from ..plan.refusals import require_backend
from ..plan.spec import Backend, Capability, Spec
from ..plan.state import Entry, StateTable
from ..plan.weighting import weighting_of
from ..rewrite.editor import Editor
from ..rewrite.emitter import PAD_ROWS, Emitter
from ..rewrite.paddle_emitter import PaddleEmitter, emitter_for
from ..rewrite.verifier import verify
from ..runtime.changes import note_as_verified
from ..runtime.elastic.places import Places
from ..runtime.guard import guard
from ..runtime.hooks import Hooks
from ..runtime.launch import launched_cluster
from ..runtime.plan import Plan
from ..runtime.plans import attach, register
from ..runtime.speed import speed_up

MAX_COUNT = 2**31 - 1

_numbers = itertools.count(1)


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
    """Base class of the rewriters. What they override is private."""

    mode: str | None = None
    compression: Compression = None
    sync_batch_norm = False
    _serves = Capability(0)
    _hooks = Hooks()

    def __init__(
        self,
        nrings: int,
        *,
        min_ranks: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        with checking_arguments():
            self.nrings = whole_number("nrings", nrings, 1, MAX_COUNT)
            if min_ranks is not None:
                min_ranks = whole_number("min_ranks", min_ranks, 1, MAX_PLACES)
            self.min_ranks = min_ranks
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
        weight: Any = None,
    ) -> Plan:
        """Rewrite both programs in place, after `minimize()` and before the startup program runs.

        The programs default to Paddle's default ones, and the rank and endpoints to the
        launcher's. `wait_port` has no effect: the startup program always waits for its peers.
        `params_grads`, as `minimize()` returns it, names the gradients where they cannot be found.
        `weight` is what a run counts for in the mean of gradients, as a scalar of the program or a
        number. None takes PADDLE_COLLECTIVE_WEIGHT, or else the count that divides the loss.
        After a `TranspileError` both programs are as they were. No socket is opened here, unless
        Paddle's own ops serve a device: then this waits for all ranks.
        """
        hide_key()
        self._refuse_paddle_hooks()
        with checking_arguments():
            cluster = self._describe_cluster(rank, endpoints, current_endpoint)
            backend, cost = self._choose_backend(cluster)
            settings.wants_tuning()
            self._require_room_for_elastic(cluster)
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
        training = self._weigh(self._analyse(graph, params_grads), weight)
        spec = self._specify(training, backend, cost)
        initialised = ir.initialised_by(startup)
        if startup_program is None and initialised.isdisjoint(spec.state.with_role(Role.TRAINED)):
            raise TranspileError(
                "the default startup program initialises none of the main program's parameters. "
                "Pass the one that you will run as startup_program."
            )
        self._check_startup(startup, spec)
        if spec.min_ranks:
            keep_for_elastic_job(cluster.endpoints[cluster.rank])

        originals, key = (startup.clone(), main.clone()), None
        if spec.replicas > 1 or spec.works_alone or (backend.is_for_cpu and unsafe_lookups(graph)):
            key = f"paddle_collective.plan_{next(_numbers)}"
            kept = self._rewrite_main(trial := main.clone(), training, spec, cluster, key)
            graph = ir.read(trial)
            verify(graph, spec.state)
            with ir.writing(startup) as writer, checking_arguments():
                emit = emitter_for(writer, spec, cluster, key)
                emit.connect(self.timeout, [n for n in spec.state.broadcast if n in initialised])
                emit.create_state(kept)
                self._hooks.start_up(emit)
            self._rewrite_main(main, training, spec, cluster, key)
        else:
            spec = dataclasses.replace(spec, state=StateTable(tuple(spec.state.variables)))

        startup._origin_program, main._origin_program = originals
        self.startup_program, self.main_program, self.wait_port = startup, main, wait_port
        self.rank, self.nranks, self.endpoints = cluster.rank, cluster.size, list(cluster.endpoints)
        self.current_endpoint = cluster.endpoints[cluster.rank]
        self.other_endpoints = [each for each in self.endpoints if each != self.current_endpoint]
        plan = Plan(cluster.rank, startup, main, spec, self._hooks, cluster, key, self.timeout)
        if spec.min_ranks:
            plan.places = Places(cluster, spec)
            launcher.tell_launcher("elastic")
        if not backend.is_for_cpu:
            plan.is_for_cpu = is_cpu(paddle.framework._current_expected_place_())
        note_as_verified(main, graph)
        register(plan)
        speed_up(plan)
        guard.watch()
        return plan

    def compile(
        self,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        *,
        input_spec: Any = None,
        weight: Any = None,
    ) -> Step:
        """Capture a whole dygraph step as one program, and transpile that. It needs Paddle 3.

        `loss_fn(*tensors)` returns the loss, or a tuple that begins with it. The step returns the
        same, and has updated the optimizer's parameters. Its `plan` serves like `transpile()`'s.
        `input_spec` has an example or an InputSpec for each argument. With it the step is captured
        now, and this waits for all ranks; without it, that happens in the first call.
        `weight` is as for `transpile()`: a number, or a function of the same arguments.
        """
        hide_key()
        if getattr(self, "threads", 1) > 1:
            raise TranspileError(
                "compile() serves ranks that are processes, not threads. Use GradAllReduce, and "
                "start the script with `paddle-collective run`."
            )
        return Step(copy.copy(self)._rewrite_captured, loss_fn, optimizer, input_spec, weight)

    # A rewriter overrides the first two, and with Capability.PADDLE_OPS the third.

    def _plan(self, training: TrainingGraph, draft: Spec) -> Spec:
        raise TranspileError("Collective is only a base class. Use GradAllReduce.")

    def _rewrite(self, editor: Editor[Emitter], spec: Any) -> None:
        raise NotImplementedError

    def _rewrite_with_paddle_ops(self, editor: Editor[PaddleEmitter], spec: Any) -> None:
        raise NotImplementedError

    def _describe_cluster(
        self, rank: int | str | None, endpoints: str | Iterable[str] | None, current: str | None
    ) -> Cluster:
        return Cluster.describe(rank, endpoints, current)

    def _analyse(self, graph: Graph, params_grads: Any) -> TrainingGraph:
        training = analyse(graph, params_grads)
        return with_synchronised_batch_norms(training) if self.sync_batch_norm else training

    def _weigh(self, training: TrainingGraph, given: Any) -> TrainingGraph:
        if training.gradients:
            weight = find_weight(training.graph, given, self.sync_batch_norm)
            return dataclasses.replace(training, weight=weight)
        if given is not None:
            raise TranspileError(
                f"{type(self).__name__} averages no gradients, so there is nothing to weigh. Leave "
                "out weight=, or use GradAllReduce."
            )
        return training

    def _needs_own_ops(self) -> bool:
        return Capability.PADDLE_OPS not in self._serves or self.compression is not None

    def _check_startup(self, startup: Program, spec: Any) -> None:
        """Refuse a startup program that the plan cannot be carried out with."""

    # The rest is the same for all.

    def _refuse_paddle_hooks(self) -> None:
        if hooks := [name for name in dir(self) if name.startswith("_transpile_")]:
            raise TranspileError(
                f"{type(self).__name__} defines {hooks[0]}, a hook of Paddle's own transpiler that "
                "would never be called. Make that change to the program before transpile()."
            )

    def _require_room_for_elastic(self, cluster: Cluster) -> None:
        if self.min_ranks is None:
            return
        settings.choose_silence()
        if not self.min_ranks <= cluster.size <= MAX_PLACES:
            raise ValueError(
                f"with min_ranks={self.min_ranks} a job needs from {self.min_ranks} to "
                f"{MAX_PLACES} ranks, and this one has {cluster.size}. Start it with as many, or "
                "change that."
            )

    def _rewrite_captured(
        self, main: Program, weight: Any, pairs: Any, running: Plan | None
    ) -> Plan:
        """A rank may capture anew by itself, so a plan that fits goes on, and tells no other."""
        ir = adapter_for(main)
        if running and running.key:
            training = self._weigh(self._analyse(ir.read(main), pairs), weight)
            planned = running.places.spec if running.places else running.spec
            spec = self._specify(training, planned.backend, planned.cost)
            if spec.runs_like(planned):
                self._rewrite_main(main, training, spec, running.cluster, running.key)
                verify(graph := ir.read(main), spec.state)
                note_as_verified(main, graph)
                attach(running, main)
                return running
        cluster = launched_cluster()
        where = ir.new_program(), main, cluster.rank, cluster.endpoints
        return self.transpile(*where, params_grads=pairs, weight=weight)

    def _choose_backend(self, cluster: Cluster) -> tuple[Backend, CostModel | None]:
        name = resolve_backend(self.backend, self._needs_own_ops())
        if name == "paddle":
            return Backend(settings.memory_groups("gloo", cluster), library_for_device()), None
        if name == "nccl":
            gpu.require_gpu()
            return Backend(settings.memory_groups(name, cluster), on_gpu=True), None
        hosts = settings.memory_groups(name, cluster)
        return Backend(hosts, transport=transport_of(name)), CostModel.from_env()

    def _specify(self, training: TrainingGraph, backend: Backend, cost: CostModel | None) -> Spec:
        entries = (
            Entry.of_variable(var.name, type_, role)
            for var, role in training.roles.items()
            if (type_ := training.graph.type_of(var))
        )
        draft = Spec(
            rewriter=type(self).__name__,
            serves=self._serves,
            backend=backend,
            cost=cost,
            nrings=self.nrings,
            state=StateTable(tuple(entries)),
            sparse=tuple(each.parameter.name for each in training.gradients if each.var.sparse),
            codec=(codec := codec_of(self.compression)),
            weighting=weighting_of(training),
            batch_norms=tuple(each.settings for each in training.batch_norms),
            min_ranks=self.min_ranks,
        )
        spec = self._plan(training, draft)
        if spec.replicas == 1:
            spec = dataclasses.replace(spec, batch_norms=())
        require_backend(spec)
        if averaged := spec.state.averaged:  # no drift would show that these differ
            spec = dataclasses.replace(spec, settings=update_settings(training, ()))
        if codec is None:
            return spec
        groups = [averaged] if averaged else [bucket.parameters for bucket in spec.buckets]
        for name in itertools.chain(*groups):
            codec.require_fit(name, spec.state.types[name])
        shapes = [list(map(spec.shape_in_codec, group)) for group in groups]
        packing = plan_packing(codec, len(workers_of(backend.hosts, 1)), groups, shapes)
        return dataclasses.replace(spec, packing=packing)

    def _rewrite_main(
        self, main: Program, training: TrainingGraph, spec: Spec, cluster: Cluster, key: str
    ) -> dict[str, TensorType]:
        """Returns what the startup program has to create for it."""
        with adapter_for(main).writing(main) as writer:
            editor: Editor[Any] = Editor(training, emit := emitter_for(writer, spec, cluster, key))
            with editor.rewriting():
                if spec.backend.is_for_cpu:
                    _pad_own_rows(editor, spec)
                rewrite = self._rewrite_with_paddle_ops if spec.backend.library else self._rewrite
                rewrite(editor, spec)
        return emit.kept

    @staticmethod
    def _planner(rewriter: "Collective", graph: Graph) -> Callable[[Backend, CostModel], Spec]:
        training = rewriter._weigh(rewriter._analyse(graph, None), None)
        return lambda backend, cost: rewriter._specify(training, backend, cost)


# Analyses a program, and then gives a rewriter's spec for any job. It rewrites nothing.
planner = Collective._planner


def _pad_own_rows(editor: Editor[Emitter], spec: Spec) -> None:
    """Make the sparse gradients that are not sent as safe as those that are."""
    graph = editor.training.graph
    for op, table in unsafe_lookups(graph):
        if table.name in spec.sparse:
            continue
        if spec.backend.library:
            raise TranspileError(
                "this Paddle optimizer misreads a sparse gradient on the CPU, and only our own "
                'ops can stop that. Use backend="auto", or build the embedding with sparse=False.'
            )
        editor.after(op).replace_rows(PAD_ROWS, [op], row_to_add(graph, table))


def _refuse_second_time(main: Program, graph: Graph) -> None:
    if hasattr(main, "_origin_program") or graph.is_transpiled:
        raise TranspileError(
            "the main program has already been transpiled. Call transpile() once for each program."
        )
