"""What a rewriter decided."""

import functools
import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from .analysis import Role
from .ir import Program
from .ir.graph import TensorType

_MAX_NAMES_SHOWN = 4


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
    """The part of a plan that is plain data, and equal on every rank."""

    rewriter: str
    options: dict[str, int]
    memory_groups: tuple[int, ...]  # by rank; those with the same number share memory
    variables: tuple[VariablePlan, ...]
    buckets: tuple[BucketPlan, ...]

    @property
    def broadcast(self) -> tuple[str, ...]:
        return tuple(
            each.name for each in self.variables if each.role.is_broadcast and each.type.elements
        )

    @property
    def local(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.variables if not each.role.is_replicated)

    def with_role(self, role: Role) -> tuple[str, ...]:
        return tuple(each.name for each in self.variables if each.role is role)

    @property
    def backend(self) -> str:
        sizes = Counter(self.memory_groups).values()
        if len(sizes) == 1:
            return "shm" if max(sizes) > 1 else "none"
        return (
            "gloo" if max(sizes) == 1 else f"shm in each of {len(sizes)} hosts, gloo between them"
        )

    @functools.cached_property
    def entries(self) -> list[str]:
        """One line for each thing that ranks must agree on, causes before their effects."""
        # A wrong layer shows in the optimizer's state too, but is best named by its parameter.
        variables = sorted(self.variables, key=lambda each: each.role is not Role.TRAINED)
        return [
            f"rewriter {self.rewriter}",
            f"backend {self.backend}",
            *(f"{each.name} {each.type} ({each.role.value})" for each in variables),
            *(f"{option}={value}" for option, value in self.options.items()),
            *(
                f"{name} in bucket {number}"
                for number, bucket in enumerate(self.buckets)
                for name in bucket.parameters
            ),
        ]

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.memory_groups, self.entries)).encode()).hexdigest()[:16]


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """What `transpile()` did, with this rank's programs."""

    rank: int
    startup_program: Program
    main_program: Program
    _decisions: Decisions
    _handle: str | None  # its name in the scope; None if the programs were left as they were

    @property
    def size(self) -> int:
        return len(self._decisions.memory_groups)

    @property
    def buckets(self) -> tuple[tuple[str, ...], ...]:
        """The parameters whose gradients travel together, in the order in which they are sent."""
        return tuple(bucket.parameters for bucket in self._decisions.buckets)

    @property
    def fingerprint(self) -> str:
        """A hash of all that must be equal on every rank."""
        return self._decisions.fingerprint

    def explain(self) -> str:
        decisions = self._decisions
        options = ", ".join(f"{option}={value}" for option, value in decisions.options.items())
        total = _size(sum(bucket.nbytes for bucket in decisions.buckets))
        lines = [
            f"{decisions.rewriter}({options}) on {_count(self.size, 'rank')}",
            f"  backend      {decisions.backend}",
            f"  fingerprint  {self.fingerprint}",
        ]
        if self.size == 1:
            return "\n".join([*lines, "  each update  nothing is sent"])
        lines += [
            f"  at start-up  broadcast {_count(len(decisions.broadcast), 'variable')} from rank 0",
            f"  each update  average {_count(sum(map(len, self.buckets)), 'gradient')}, {total}, "
            f"in {_count(len(self.buckets), 'bucket')}",
        ]
        for number, bucket in enumerate(decisions.buckets):
            lines.append(
                f"    bucket {number:<3} {_size(bucket.nbytes):>10} {bucket.dtype:<8} "
                + _some(bucket.parameters)
            )
        for role in Role:
            if not role.is_replicated and (names := decisions.with_role(role)):
                lines.append(f"  stays local  {_some(names)} ({role.value})")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan {self.fingerprint} of rank {self.rank} of {self.size}>"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:,.1f} KiB"


def _some(names: tuple[str, ...]) -> str:
    hidden = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
