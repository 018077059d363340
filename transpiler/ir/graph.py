"""A program as plain data, the same for every IR.

A `Var` is a place in memory, not a value: an op that works in place has the same `Var` among its
inputs and its outputs, and program order says which value a reader sees.
"""

import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .own_ops import DECLARED, Effect, OwnOp

# Begins the name of a feed that is no part of the batch, such as a table of class weights.
SETTING = "paddle_collective.setting_"

_ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def slot_name(native: str) -> str:
    """One spelling for all IRs, such as "learningrate"."""
    return native.lower().replace("_", "").replace("@", "")


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]  # -1 where a size is known only at run time

    @property
    def is_float(self) -> bool:
        return self.dtype in _ITEM_BYTES

    @property
    def is_half(self) -> bool:
        return _ITEM_BYTES.get(self.dtype) == 2

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """For float types only."""
        return self.elements * _ITEM_BYTES[self.dtype]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Kind(enum.Enum):
    TEMPORARY = enum.auto()
    FEED = enum.auto()
    PARAMETER = enum.auto()
    STATE = enum.auto()  # lasts between steps, but is no parameter
    OURS = enum.auto()  # the handle, and state that we have added


@dataclass(slots=True, eq=False)
class Var:
    # Lets the adapter find this variable again, in the program or in a clone of it.
    address: Any
    kind: Kind = Kind.TEMPORARY
    name: str = ""  # temporaries have none
    trainable: bool = False
    distributed: bool = False
    sparse: bool = False  # holds only some rows of its type
    detached: bool = False  # a second tensor shows its memory, with no op to say so
    # The top-level ops that touch it, in order.
    writers: list["Op"] = field(default_factory=list)
    readers: list["Op"] = field(default_factory=list)

    def maker_before(self, index: int) -> "Op | None":
        return next((op for op in reversed(self.writers) if op.index < index), None)

    @property
    def persists(self) -> bool:
        return self.kind is Kind.PARAMETER or self.kind is Kind.STATE


@dataclass(slots=True, eq=False)
class Op:
    type: str  # Paddle's name in PIR, with no dialect and no underscore for "in place"
    index: int  # in `Graph.ops`; an op inside control flow has that of the op around it
    address: Any
    # Control flow lists here all that the ops inside it read and write outside it.
    inputs: list[Var]
    outputs: list[Var]
    body: tuple["Op", ...] = ()
    condition: Var | None = None  # of an `if`
    # An optimizer's op: each parameter with the gradient that it is given.
    updates: tuple[tuple[Var, Var], ...] = ()
    masters: tuple[Var, ...] = ()  # the float32 copies that it keeps of half-precision ones
    # BatchNorm's running mean and variance, or quantization's scales.
    statistics: tuple[Var, ...] = ()
    differentiates: Var | None = None  # of a legacy op that gives a loss its gradient of 1
    # May differ between ranks that give it the same inputs: random numbers, readers, Python code.
    varies: bool = False
    backward: bool = False  # part of the backward pass
    looks_up_rows: bool = False  # an embedding's gradient op, with a sparse result
    # Paddle's Adam, unless it is lazy, reads past the end of a sparse gradient that lacks the
    # table's last row, and updates by whatever it finds there. Its Momentum and RMSProp search the
    # rows as if they were sorted, which they are only if one came twice.
    needs_last_row: bool = False
    on_our_ring: bool = False  # one of Paddle's collectives, over all ranks

    @property
    def own(self) -> OwnOp | None:
        return DECLARED.get(self.type)

    @property
    def effect(self) -> Effect:
        return own.effect if (own := self.own) else Effect.COMPUTES

    @property
    def is_static_collective(self) -> bool:
        return self.type.startswith("pdc_static_")

    @property
    def sends_gradient(self) -> bool:
        return self.is_static_collective and self.backward

    def walk(self) -> Iterator["Op"]:
        yield self
        for inner in self.body:
            yield from inner.walk()


@dataclass
class Graph:
    ops: list[Op]
    variables: dict[str, Var]  # feeds, parameters and state
    # None for what is no dense tensor. Asking Paddle is slow, so this is done on demand.
    type_of: Callable[[Var], TensorType | None]
    # The variable behind one of Paddle's own objects, or None if it is not in this program.
    find: Callable[[Any], Var | None]
    # A top-level op's inputs by `slot_name`, and its attributes, which are slow to ask for. One
    # that may be given as a tensor is None unless its value is known.
    describe: Callable[[Op], tuple[dict[str, list[Var]], dict[str, Any]]]
    results: Callable[[Op], dict[str, list[Var]]]  # its outputs, in the same way

    @property
    def is_transpiled(self) -> bool:
        return any(
            op.on_our_ring or (op.own and not op.is_static_collective)
            for outer in self.ops
            for op in outer.walk()
        )

    def link(self) -> None:
        """Tell each variable which ops touch it."""
        for op in self.ops:
            for var in op.inputs:
                var.readers.append(op)
            for var in op.outputs:
                var.writers.append(op)
