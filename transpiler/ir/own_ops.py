"""Our custom ops. Each is declared once, beside the algorithm that carries it out."""

import enum
import functools
from dataclasses import dataclass

from ...ops.loader import register_ops

PREFIX = "pdc_"


class Effect(enum.Enum):
    """What an op does to its tensors, as far as the verifier cares."""

    NONE = enum.auto()  # each stays as local or as replicated as it was
    COMPUTES = enum.auto()  # as any op: what it writes depends on all that it reads
    STARTS = enum.auto()  # the temporaries are on their way, and no op may use them
    COMPLETES = enum.auto()  # they have arrived, and are equal on all replicas
    UPDATES = enum.auto()  # completes those that are on their way, and then computes
    CONSUMES = enum.auto()  # the same, but leaves them with no mean
    MAKES_EQUAL = enum.auto()  # what it writes is the same on all replicas


@dataclass(frozen=True, eq=False)
class OwnOp:
    """It takes a list of tensors, and calls what the plan's C++ algorithm serves under its name."""

    name: str
    effect: Effect = Effect.NONE
    writes: bool = False  # in place; or else it only reads
    numbers: tuple[str, ...] = ()  # the names of up to two attributes
    # For an op that works only in some steps: those that rest then, and what to advise if the
    # program cannot do without them.
    instead_of: tuple["OwnOp", ...] = ()
    way_out: str = ""
    # What the algorithm serves in its place where only fused updates use its tensors afterwards.
    # Those then wait for the values by themselves.
    lazily: str = ""
    has_own_kernel: bool = False  # in csrc/paddle, with operands and attributes of its own

    def __post_init__(self) -> None:
        if DECLARED.setdefault(self.type, self) is not self:
            raise ValueError(f"another algorithm has an op named {self.name}. Choose another name.")

    @property
    def type(self) -> str:
        return PREFIX + self.name

    def attributes(self, *numbers: int) -> dict[str, str | int]:
        return {"op": self.name} | dict(zip(self.numbers, map(int, numbers), strict=True))


DECLARED: dict[str, OwnOp] = {}

_fixed = functools.partial(OwnOp, has_own_kernel=True)
COMM_INIT = _fixed("comm_init")
FENCE = _fixed("fence")
FUSED_UPDATE = _fixed("fused_update")
CONVOLUTION = _fixed("convolution")
BIAS_GRADIENT = _fixed("bias_sum")  # Paddle takes a name with "_grad" for a gradient op
UPDATE_IS_DUE = _fixed("update_is_due")
STATIC_INIT = _fixed("static_init")
STATIC_ORDER = _fixed("static_order", Effect.NONE)
STATIC_ALL_REDUCE = _fixed("static_all_reduce", Effect.MAKES_EQUAL)
STATIC_BROADCAST = _fixed("static_broadcast", Effect.MAKES_EQUAL)
STATIC_ALL_GATHER = _fixed("static_all_gather", Effect.MAKES_EQUAL)
STATIC_REDUCE_SCATTER = _fixed("static_reduce_scatter", Effect.COMPUTES)
STATIC_ALL_TO_ALL = _fixed("static_all_to_all", Effect.COMPUTES)
# In their place for a min, max or prod, which has no gradient.
NONLINEAR = {
    STATIC_ALL_REDUCE: _fixed("static_nonlinear_all_reduce", Effect.MAKES_EQUAL),
    STATIC_REDUCE_SCATTER: _fixed("static_nonlinear_reduce_scatter", Effect.COMPUTES),
}


@functools.cache
def load_ops() -> None:
    """Make them known to Paddle. Importing our package has declared them all."""
    register_ops(
        (op.type, op.writes, op.numbers) for op in DECLARED.values() if not op.has_own_kernel
    )
