"""The adapter for legacy programs: Paddle 2.6, and 3.x with FLAGS_enable_pir_api=0."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from ..adapter import Program
from ..graph import Graph
from ..writer import Writer
from . import reader
from .datasets import guard_train_from_dataset
from .writer import LegacyWriter


class LegacyAdapter:
    def read(self, program: Program) -> Graph:
        return reader.read(program)

    def initialised_by(self, startup: Program) -> set[str]:
        return reader.initialised_by(startup)

    def new_program(self) -> Program:
        return paddle.base.framework.Program()

    @contextmanager
    def writing(self, program: Program) -> Iterator[Writer]:
        guard_train_from_dataset()
        yield LegacyWriter(program)
        # Otherwise an executor that has run the program may keep its old form.
        program.desc.cached_hash_str()

    def follow_scheduler(self, main: Program, scope: Any, place: Any) -> None:
        """The executor writes the rate to whichever scope it is given."""
