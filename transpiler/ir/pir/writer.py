"""Carries out `Edits` on PIR programs."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import _C_ops, _pir_ops
from paddle.base.libpaddle import pir

from ..adapter import Program
from ..edits import Edits, Insertion, OpType
from ..graph import Op, Var
from .reader import DECLARATIONS, initialisers


def edit_startup(startup: Program, edits: Edits) -> None:
    ops = startup.global_block().ops
    setters = initialisers(ops)
    # Two programs may share a startup program, and all ranks must set them up in the same order.
    ours = [op for op in ops if op.name().startswith("custom_op.pdc_")]
    with _building(startup):
        after = ours[-1].result(0) if ours else None
        [handle] = _C_ops._run_custom_op(OpType.COMM_INIT.value, after, *edits.comm_init)
        handle.persistable = True
        # Not as a shadow output: each new executor would free that under the older ones.
        _pir_ops.set_parameter(handle, edits.handle)
        variables = [_initialised(setters[name], name, edits.handle) for name in edits.broadcast]
        if variables:
            token = _pir_ops.parameter(edits.handle)
            _append(OpType.BROADCAST, token, _pir_ops.builtin_combine(variables), 0)


def _initialised(setter: Any, name: str, handle: str) -> Any:
    """The scope's variable that an op of the startup program has just set."""
    if setter.name() != "builtin.set_parameter":
        return setter.operand_source(0)
    # The operand of set_parameter is not the scope's variable once that exists. And Paddle declares
    # only parameters that it has seen set, which for a program loaded from a file is just ours.
    value = _pir_ops.parameter(handle)
    value.get_defining_op().set_str_attr("parameter_name", name)
    value.set_type(setter.operand_source(0).type())
    return value


def edit_main(main: Program, edits: Edits) -> None:
    handle = _from_scope(main, edits.handle, _handle_type())
    with _building(main):
        writer = _MainWriter(main.global_block(), handle)
        for insertion in sorted(edits.insertions, key=lambda each: each.position):
            writer.insert(insertion)
        if edits.gated:
            writer.gate(edits.gated)


def broadcast_program(main: Program, handle: str, names: Sequence[str], root: int) -> Program:
    declared = {
        op.str_attr(DECLARATIONS[op.name()]): op.result(0)
        for op in main.global_block().ops
        if op.name() in DECLARATIONS
    }
    program = paddle.pir.Program()
    token = _from_scope(program, handle, _handle_type())
    variables = [_from_scope(program, name, declared[name].type()) for name in names]
    with _building(program):
        _append(OpType.BROADCAST, token, _pir_ops.builtin_combine(variables), root)
    return program


@contextmanager
def _building(program: Program) -> Iterator[None]:
    """Add ops without a record of Python's stack: it is slow, and would head each of our errors."""
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        with paddle.static.program_guard(program):
            yield
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


def _handle_type() -> Any:
    scratch = paddle.pir.Program()
    with _building(scratch):
        return paddle.static.data("handle", [1], "int64").type()


def _from_scope(program: Program, name: str, type_: Any) -> Any:
    """A variable of the scope that `paddle.static.save` and `load` do not see."""
    value = program.global_block().add_kwarg(name, type_)
    value.persistable = True
    return value


def _append(type_: OpType, token: Any, operand: Any, *attributes: Any) -> Any:
    """Add one of our ops, on a tensor or a vector of them, and return the token after it."""
    if not operand.is_combine():
        return _C_ops._run_custom_op(type_.value, token, operand, *attributes)[0]
    # Paddle's time is quadratic in the length of a vector, so build with one element and swap.
    token = _C_ops._run_custom_op(type_.value, token, [token], *attributes)[0]
    op = token.get_defining_op()
    placeholder = op.operand_source(1).get_defining_op()
    op.operand(1).set_source(operand)
    placeholder.erase()
    for vector in op.results()[1:]:
        # Readers keep the original values, so the split that Paddle adds has no use.
        for split in vector.all_used_ops():
            split.erase()
        vector.set_type(operand.type())
    return token


class _MainWriter:
    def __init__(self, block: Any, handle: Any) -> None:
        self._block = block
        self._ops = block.ops
        self._handle = self._token = handle
        # The executor prints every op at every step, so ops on the same tensors share a vector.
        self._vectors: dict[tuple[Var, ...], Any] = {}

    def insert(self, insertion: Insertion) -> None:
        tensors, before = insertion.tensors, insertion.before
        if before is None:
            pir.set_insertion_point_to_block_end(self._block)
        else:
            pir.set_insertion_point(self._ops[before.address])
        if isinstance(tensors, Var):
            operand = self._value(tensors, before)
        elif (operand := self._vectors.get(tensors)) is None:
            values = [self._value(var, before) for var in tensors]
            operand = self._vectors[tensors] = _pir_ops.builtin_combine(values)
        self._token = _append(insertion.type, self._token, operand, *insertion.attributes)

    def gate(self, gated: list[Op]) -> None:
        ops = [self._ops[op.address] for op in gated]
        pir.set_insertion_point(ops[-1])
        [due] = _C_ops._run_custom_op(OpType.UPDATE_IS_DUE.value, self._handle)
        if_op = pir.build_if_op(due)
        for branch in (if_op.true_block(), if_op.false_block()):
            with branch:
                pir.cf_yield([])
        end = if_op.true_block().back()
        for op in ops:
            _move_into_branch(op, end)
        if_op.update_output()

    def _value(self, var: Var, user: Op | None) -> Any:
        position, result = var.address
        if user and position > user.address:
            # Only a declaration can come this late, and it may stand anywhere.
            self._ops[position].move_before(self._ops[0])
        return self._ops[position].result(result)


def _move_into_branch(op: Any, end: Any) -> None:
    """Move an op, with those around it that the reader made no `Op` of."""
    operands = op.operands_source()
    for value in operands:
        source = value.get_defining_op() if value.initialized() else None
        if source is not None and source.name() == "builtin.combine":
            source.move_before(end)
    op.move_before(end)
    in_place = pir.get_op_inplace_info(op) if op.name().endswith("_") else {}
    for index, result in enumerate(op.results()):
        for user in result.all_used_ops():
            if user.name() in ("builtin.split", "pd_op.share_data_"):
                _move_into_branch(user, end)
        if index in in_place and not result.use_empty() and not result.is_combine():
            # The operand is the same memory, and may be visible from outside the branch.
            result.replace_all_uses_with(operands[in_place[index]])
