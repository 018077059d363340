from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from .graph import Graph, TensorType
from .own_ops import OwnOp
from .writer import Writer

Program = Any

NO_OPERAND = (
    "x must be a dense tensor of the default main program, not {}. Make the call under the same "
    "program_guard as x."
)
IN_CONTROL_FLOW = (
    "a static collective cannot stand inside cond or while_loop, where ranks may go different "
    "ways. Put it before or after."
)


class Adapter(Protocol):
    """All that the transpiler asks of one of Paddle's IRs."""

    def read(self, program: Program) -> Graph:
        """Describe a main program, in time that is linear in its size."""

    def initialised_by(self, startup: Program) -> set[str]:
        """The names of the variables that a startup program sets."""

    def zeroed_by(self, startup: Program) -> set[str]:
        """Those of them that it fills with zeros."""

    def replaces_variables(self, program: Program) -> bool:
        """Whether compiling it frees variables of the scope, and puts others in their place."""

    def has_op(self, program: Program, type_: OwnOp) -> bool: ...

    def digest(self, program: Program) -> int:
        """It changes with the program."""

    def feeds(self, main: Program) -> dict[str, Any]:
        """Paddle's own objects for them, by name."""

    def fetched(self, main: Program, entry: Any) -> Any:
        """Paddle's own object for an entry of a `fetch_list`, or None."""

    def type_of_operand(self, main: Program, value: Any) -> TensorType:
        """Check that an op on a user's value can be added at the end of the program."""

    def rebind(self, value: Any, other: Any) -> None:
        """Let one of Paddle's own objects stand for another from now on."""

    def new_program(self) -> Program: ...

    def load(self, path: Path) -> Program:
        """A main program that `paddle.static.save` has written."""

    def writing(self, program: Program) -> AbstractContextManager[Writer]: ...

    def follow_scheduler(self, main: Program, scope: Any, place: Any) -> None:
        """Prepare a run in a scope that is not the global one, if the rate has a scheduler."""
