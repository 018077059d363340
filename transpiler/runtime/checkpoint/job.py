"""Where a running plan has its state."""

import functools
from typing import Any, NamedTuple

import paddle

from ....ops._core import steps_begun
from ...analysis import Role
from ...errors import CheckpointError
from ...ir import Program
from ...ir.graph import TensorType
from ...ir.writer import STEPS_KEY
from ...lowering.lowering import OUTER_VELOCITY_KEY, SNAPSHOT_KEY, handle_name
from ...plan import Plan
from ..programs import executor_for, require_plan, weights_program
from ..replicas import open_replicas
from ..scopes import has_value, read
from ..set_weights import accept_weights, restart_set_weights

SHARED = "shared"


def owner_name(replica: int) -> str:
    return f"replica-{replica}"


class Kept(NamedTuple):
    """A variable of the scope."""

    name: str
    role: Role | None  # None for one of ours


class Job:
    def __init__(self, plan: Plan, scope: Any) -> None:
        require_plan(plan)
        self.plan, self.decisions = plan, plan._decisions
        self._threads = open_replicas(plan, scope)
        if self._threads:
            self.scopes = self._threads.scopes
        else:
            self.scopes = [paddle.static.global_scope() if scope is None else scope]
        first = plan.rank * self.decisions.threads
        self.replicas = range(first, first + self.decisions.threads)
        needed = [*self.decisions.filled(Role.TRAINED)[:1], *self._handle_names]
        if not all(has_value(each, name) for each in self.scopes for name in needed):
            raise CheckpointError(
                "the startup program has not run in this scope since transpile(). Run it first, "
                "also before loading."
            )

    def run(self, program: Program) -> None:
        """In every scope."""
        if self._threads:
            self._threads._run_once(program)
        else:
            executor_for(self.plan).run(program, scope=self.scopes[0])

    def settle_weights(self, accept: bool = False) -> None:
        """Under LocalSGD, look for weights that have been set. With `accept`, we have set them."""
        if not (self.decisions.meeting and self.plan._key):
            return
        if not self.decisions.library:
            self.run(weights_program(self.plan, accept))
        elif accept:
            accept_weights(self.plan, self.scopes[0])
        else:
            restart_set_weights(self.plan, self.scopes[0], self.places[0])

    @property
    def checkpoints(self) -> list[str]:
        """The labels of those that the job has saved or resumed, and not yet removed."""
        return self.plan._life_in(self.scopes[0]).checkpoints

    @property
    def _handle_names(self) -> list[str]:
        key = self.plan._key
        return [] if key is None or self.decisions.library else [handle_name(key)]

    @property
    def handles(self) -> list[int]:
        """By thread; none unless our own ops run."""
        return [read(scope, name).item() for name in self._handle_names for scope in self.scopes]

    @functools.cached_property
    def places(self) -> list[Any]:
        return [executor_for(self.plan, thread).place for thread in range(len(self.scopes))]

    @property
    def step_counter(self) -> str | None:
        """The variable, if the program has one."""
        name = self.plan._key and handle_name(self.plan._key) + STEPS_KEY
        return name if name and has_value(self.scopes[0], name) else None

    @property
    def library_sums(self) -> list[str]:
        """The variables in which Paddle's ops accumulate gradients."""
        names = (f"{self.plan._key}@SUM_{number}" for number in range(len(self.decisions.buckets)))
        return [name for name in names if has_value(self.scopes[0], name)]

    @property
    def steps(self) -> int:
        """The runs of the main program, or 0 where nothing counts them."""
        if self.step_counter:
            return int(read(self.scopes[0], self.step_counter).item())
        return steps_begun(self.handles[0]) if self.handles else 0

    @property
    def model(self) -> dict[str, str]:
        shared = (e for e in self.decisions.variables if e.name not in self.decisions.unshared)
        return {each.name: str(each.type) for each in shared}

    def model_as_in(self, saved: dict[str, str]) -> dict[str, str]:
        """A checkpoint may be older than what the program has gained since `transpile()`."""
        missing = self.decisions.gained - saved.keys()
        return {name: type_ for name, type_ in self.model.items() if name not in missing}

    @property
    def sharded(self) -> dict[str, TensorType]:
        return self.decisions.sharding.state if self.decisions.sharding else {}

    @functools.cached_property
    def shared(self) -> dict[str, Kept]:
        """What is equal on all replicas, by its key in a checkpoint."""
        kept = {key: each for key, each in self._variables.items() if key not in self.local}
        for name in self.decisions.meeting if self.plan._key else ():
            kept[f"snapshot/{name}"] = Kept(name + SNAPSHOT_KEY, None)
            if self.decisions.options["outer_momentum"]:
                kept[f"outer_velocity/{name}"] = Kept(name + OUTER_VELOCITY_KEY, None)
        return kept

    @functools.cached_property
    def local(self) -> dict[str, Kept]:
        names = {*self.decisions.local, *self.decisions.meeting}
        return {key: each for key, each in self._variables.items() if each.name in names}

    @property
    def _variables(self) -> dict[str, Kept]:
        return {
            f"variable/{each.name}": Kept(each.name, each.role)
            for each in self.decisions.variables
            if each.type.elements and each.role is not Role.SHARDED
        }
