"""The adapter for PIR, Paddle's default IR since 3.0."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ...errors import TranspileError
from ..adapter import IN_CONTROL_FLOW, NO_OPERAND, Program
from ..graph import Graph, TensorType
from ..own_ops import OwnOp
from ..writer import Writer
from . import reader, writer


class PirAdapter:
    def read(self, program: Program) -> Graph:
        return reader.read(program)

    def initialised_by(self, startup: Program) -> set[str]:
        return set(reader.initialisers(startup.global_block().ops))

    def zeroed_by(self, startup: Program) -> set[str]:
        setters = reader.initialisers(startup.global_block().ops)
        sources = ((name, op.operand_source(0).get_defining_op()) for name, op in setters.items())
        return {
            name for name, op in sources if op.name() == "pd_op.full" and not op.attrs()["value"]
        }

    def replaces_variables(self, program: Program) -> bool:
        ops = program.global_block().ops
        return any(op.name() == "builtin.shadow_output" for op in ops) and not self.feeds(program)

    def has_op(self, program: Program, type_: OwnOp) -> bool:
        return any(op.name() == f"custom_op.{type_.type}" for op in program.global_block().ops)

    def digest(self, program: Program) -> int:
        return hash(str(program))

    def feeds(self, main: Program) -> dict[str, Any]:
        values = (op.result(0) for op in main.global_block().ops if op.name() == "pd_op.data")
        return {value.name: value for value in values if not value.persistable}

    def fetched(self, main: Program, entry: Any) -> Any:
        return entry if isinstance(entry, paddle.pir.Value) else None

    def type_of_operand(self, main: Program, value: Any) -> TensorType:
        block = main.global_block()
        if paddle.base.libpaddle.pir.get_current_insertion_point().block() != block:
            raise TranspileError(IN_CONTROL_FLOW)
        if not isinstance(value, paddle.pir.Value):
            raise TranspileError(NO_OPERAND.format(type(value).__name__))
        type_ = reader.type_of_value(value)
        if type_ is None or value.block != block:
            raise TranspileError(NO_OPERAND.format("this one"))
        return type_

    def rebind(self, value: Any, other: Any) -> None:
        value.value_assign(other)

    def new_program(self) -> Program:
        return paddle.pir.Program()

    def load(self, path: Path) -> Program:
        program = self.new_program()
        paddle.base.core.deserialize_pir_program(str(path), program)
        return program

    def writing(self, program: Program) -> AbstractContextManager[Writer]:
        return writer.writing(program)

    def follow_scheduler(self, main: Program, scope: Any, place: Any) -> None:
        if not hasattr(main, "lr_scheduler"):
            return
        # The executor writes the rate to the global scope, and raises if it is not there.
        paddle.static.global_scope().var(main.lr_name).get_tensor()
        rate = scope.find_var(main.lr_name).get_tensor()
        rate.set(np.full_like(np.array(rate), main.lr_scheduler()), place)
