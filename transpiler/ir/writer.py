"""Adding ops to a program, in the same way for every IR."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol

from .graph import Op, TensorType, Var
from .own_ops import OwnOp

# The ring of Paddle's own collective ops, far from the numbers that Paddle gives its groups.
RING = 7000
COUNTER = TensorType("int64", (1,))
STEPS_KEY = "@STEPS"  # ends the name of our count of steps
# With no handle in the scope, Paddle stops before any op of ours can speak. So the name has to.
STATIC_HANDLE = (
    "paddle_collective.static (missing if the startup program has not run in this scope since the "
    "first static collective was added)"
)

Binary = Literal[
    "add",
    "subtract",
    "multiply",
    "divide",
    "remainder",
    "equal",
    "less_equal",
    "greater_than",
    "logical_and",
]


class Writer(Protocol):
    """Adds ops at one place in a program, at first its end. Ops added there keep their order.

    It takes the `Op`s and `Var`s that were read from that program, or from the one it is a clone
    of, and `Var`s that it has returned itself.
    """

    program: Any
    # Whether a custom op is given a variable's own tensor, and not a second one over its memory.
    ops_get_variables: bool
    # Whether the IR has ops that make the communicator of a device.
    has_device_init: bool

    def go_before(self, op: Op | None) -> None:
        """None stands for the end of the program."""

    def from_scope(self, name: str, type_: TensorType) -> Var:
        """A variable of the scope, which `paddle.static.save` and `load` do not see.

        In a startup program, one that its ops have set.
        """

    def uses(self, name: str) -> bool:
        """Whether a main program has been given this variable by `from_scope`."""

    def branch(self, condition: Var) -> AbstractContextManager[None]:
        """What is added or moved meanwhile runs only if the condition holds."""

    def move(self, ops: Sequence[Op]) -> None: ...

    def repeat(self, ops: Sequence[Op]) -> None:
        """Add copies of ops that work on the same lasting variables."""

    def zeros_instead_of(self, op: Op, type_: TensorType) -> Var:
        """Give the readers of an op's only result zeros, which may be changed in place."""

    def use_stored_statistics(self, batch_norm: Op) -> None: ...

    def serve_by(self, op: Op, name: str) -> None:
        """Let one of our ops call what its algorithm serves under another name."""

    def order_detached_reads(self) -> None:
        """Keep each reader of a lasting variable's detach() behind that variable's writers."""

    def remove(self, ops: Sequence[Op]) -> None:
        """The objects by which a user knows them stay valid. Nothing can be added afterwards."""

    # Only in a startup program.

    def drop_initialisers(self, names: Collection[str]) -> None: ...

    def create(self, name: str, type_: TensorType) -> None:
        """Put a variable of zeros in the scope, where `from_scope` then finds it."""

    def comm_init(self, type_: OwnOp, handle: str, **attributes: Any) -> None:
        """Put a handle in the scope, after all our earlier ops: programs may share a startup."""

    def device_init(self, library: str, rank: int, endpoints: Sequence[str]) -> None: ...

    # Our ops. Attributes go in the order of their registration.

    def custom(
        self, type_: OwnOp, handle: Var, tensors: Sequence[Var] | Var, **attributes: Any
    ) -> None: ...

    def compute(
        self, type_: OwnOp, inputs: Mapping[str, Var], made: Var, **attributes: Any
    ) -> None:
        """Make a temporary in the stead of an op that is then removed. `inputs` are by slot."""

    def copy_instead(self, source: Var, made: Var) -> None:
        """The same, for one that equals another."""

    def static_collective(
        self, type_: OwnOp, handle: Var, operand: Any, result: TensorType, **attributes: int
    ) -> Any:
        """From one of Paddle's own objects to another."""

    def order_static_gradient(self) -> None:
        """Keep later static collectives behind the gradient of one, which stands before."""

    def update_is_due(self, handle: Var, by_optimizer: bool) -> Var: ...

    def replace_rows(self, type_: OwnOp, handle: Var, ops: Sequence[Op], **attributes: Any) -> None:
        """Move the ops that make a sparse gradient here, behind one of ours that is given their
        ids and rows in turn. They get what that makes of them.
        """

    # Paddle's ops. Only `assign` changes its operands.

    def assign(self, source: Var, target: Var) -> None: ...

    def copy(self, source: Var) -> Var: ...

    def full(self, type_: TensorType, value: float) -> Var: ...

    def binary(self, operation: Binary, left: Var, right: Var) -> Var: ...

    def where(self, condition: Var, left: Var, right: Var) -> Var:
        """All have one shape."""

    def cast(self, tensor: Var, dtype: str) -> Var: ...

    def count_elements(self, tensor: Var) -> Var: ...

    def reshape(self, tensor: Var, shape: tuple[int, ...]) -> Var: ...

    def fuse(self, tensors: Sequence[Var]) -> Var:
        """Their elements, end to end."""

    def split(self, vector: Var, sizes: Sequence[int]) -> list[Var]: ...

    def all_reduce(self, tensor: Var) -> Var:
        """The sum over ranks."""

    def broadcast(self, tensor: Var, root: int) -> Var: ...

    def all_gather(self, vector: Var, ranks: int) -> Var: ...
