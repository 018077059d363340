from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import Any

import paddle

from ...ops._core import expect_threads, fail_team, ops_begun, set_threads_run
from ...ops.callers import delegating
from ..analysis.roles import Role
from ..ir import Program, adapter_for
from .plan import Plan
from .programs import broadcast_program, executor_for, require_plan
from .scopes import has_value

# Some errors, such as the drift check's, come on all threads and leave the job able to go on.
_SECONDS_TO_FAIL_ALIKE = 1

_open: dict[Plan, "Replicas"] = {}


class Replicas:
    """Runs a plan on this rank's threads, each with a scope of its own.

    Entering it runs the startup program in every scope, and gives all the first replica's values.
    The scopes stay readable after it has closed.
    """

    def __init__(self, plan: Plan) -> None:
        require_plan(plan)
        self._plan = plan
        self._key = plan.key or ""
        self._ir = adapter_for(plan.main_program)
        self.scopes = [paddle.static.Scope() for _ in range(plan.spec.threads)]
        self._first_weight = plan.spec.state.with_role(Role.TRAINED)[0]
        self._was_opened = False

    def __enter__(self) -> "Replicas":
        plan = self._plan
        if plan in _open:
            raise RuntimeError(
                "this plan already has open Replicas. Use those, or close them first."
            )
        if self._was_opened:
            raise RuntimeError(
                "opening these Replicas again would run the startup program over what they have "
                "learned. Keep the whole training in one `with` block, or start afresh with a new "
                "Replicas(plan)."
            )
        self._was_opened = True
        self._executors = [executor_for(plan, thread) for thread in range(len(self.scopes))]
        self._pool = ThreadPoolExecutor(len(self.scopes), "replica")
        self._compiled: set[Hashable] = set()
        _open[plan] = self
        try:
            expect_threads(self._key, len(self.scopes))
            for executor, scope in zip(self._executors, self.scopes, strict=True):
                executor.run(plan.startup_program, scope=scope)
            if len(self.scopes) > 1:
                initialised = self._ir.initialised_by(plan.startup_program)
                names = [name for name in plan.spec.state.broadcast if name in initialised]
                self.run_once(broadcast_program(plan, 0, names))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        expect_threads(self._key, 0)
        del _open[self._plan]
        self._pool.shutdown()
        self._executors.clear()

    def run(
        self, feeds: Iterable[Mapping[str, Any]], fetch_list: Sequence[Any] | None = ()
    ) -> list[list[Any]]:
        """Run one step on every thread, each with its own feed, and return what each fetched.

        If a thread raises, the others are released, and the first exception is raised here.
        """
        if _open.get(self._plan) is not self:
            raise RuntimeError("call run() inside `with Replicas(plan) as replicas:`.")
        given = list(feeds) if isinstance(feeds, Iterable) else []
        if len(given) != len(self.scopes) or not all(isinstance(each, Mapping) for each in given):
            raise ValueError(
                f"feeds must be a list of {len(self.scopes)} dicts, one for each thread. "
                "Give each its own share of the batch."
            )
        if not isinstance(fetch_list, list | tuple):
            fetch_list = [] if fetch_list is None else [fetch_list]
        fetch = list(fetch_list)
        self._refuse_weights_elsewhere()
        main = self._plan.main_program
        for executor, scope in zip(self._executors, self.scopes, strict=True):
            self._ir.follow_scheduler(main, scope, executor.place)

        def step(thread: int) -> list[Any]:
            executor, scope = self._executors[thread], self.scopes[thread]
            return list(executor.run(main, dict(given[thread]), list(fetch), scope=scope))

        fetched = tuple(each if isinstance(each, str) else hash(each) for each in fetch)
        form = tuple(map(tuple, given)), fetched
        results = self._on_all(step, compiles=form not in self._compiled)
        self._compiled.add(form)
        return results

    def _refuse_weights_elsewhere(self) -> None:
        """Paddle loads into the global scope by default, and no thread looks there."""
        default = paddle.static.global_scope()
        if has_value(default, self._first_weight) and all(
            default is not own for own in self.scopes
        ):
            raise RuntimeError(
                f"the global scope has `{self._first_weight}`, but Replicas train in scopes of "
                "their own, and do not see weights that were loaded there. Load them inside `with "
                "paddle.static.scope_guard(replicas.scopes[0]):`, and then call "
                "broadcast_parameters(plan). If they are not meant for this training, train inside "
                "that block too."
            )

    def run_once(self, program: Program) -> None:
        """For this package: one of its small programs, in every scope."""

        def run(thread: int) -> Any:
            return executor_for(self._plan, thread).run(program, scope=self.scopes[thread])

        self._on_all(run, compiles=True)

    def _on_all(self, work: Callable[[int], Any], compiles: bool) -> list[Any]:
        if len(self.scopes) == 1:
            return [work(0)]
        futures: list[Future[Any]] = []
        try:
            set_threads_run(self._key, True)
            for thread in range(len(self.scopes)):
                begun = ops_begun(self._key, thread)
                futures.append(self._pool.submit(work, thread))
                # Paddle compiles through state of the whole process, so one thread at a time.
                while compiles and ops_begun(self._key, thread) == begun and not futures[-1].done():
                    wait(futures[-1:], timeout=0.001)
            with delegating():
                done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            for future in futures:
                if future in done and (error := future.exception()):
                    wait(futures, _SECONDS_TO_FAIL_ALIKE)
                    raise error
            return [future.result() for future in futures]
        except BaseException as error:
            if not all(future.done() for future in futures):
                cause = f"{type(error).__name__} in a thread of rank {self._plan.rank}"
                way_out = "Open Replicas anew on every rank, or restart the job."
                fail_team(self._key, f"a step was abandoned after {cause}. {way_out}")
                wait(futures)
            raise
        finally:
            set_threads_run(self._key, False)


def open_replicas(plan: Plan, scope: Any) -> Replicas | None:
    """Those that a call between steps is meant for, given its `scope=`."""
    replicas = _open.get(plan)
    if replicas and (scope is None or any(scope is own for own in replicas.scopes)):
        return replicas
    if plan.spec.threads > 1:
        raise RuntimeError(
            f"this plan has {plan.spec.threads} threads. Make the call inside "
            "`with Replicas(plan):`, and leave scope= out."
        )
    return None
