from collections.abc import Sequence
from typing import Any, Protocol

from .edits import Edits
from .graph import Graph

Program = Any


class Adapter(Protocol):
    """All that the transpiler asks of one of Paddle's IRs."""

    def read(self, program: Program) -> Graph:
        """Describe a main program, in time that is linear in its size."""

    def initialised_by(self, startup: Program) -> set[str]:
        """The names of the variables that a startup program sets."""

    def clone(self, program: Program) -> Program: ...

    def edit_startup(self, startup: Program, edits: Edits) -> None: ...

    def edit_main(self, main: Program, edits: Edits) -> None:
        """Change the program that was read, or a clone of it."""

    def broadcast_program(
        self, main: Program, handle: str, names: Sequence[str], root: int
    ) -> Program:
        """A program that broadcasts some variables of a transpiled one."""
