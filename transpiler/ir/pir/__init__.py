"""The adapter for PIR, Paddle's default IR since 3.0."""

from collections.abc import Sequence

from ..adapter import Program
from ..edits import Edits
from ..graph import Graph
from . import reader, writer


class PirAdapter:
    def read(self, program: Program) -> Graph:
        return reader.read(program)

    def initialised_by(self, startup: Program) -> set[str]:
        return set(reader.initialisers(startup.global_block().ops))

    def clone(self, program: Program) -> Program:
        return program.clone()

    def edit_startup(self, startup: Program, edits: Edits) -> None:
        writer.edit_startup(startup, edits)

    def edit_main(self, main: Program, edits: Edits) -> None:
        writer.edit_main(main, edits)

    def broadcast_program(
        self, main: Program, handle: str, names: Sequence[str], root: int
    ) -> Program:
        return writer.broadcast_program(main, handle, names, root)
