from contextlib import AbstractContextManager
from typing import Any, Protocol

from .graph import Graph
from .writer import Writer

Program = Any


class Adapter(Protocol):
    """All that the transpiler asks of one of Paddle's IRs."""

    def read(self, program: Program) -> Graph:
        """Describe a main program, in time that is linear in its size."""

    def initialised_by(self, startup: Program) -> set[str]:
        """The names of the variables that a startup program sets."""

    def new_program(self) -> Program: ...

    def writing(self, program: Program) -> AbstractContextManager[Writer]: ...

    def follow_scheduler(self, main: Program, scope: Any, place: Any) -> None:
        """Prepare a run in a scope that is not the global one, if the rate has a scheduler."""
