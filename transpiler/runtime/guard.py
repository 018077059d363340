"""Looks once at each program that an executor is about to run, so that no rank trains alone."""

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from ...ops._core import has_started, note_caller, note_feed
from ...ops.cluster import under_launcher
from ..analysis.roles import Role, trained_alone
from ..ir import Program, adapter_for
from ..ir.executor import DEFAULT_SCOPE, as_run, is_cpu, notes_on, renew_key, watch_executors
from ..ir.graph import Graph, Kind
from ..ir.own_ops import COMM_INIT, load_ops
from ..rewrite.emitter import handle_name
from ..rewrite.kernels import use_kernels
from ..rewrite.static_gradients import order_static_gradients
from . import changes
from .between_steps import share_gained
from .elastic.start import note_start_up
from .job import Job
from .library_runs import before_library_run
from .plan import Plan
from .plans import attach, attached_to, live_plans
from .scopes import handle_in
from .writes import before_writing, watch_writes

_MAX_FORMS = 4096


@dataclass
class _Form:
    """A program with its feed, fetch list and scope, which has been looked at."""

    key: int  # for the executor's cache
    handle: int | None  # while the drift check wants to know what is fed
    wrapped: "weakref.ref[Plan] | None"  # the plan, if something has to go around its runs
    writes: Collection[str]  # if it is no plan's program


class _Guard:
    def __init__(self) -> None:
        self._forms: dict[object, _Form] = {}
        self._renewals: Counter[int] = Counter()  # by scope
        self._lock = threading.RLock()
        # Whether the default scope is a job's, even with no plan in it.
        self.claims_default_scope: Callable[[], bool] = lambda: False

    def watch(self) -> None:
        """Begin, or begin anew: what could run so far may now be wrong."""
        watch_executors(self)
        self._forms.clear()

    def before_run(self, run: Any) -> AbstractContextManager[None] | None:
        which = run.key, type(run.program), type(run.place), threading.get_ident()
        if (form := self._forms.get(which)) is None:
            with self._lock:
                return self._first_run(run, which)
        run.key = form.key
        if form.writes:
            before_writing(form.writes, run.scope)
        if form.handle and not note_feed(form.handle, _hash_of(run.feed)):
            form.handle = None
        plan = form.wrapped() if form.wrapped else None
        return _around(plan, run.scope) if plan else None

    def before_compiling(self, run: Any, copy: Program) -> None:
        plan = attached_to(getattr(run.program, "_program", run.program))
        if plan and any(plan.kernels) and is_cpu(run.place):
            with self._lock:
                use_kernels(
                    plan.kernels, copy, handle_name(str(plan.key)), plan.spec.state.trained_alike
                )
        if plan and plan.places and not plan.spec.state.averaged:
            _require_no_bare_update(copy)

    def before_dataset(self, program: Program, scope: Any, place: Any, dataset: Any) -> None:
        with self._lock:
            plan = self._look(program, scope, place, is_editable=True)
        if plan and plan.places:
            raise RuntimeError("min_ranks cannot serve train_from_dataset. Loop over elastic().")
        if plan and (handle := handle_in(scope, plan)):
            files = _hash_of({"files": sorted(dataset.filelist)})
            while note_feed(handle, files):
                pass

    def _first_run(self, run: Any, which: object) -> AbstractContextManager[None] | None:
        note_caller()
        program, scope = as_run(run.program), run.scope
        ir, address = adapter_for(program), scope.raw_address()
        notes = notes_on(program)
        digest = ir.digest(program)
        notes["last run"] = digest, scope
        starting = [] if notes.get("between steps") else _started_by(program)
        # A startup program leaves what was compiled before it with variables that are gone.
        renews = ir.replaces_variables(program)
        self._renewals[address] += renews
        plan = None
        # Also a plan that has left its programs as they were.
        for each in (restarted := (*starting, *notes.get("starts", ()))):
            each.lives.pop(address, None)
        if starting:
            for each in starting:
                _require_place(each, run.place)
                each.scopes.add(address)
            if any(each not in starting and each.scopes for each in live_plans()):
                gc.collect()  # those that were dropped give back their threads and sockets
        elif not notes.get("between steps"):
            plan = self._look(program, scope, run.place, is_editable=program is run.program)
            if not plan:
                order_static_gradients(program, is_editable=program is run.program)
            if plan:
                watch_writes(plan, scope)
            if plan and run.fetch_list:
                plan.hooks.check_fetches(plan, program, run.fetch_list)
            if ir.digest(program) != digest:
                renew_key(run)
                which = None
        before_writing(writes := notes.pop("writes", ()), scope)
        # In Paddle 2.6, registering ops breaks all that has been compiled.
        run.key = hash((run.key, self._renewals[address], load_ops.cache_info().currsize))
        if starting or renews or len(self._forms) >= _MAX_FORMS:
            self._forms.clear()
        handle = handle_in(scope, plan) if plan and run.feed else None
        wants_feeds = handle and note_feed(handle, _hash_of(run.feed))
        wrapped = plan if plan and (plan.spec.backend.library or plan.places) else None
        if which and not (restarted or renews):
            watched = weakref.ref(wrapped) if wrapped else None
            self._forms[which] = _Form(run.key, handle if wants_feeds else None, watched, writes)
        if wrapped:
            return _around(wrapped, scope)
        return _starting(starting, scope) if starting else None

    def _look(self, program: Program, scope: Any, place: Any, is_editable: bool) -> Plan | None:
        """Returns the plan whose ops it has."""
        plans = live_plans()
        if (plan := attached_to(program)) and plan.key and changes.is_verified(program):
            _require_place(plan, place)
            return plan
        is_default = scope.raw_address() == DEFAULT_SCOPE.raw_address()
        is_claimed = is_default and self.claims_default_scope()
        if not (plans or is_claimed):
            return None
        graph = adapter_for(program).read(program)
        if plan := _plan_behind(graph, plans):
            _require_place(plan, place)
            changes.prepare_to_run(plan, program, graph, is_editable)
            attach(plan, program)
            return plan
        for each in (each for each in plans if scope.raw_address() in each.scopes):
            each.hooks.check_other(each, graph, scope)
        notes_on(program)["writes"] = {name for name, var in graph.variables.items() if var.writers}
        owners = [each for each in plans if _owns(each, scope, is_default)]
        names = {name for each in owners for name in each.spec.state.with_role(Role.TRAINED)}
        if (owners or is_claimed) and (name := trained_alone(graph, names)):
            raise RuntimeError(
                f"this program would train `{name}` on this rank alone: it has none of "
                "transpile()'s ops. It may be a clone or a CompiledProgram from before "
                "transpile(), or have an optimizer that came later, or be pruned to some of its "
                "optimizers. Call transpile() for every training program, after its last "
                "minimize(); in a fleet script, give every optimizer to "
                "fleet.distributed_optimizer(). To train alone on purpose, do so inside `with "
                "paddle.static.scope_guard(paddle.static.Scope()):`, and load the weights there."
            )
        return None


