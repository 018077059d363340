"""The adapter for PIR, Paddle's default IR since 3.0."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import paddle

from ..adapter import Program
from ..graph import Graph
from ..writer import Writer
from . import reader, writer


class PirAdapter:
    def read(self, program: Program) -> Graph:
        return reader.read(program)

    def initialised_by(self, startup: Program) -> set[str]:
        return set(reader.initialisers(startup.global_block().ops))

    def new_program(self) -> Program:
        return paddle.pir.Program()

    def writing(self, program: Program) -> AbstractContextManager[Writer]:
        return writer.writing(program)

    def follow_scheduler(self, main: Program, scope: Any, place: Any) -> None:
        if not hasattr(main, "lr_scheduler"):
            return
        # The executor writes the rate to the global scope, and raises if it is not there.
        paddle.static.global_scope().var(main.lr_name).get_tensor()
        rate = scope.find_var(main.lr_name).get_tensor()
        rate.set(np.full_like(np.array(rate), main.lr_scheduler()), place)
