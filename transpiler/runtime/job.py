"""Where a running plan has its state."""

import functools
from collections.abc import Callable
from typing import Any

import paddle

from ...ops._core import steps_begun
from ..analysis.roles import Role
from ..errors import CheckpointError
from ..ir import Program
from ..ir.writer import STEPS_KEY
from ..plan.state import Entry, Placement
from ..rewrite.emitter import Emitter, handle_name
from ..rewrite.paddle_emitter import WEIGHT_SUMS, sum_name
from .hooks import Shards
from .plan import Plan
from .programs import executor_for, program_of
from .replicas import open_replicas
from .scopes import has_value, read
from .writes import watch_writes


class Job:
    def __init__(self, plan: Plan, scope: Any) -> None:
        self.plan, self.spec, self.state = plan, plan.spec, plan.spec.state
        self._threads = open_replicas(plan, scope)
        if self._threads:
            self.scopes = self._threads.scopes
        else:
            self.scopes = [paddle.static.global_scope() if scope is None else scope]
        first = plan.rank * self.spec.threads
        self.replicas = range(first, first + self.spec.threads)
        weight = next(
            e.name for e in self.state.entries if e.role is Role.TRAINED and e.type.elements
        )
        if not all(
            has_value(each, n) for each in self.scopes for n in (weight, *self._handle_names)
        ):
            raise CheckpointError(
                "the startup program has not run in this scope since transpile(). Run it first, "
                "also before loading."
            )

    def run(self, program: Program) -> None:
        """In every scope."""
        if self._threads:
            self._threads.run_once(program)
        else:
            executor_for(self.plan).run(program, scope=self.scopes[0])

    def run_often(self, key: object, build: Callable[[Emitter], None]) -> None:
        """Paddle leaks a little with each new executor and program, so these are kept by key."""
        errands = self.plan.life_in(self.scopes[0]).errands
        if key not in errands:
            errands[key] = executor_for(self.plan), program_of(self.plan, build)
        executor, program = errands[key]
        self.run(program) if self._threads else executor.run(program, scope=self.scopes[0])

    def note_changes(self) -> None:
        if self.plan.key:
            self.plan.hooks.note_changes(self)

    def accept_changes(self) -> None:
        if self.plan.key:
            self.plan.hooks.accept_changes(self)
            watch_writes(self.plan, self.scopes[0])

    @functools.cached_property
    def shards(self) -> Shards:
        return self.plan.hooks.shards(self)

    @property
    def checkpoints(self) -> list[str]:
        """The labels of those that the job has saved or resumed, and not yet removed."""
        return self.plan.life_in(self.scopes[0]).checkpoints

    @property
    def _handle_names(self) -> list[str]:
        key = self.plan.key
        return [] if key is None or self.spec.backend.library else [handle_name(key)]

    @property
    def handles(self) -> list[int]:
        """By thread; none unless our own ops run."""
        return [read(scope, name).item() for name in self._handle_names for scope in self.scopes]

    @functools.cached_property
    def places(self) -> list[Any]:
        return [executor_for(self.plan, thread).place for thread in range(len(self.scopes))]

    @property
    def step_counter(self) -> str | None:
        """The variable, if Paddle's ops count in one."""
        name = self.plan.key and handle_name(self.plan.key) + STEPS_KEY
        return name if name and has_value(self.scopes[0], name) else None

    @property
    def library_sums(self) -> list[str]:
        kept = *range(len(self.spec.buckets)), *WEIGHT_SUMS
        names = (sum_name(str(self.plan.key), each) for each in kept)
        return [name for name in names if has_value(self.scopes[0], name)]

    @property
    def steps(self) -> int:
        """The runs of the main program, or 0 where nothing counts them."""
        if self.step_counter:
            return int(read(self.scopes[0], self.step_counter).item())
        return steps_begun(self.handles[0]) if self.handles else 0

    @property
    def model(self) -> dict[str, str]:
        shared = (each for each in self.state.variables if each.name not in self.state.unshared)
        return {each.name: str(each.type) for each in shared}

    def model_as_in(self, saved: dict[str, str]) -> dict[str, str]:
        """A checkpoint may be older than what the program has gained since `transpile()`."""
        missing = self.state.gained - saved.keys()
        return {name: type_ for name, type_ in self.model.items() if name not in missing}

    @property
    def shared(self) -> list[Entry]:
        """What is equal on all replicas."""
        return self._placed(Placement.REPLICATED)

    @property
    def local(self) -> list[Entry]:
        return self._placed(Placement.LOCAL, Placement.AVERAGED)

    def _placed(self, *placements: Placement) -> list[Entry]:
        return [e for e in self.state.entries if e.placement in placements and e.type.elements]
