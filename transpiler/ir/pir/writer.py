"""Carries out `Edits` on PIR programs."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import _C_ops, _pir_ops
from paddle.base.libpaddle import pir

from ..adapter import Program
from ..edits import Edits, Insertion, OpType
from ..graph import Op, Var
from .reader import DECLARATIONS, initialisers


def edit_startup(startup: Program, edits: Edits) -> Any:
    """Returns the type of the handle."""
    ops = startup.global_block().ops
    setters = initialisers(ops)
    # Two programs may share a startup program, and all ranks must set them up in the same order.
    ours = [op for op in ops if op.name().startswith("custom_op.pdc_")]
    with paddle.static.program_guard(startup):
        after = ours[-1].result(0) if ours else None
        [handle] = _C_ops._run_custom_op(OpType.COMM_INIT.value, after, *edits.comm_init)
        handle.persistable = True
        handle.get_defining_op().callstack = []
        # Not as a shadow output: each new executor would free that under the older ones.
        _pir_ops.set_parameter(handle, edits.handle)
        # The operand of set_parameter is not the scope's variable once that exists.
        variables = [
            _pir_ops.parameter(name)
            if setters[name].name() == "builtin.set_parameter"
            else setters[name].operand_source(0)
            for name in edits.broadcast
        ]
        if variables:
            _append(OpType.BROADCAST, _pir_ops.parameter(edits.handle), variables, 0)
    return handle.type()


def edit_main(main: Program, edits: Edits, handle_type: Any) -> None:
    with paddle.static.program_guard(main):
        writer = _MainWriter(main.global_block(), _from_scope(main, edits.handle, handle_type))
        for insertion in sorted(edits.insertions, key=lambda each: each.position):
            writer.insert(insertion)
        if edits.gated:
            writer.gate(edits.gated)


def broadcast_program(main: Program, handle: str, names: Sequence[str], root: int) -> Program:
    block = main.global_block()
    declared = {
        op.str_attr(DECLARATIONS[op.name()]): op.result(0)
        for op in block.ops
        if op.name() in DECLARATIONS
    }
    program = paddle.pir.Program()
    with paddle.static.program_guard(program):
        token = _from_scope(program, handle, block.kwargs()[handle].type())
        variables = [_from_scope(program, name, declared[name].type()) for name in names]
        _append(OpType.BROADCAST, token, variables, root)
    return program


def _from_scope(program: Program, name: str, type_: Any) -> Any:
    """A variable of the scope that `paddle.static.save` and `load` do not see."""
    value = program.global_block().add_kwarg(name, type_)
    value.persistable = True
    return value


def _append(type_: OpType, token: Any, tensors: Any, *attributes: Any) -> Any:
    op = _C_ops._run_custom_op(type_.value, token, tensors, *attributes)[0].get_defining_op()
    op.callstack = []  # Paddle would print transpile()'s own stack above each of our errors
    # Readers keep the original values, and the executor prints every op at every step: drop the
    # split that Paddle adds after a vector.
    for result in op.results()[1:]:
        for unused in result.all_used_ops():
            unused.erase()
    return op


class _MainWriter:
    def __init__(self, block: Any, handle: Any) -> None:
        self._block = block
        self._ops = block.ops
        self._token = handle
        self._vectors: dict[tuple[Var, ...], Any] = {}

    def insert(self, insertion: Insertion) -> None:
        if insertion.before is None:
            pir.set_insertion_point_to_block_end(self._block)
        else:
            pir.set_insertion_point(self._ops[insertion.before.address])
        if isinstance(insertion.tensors, Var):
            tensors = self._value(insertion.tensors, insertion.before)
        else:
            tensors = [self._value(var, insertion.before) for var in insertion.tensors]
        op = _append(insertion.type, self._token, tensors, *insertion.attributes)
        self._token = op.result(0)
        if not isinstance(insertion.tensors, Var):
            self._reuse_vector(op, insertion.tensors)

    def gate(self, gated: list[Op]) -> None:
        ops = [self._ops[op.address] for op in gated]
        pir.set_insertion_point(ops[-1])
        [due] = _C_ops._run_custom_op(OpType.UPDATE_IS_DUE.value, self._token)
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

    def _reuse_vector(self, op: Any, variables: tuple[Var, ...]) -> None:
        made = op.operand_source(1)
        known = self._vectors.setdefault(variables, made)
        if not known.is_same(made):
            op.operand(1).set_source(known)
            made.get_defining_op().erase()


def _move_into_branch(op: Any, end: Any) -> None:
    """Move an op with the ops that pack its operands and unpack its results."""
    operands = op.operands_source()
    for value in operands:
        if value.initialized() and value.is_combine():
            value.get_defining_op().move_before(end)
    op.move_before(end)
    in_place = pir.get_op_inplace_info(op) if op.name().endswith("_") else {}
    for index, result in enumerate(op.results()):
        users = result.all_used_ops()
        if users and users[0].name() == "builtin.split":
            users[0].move_before(end)
        elif users and index in in_place:
            # The operand is the same memory, and can be seen from outside the branch.
            result.replace_all_uses_with(operands[in_place[index]])
