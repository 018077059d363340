"""The table of all lasting tensors. Start-up, broadcasts, the drift check, join and checkpoints
all go by it.
"""

import enum
import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..analysis.roles import Role
from ..ir.graph import TensorType


class Placement(enum.Enum):
    REPLICATED = enum.auto()  # equal on all replicas, after every step
    AVERAGED = enum.auto()  # only after the steps that average it
    LOCAL = enum.auto()  # each replica has its own
    SHARDED = enum.auto()  # the same to all ranks, but each holds a part


class Resize(enum.Enum):
    """What a replica gets of state that is not replicated, from a checkpoint of more or fewer."""

    COPY = enum.auto()  # that of one old replica
    MEAN = enum.auto()  # the mean over the old ones
    RESET = enum.auto()  # its own, and if it had none what the startup program gives
    REFUSE = enum.auto()


_RESIZE = {Role.COUNTER: Resize.RESET, Role.DISTRIBUTED: Resize.REFUSE}


class Entry(NamedTuple):
    name: str  # in the scope
    type: TensorType
    role: Role
    placement: Placement
    on_resize: Resize
    key: str  # in a checkpoint
    source: str = ""  # for state that an algorithm has added, the parameter that it belongs to

    @classmethod
    def of_variable(cls, name: str, type_: TensorType, role: Role) -> "Entry":
        placement = Placement.REPLICATED if role.is_replicated else Placement.LOCAL
        return cls(name, type_, role, placement, _RESIZE.get(role, Resize.COPY), f"variable/{name}")


@dataclass(frozen=True)
class StateTable:
    entries: tuple[Entry, ...]
    # The variables that came after transpile(), and those of them that some ranks lack.
    gained: frozenset[str] = frozenset()
    unshared: frozenset[str] = frozenset()

    def changing(self, names: Collection[str], **fields: Any) -> "StateTable":
        chosen = set(names)
        entries = (
            each._replace(**fields) if each.name in chosen else each for each in self.entries
        )
        return replace(self, entries=tuple(entries))

    def adding(
        self,
        kind: str,
        parameters: Iterable[str],
        role: Role = Role.ADDED,
        placement: Placement = Placement.REPLICATED,
        on_resize: Resize = Resize.COPY,
    ) -> "StateTable":
        """A tensor of zeros beside each parameter. A `kind` of "sum" names it `PARAMETER@SUM`."""
        added = (
            Entry(
                f"{n}@{kind.upper()}", self.types[n], role, placement, on_resize, f"{kind}/{n}", n
            )
            for n in parameters
        )
        return replace(self, entries=(*self.entries, *added))

    @functools.cached_property
    def types(self) -> dict[str, TensorType]:
        return {each.name: each.type for each in self.entries}

    @property
    def variables(self) -> list[Entry]:
        """The program's own."""
        return [each for each in self.entries if not each.source]

    def where(self, is_wanted: Callable[[Entry], object]) -> tuple[str, ...]:
        """Of those with any elements."""
        return tuple(each.name for each in self.entries if is_wanted(each) and each.type.elements)

    def with_role(self, role: Role) -> tuple[str, ...]:
        return self.where(lambda each: each.role is role)

    def of_kind(self, kind: str) -> tuple[str, ...]:
        return self.where(lambda each: each.key.startswith(f"{kind}/"))

    def placed(self, placement: Placement) -> tuple[str, ...]:
        return tuple(each.name for each in self.entries if each.placement is placement)

    @functools.cached_property
    def averaged(self) -> tuple[str, ...]:
        return self.placed(Placement.AVERAGED)

    @property
    def broadcast(self) -> tuple[str, ...]:
        """The program's variables that all replicas start with alike."""
        return self.where(lambda e: e.role.is_broadcast and e.placement is not Placement.SHARDED)

    @property
    def trained_alike(self) -> tuple[str, ...]:
        return self.where(lambda e: e.role is Role.TRAINED and e.placement is Placement.REPLICATED)

    @property
    def watched(self) -> tuple[str, ...]:
        """What the drift check compares. Drift in the optimizer's state soon shows in these."""
        others = map(self.with_role, (Role.CONSTANT, Role.SYNCHRONISED, Role.SNAPSHOT))
        return sum(others, self.trained_alike)
