"""The part of a plan that is plain data, and equal on every rank."""

import enum
import functools
import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from .analysis import Role
from .ir.graph import TensorType
from .packing import Packing
from .sharding import Sharding

Options = dict[str, float | str]


class Exchange(enum.Enum):
    """What replicas do together."""

    MEAN = "average"
    SUM = "add up"
    TURNS = "gather"  # and update once for each replica's gradient
    MEET = "meet"  # LocalSGD


class VariablePlan(NamedTuple):
    name: str
    type: TensorType
    role: Role


class BucketPlan(NamedTuple):
    parameters: tuple[str, ...]
    dtype: str
    nbytes: int


@dataclass(frozen=True)
class Decisions:
    rewriter: str
    exchange: Exchange
    options: Options
    memory_groups: tuple[int, ...]  # by rank; those with the same number share memory
    library: str | None  # what Paddle's own collective ops run on; None with our ops
    variables: tuple[VariablePlan, ...]
    buckets: tuple[BucketPlan, ...]
    sparse: tuple[str, ...]  # the parameters of which only rows travel
    packing: Packing | None = None
    sharding: Sharding | None = None
    on_gpu: bool = False  # our ops, under the nccl backend
    settings: tuple[str, ...] = ()  # of the ops that each replica runs alone before it updates
    # The variables that came after transpile(), and those of them that some ranks lack.
    gained: frozenset[str] = frozenset()
    unshared: frozenset[str] = frozenset()

    @property
    def threads(self) -> int:
        return int(self.options.get("threads", 1))

    @property
    def replicas(self) -> int:
        return len(self.memory_groups) * self.threads

    @property
    def accumulate_steps(self) -> int:
        return int(self.options.get("accumulate_steps", 1))

    @functools.cached_property
    def types(self) -> dict[str, TensorType]:
        return {each.name: each.type for each in self.variables}

    def with_role(self, role: Role) -> tuple[str, ...]:
        return tuple(each.name for each in self.variables if each.role is role)

    def filled(self, role: Role) -> tuple[str, ...]:
        """Those with any elements."""
        return tuple(name for name in self.with_role(role) if self.types[name].elements)

    @property
    def broadcast(self) -> tuple[str, ...]:
        return tuple(
            each.name for each in self.variables if each.role.is_broadcast and each.type.elements
        )

    @property
    def local(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.variables if each.role.is_local)

    @property
    def constants(self) -> tuple[str, ...]:
        return self.filled(Role.CONSTANT)

    @property
    def watched(self) -> tuple[str, ...]:
        """What the drift check compares. Drift in the optimizer's state soon shows in these."""
        return self.filled(Role.TRAINED) + self.constants

    @functools.cached_property
    def meeting(self) -> tuple[str, ...]:
        """The parameters that differ between replicas until they meet."""
        return self.filled(Role.TRAINED) if self.exchange is Exchange.MEET else ()

    @property
    def has_outer_optimizer(self) -> bool:
        return (self.options.get("outer_lr", 1), self.options.get("outer_momentum", 0)) != (1, 0)

    @property
    def backend_is_for_cpu(self) -> bool:
        return not self.on_gpu and self.library in (None, "gloo")

    @property
    def backend(self) -> str:
        sizes = Counter(self.memory_groups).values()
        if self.library:
            return f"paddle, on {self.library}"
        if self.on_gpu:
            return "nccl"
        if len(self.memory_groups) == 1:
            return "none" if self.threads == 1 else "the threads' own memory"
        if len(sizes) == 1:
            return "shm"
        return (
            "gloo" if max(sizes) == 1 else f"shm in each of {len(sizes)} hosts, gloo between them"
        )

    @functools.cached_property
    def entries(self) -> list[str]:
        """One line for each thing that ranks must agree on, causes before their effects."""
        # A wrong layer shows in the optimizer's state too, but is best named by its parameter.
        planned = (each for each in self.variables if each.name not in self.gained)
        variables = sorted(planned, key=lambda each: each.role is not Role.TRAINED)
        own_update = self.packing or self.sharding
        rules = own_update.rules if own_update else {}
        scattered = self.sharding.scattered if self.sharding else ()
        return [
            f"rewriter {self.rewriter}",
            f"backend {self.backend}",
            *(f"{each.name} {each.type} ({each.role.value})" for each in variables),
            *(f"{option}={value}" for option, value in self.options.items()),
            *(f"{name} updated by {rule}" for name, rule in rules.items()),
            *self.settings,
            *(f"{name} by rows" for name in self.sparse),
            *(
                f"{name} in bucket {number}"
                for number, bucket in enumerate(self.buckets)
                for name in bucket.parameters
            ),
            *(f"bucket {number} whole" for number, each in enumerate(scattered) if not each),
        ]

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.memory_groups, self.entries)).encode()).hexdigest()[:16]
