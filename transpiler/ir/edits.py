"""Changes to a pair of programs as plain data, the same for every IR."""

import enum
import math
from dataclasses import dataclass, field
from typing import Any

from .graph import Op, Var


class OpType(str, enum.Enum):
    """The custom ops in csrc/paddle/ops.cc."""

    COMM_INIT = "pdc_comm_init"
    BROADCAST = "pdc_broadcast"
    BEGIN_STEP = "pdc_begin_step"
    ALL_REDUCE_START = "pdc_all_reduce_start"
    ALL_REDUCE_WAIT = "pdc_all_reduce_wait"
    END_STEP = "pdc_end_step"
    FENCE = "pdc_fence"
    UPDATE_IS_DUE = "pdc_update_is_due"


@dataclass(frozen=True)
class Insertion:
    before: Op | None  # None for the end of the program
    type: OpType
    tensors: tuple[Var, ...] | Var
    attributes: tuple[Any, ...] = ()

    @property
    def position(self) -> float:
        return self.before.index if self.before else math.inf


@dataclass
class Edits:
    handle: str  # the name of the handle in the scope
    # In the startup program: comm-init's attributes, in order, and the variables to broadcast.
    comm_init: tuple[Any, ...]
    broadcast: tuple[str, ...]
    # In the main program. Insertions at the same place keep their order.
    insertions: list[Insertion] = field(default_factory=list)
    gated: list[Op] = field(default_factory=list)  # to run only when an update is due
