"""The adapter for legacy programs: Paddle 2.6, and 3.x with FLAGS_enable_pir_api=0."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle

from ...errors import TranspileError
from ..adapter import IN_CONTROL_FLOW, NO_OPERAND, Program
from ..graph import Graph, TensorType
from ..own_ops import OwnOp
from ..writer import Writer
from . import reader
from .writer import LegacyWriter


class LegacyAdapter:
    def read(self, program: Program) -> Graph:
        return reader.read(program)

    def initialised_by(self, startup: Program) -> set[str]:
        return reader.initialised_by(startup)

    def zeroed_by(self, startup: Program) -> set[str]:
        last = {name: op for op in startup.global_block().ops for name in op.output_arg_names}
        return {
            name for name, op in last.items() if op.type == "fill_constant" and not op.attr("value")
        }

    def replaces_variables(self, program: Program) -> bool:
        return False

    def has_op(self, program: Program, type_: OwnOp) -> bool:
        return any(op.type == type_.type for op in program.global_block().ops)

    def digest(self, program: Program) -> int:
        # Paddle's own hash misses what has changed before a flush, as by paddle.static.save.
        return hash(program.desc.serialize_to_string())

    def feeds(self, main: Program) -> dict[str, Any]:
        variables = main.global_block().vars
        return {name: var for name, var in variables.items() if var.is_data and not var.persistable}

    def fetched(self, main: Program, entry: Any) -> Any:
        name = getattr(entry, "name", entry)
        return main.global_block().vars.get(name) if isinstance(name, str) else None

    def type_of_operand(self, main: Program, value: Any) -> TensorType:
        if main.current_block_idx != 0:
            raise TranspileError(IN_CONTROL_FLOW)
        if not isinstance(value, paddle.base.framework.Variable):
            raise TranspileError(NO_OPERAND.format(type(value).__name__))
        if value.type == reader.VarType.SELECTED_ROWS:
            raise TranspileError("x is sparse. Build its embedding with sparse=False.")
        if value.type != reader.DENSE or value.block is not main.global_block():
            raise TranspileError(NO_OPERAND.format("this one"))
        return reader.type_of_variable(value)

    def rebind(self, value: Any, other: Any) -> None:
        value.block.vars[value.name] = copy.copy(value)
        vars(value).update(vars(other))

    def new_program(self) -> Program:
        return paddle.base.framework.Program()

    def load(self, path: Path) -> Program:
        return paddle.static.deserialize_program(path.read_bytes())

    @contextmanager
    def writing(self, program: Program) -> Iterator[Writer]:
        yield LegacyWriter(program)
        # Otherwise an executor that has run the program may keep its old form.
        program.desc.cached_hash_str()

    def follow_scheduler(self, main: Program, scope: Any, place: Any) -> None:
        """The executor writes the rate to whichever scope it is given."""