guard = _Guard()


def _around(plan: Plan, scope: Any) -> AbstractContextManager[None] | None:
    return plan.places.around_run() if plan.places else before_library_run(plan, scope)


def _require_no_bare_update(copy: Program) -> None:
    """Paddle's op would update in a void run too."""
    for var, _ in (each for op in adapter_for(copy).read(copy).ops for each in op.updates):
        raise RuntimeError(
            f"in a job with min_ranks, this run could not skip the update of `{var.name}`. Change "
            "neither the optimizer's ops nor oneDNN's flags after transpile()."
        )


def _started_by(program: Program) -> list[Plan]:
    """Those of whose startup programs this is one, or a copy that can join the job."""
    plans = live_plans()
    if own := [plan for plan in plans if plan.key and plan.startup_program is program]:
        return own
    ir = adapter_for(program)
    if not (plans and ir.has_op(program, COMM_INIT)):
        return []
    names = ir.initialised_by(program)
    return [plan for plan in plans if plan.key and handle_name(plan.key) in names]


@contextmanager
def _starting(plans: list[Plan], scope: Any) -> Iterator[None]:
    yield
    for plan in plans:
        # A plan that a later one has replaced is still in the startup program.
        if attached_to(plan.main_program) is plan:
            share_gained(plan, scope)
            if plan.places:
                note_start_up(Job(plan, scope))


def _plan_behind(graph: Graph, plans: list[Plan]) -> Plan | None:
    used = {var.name for op in graph.ops for var in op.inputs if var.kind is Kind.OURS}
    uses_ring = any(each.on_our_ring for op in graph.ops for each in op.walk())
    written = {name for name, var in graph.variables.items() if var.writers}
    for plan in reversed(plans):
        spec = plan.spec
        if plan.key and handle_name(plan.key) in used:
            return plan
        if (
            spec.backend.library
            and uses_ring
            and written >= set(spec.state.with_role(Role.TRAINED))
        ):
            return plan
    return None


def _owns(plan: Plan, scope: Any, is_default: bool) -> bool:
    """A plan that has started nowhere is taken to be meant for the default scope."""
    if plan.key is None or plan.spec.replicas == 1:
        return False
    if scope.raw_address() in plan.scopes or scope.find_var(handle_name(plan.key)):
        return True
    return is_default and not (plan.scopes or has_started(plan.key)) and under_launcher()


def _require_place(plan: Plan, place: Any) -> None:
    if is_cpu(place) == plan.is_for_cpu:
        return
    way_out = (
        'Use Executor(paddle.CPUPlace()), or select the device first and use backend="auto".'
        if plan.is_for_cpu
        else "Use paddle.static.Executor() with no place. To train on the CPU, call "
        'paddle.set_device("cpu") before transpile().'
    )
    raise RuntimeError(
        f"the executor runs on {place}, but transpile() has chosen the backend "
        f"{plan.spec.backend_name}, for {'the CPU' if plan.is_for_cpu else 'a device'}. {way_out}"
    )


def _hash_of(feed: Mapping[str, Any]) -> int:
    digest = xxhash.xxh3_64()
    for name in sorted(feed):
        digest.update(np.asarray(feed[name]).tobytes())
    return digest.intdigest()
