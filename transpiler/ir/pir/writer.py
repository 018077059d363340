"""The `Writer` for PIR programs. The address of a variable that it makes is its value."""

import functools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import _C_ops, _pir_ops
from paddle.base.libpaddle import pir

from ..adapter import Program
from ..graph import Op, TensorType, Var
from ..own_ops import STATIC_ORDER, UPDATE_IS_DUE, OwnOp
from ..writer import COUNTER, RING, STATIC_HANDLE, Binary
from .reader import initialisers

_DETACH = "pd_op.share_data_"


@contextmanager
def writing(program: Program) -> Iterator["PirWriter"]:
    """Add ops without a record of Python's stack: it is slow, and would head each of our errors."""
    limit = getattr(sys, "tracebacklimit", None)
    sys.tracebacklimit = 0
    try:
        with paddle.static.program_guard(program):
            yield PirWriter(program)
    finally:
        del sys.tracebacklimit
        if limit is not None:
            sys.tracebacklimit = limit


class PirWriter:
    ops_get_variables = True
    has_device_init = False

    def __init__(self, program: Program) -> None:
        self.program = program
        self._block = program.global_block()
        self._ops = self._block.ops
        self._from_scope = {name: Var(value) for name, value in self._block.kwargs().items()}
        self._handle: str | None = None  # one that this program sets
        # The executor prints every op at every step, so ops on the same tensors share a vector.
        self._vectors: dict[tuple[Var, ...], tuple[int, Any]] = {}  # each with its position
        self._successors: dict[Var, Any] = {}  # of the results of ops that are to be removed
        self.go_before(None)

    def go_before(self, op: Op | None) -> None:
        self._position = len(self._ops) if op is None else op.address
        self._aim(None if op is None else self._ops[op.address])

    def _aim(self, before: Any) -> None:
        self._before = before
        if before is None:
            pir.set_insertion_point_to_block_end(self._block)
        else:
            pir.set_insertion_point(before)

    def _value(self, var: Var) -> Any:
        if not isinstance(var.address, tuple):
            return var.address
        if var in self._successors:
            return self._successors[var]
        position, result = var.address
        if position > self._position:
            # Only a declaration can come this late, and it may stand anywhere.
            self._ops[position].move_before(self._ops[0])
        return self._ops[position].result(result)

    @functools.cached_property
    def _setters(self) -> dict[str, Any]:
        return initialisers(self._ops)

    def from_scope(self, name: str, type_: TensorType) -> Var:
        if name not in self._from_scope:
            if name in self._setters:
                value = self._initialised(self._setters[name], name)
            else:
                value = self._block.add_kwarg(name, _pir_type(type_))
                value.persistable = value.stop_gradient = True
                self._aim(self._before)
            self._from_scope[name] = Var(value)
        return self._from_scope[name]

    def uses(self, name: str) -> bool:
        return name in self._from_scope

    def _initialised(self, setter: Any, name: str) -> Any:
        if setter.name() != "builtin.set_parameter":
            return setter.operand_source(0)
        # The operand of set_parameter is not the scope's variable once that exists. And Paddle
        # declares only parameters that it has seen set, which in a loaded program is just ours.
        value = _pir_ops.parameter(self._handle or name)
        value.get_defining_op().set_str_attr("parameter_name", name)
        value.set_type(setter.operand_source(0).type())
        return value

    @contextmanager
    def branch(self, condition: Var) -> Iterator[None]:
        outside = self._before
        if_op = pir.build_if_op(self._value(condition))
        for block in (if_op.true_block(), if_op.false_block()):
            with block:
                pir.cf_yield([])
        self._aim(if_op.true_block().back())
        yield
        if_op.update_output()
        self._aim(outside)

    def move(self, ops: Sequence[Op]) -> None:
        for op in self._with_companions(ops):
            op.move_before(self._before)
            _bypass_results_in_place(op)

    def zeros_instead_of(self, op: Op, type_: TensorType) -> Var:
        zeros = self.full(type_, 0)
        self._ops[op.address].result(0).replace_all_uses_with(zeros.address)
        return zeros

    def use_stored_statistics(self, batch_norm: Op) -> None:
        self._ops[batch_norm.address].set_bool_attr("use_global_stats", True)

    def serve_by(self, op: Op, name: str) -> None:
        self._ops[op.address].set_str_attr("op", name)

    def order_detached_reads(self) -> None:
        # To the executor it is another variable, which depends only on where it was detached.
        for op in self._ops:
            if op.name() != _DETACH:
                continue
            lasting = op.operand_source(0)
            while (source := _source(lasting)) is not None and source.name() == _DETACH:
                lasting = source.operand_source(0)
            alias = op.result(0)
            for reader in alias.all_used_ops() if lasting.persistable else ():
                self._aim(reader)
                for operand in reader.operands():
                    if operand.source().is_same(alias):
                        operand.set_source(_C_ops.share_data_(lasting))

    def remove(self, ops: Sequence[Op]) -> None:
        natives = [self._ops[op.address] for op in ops]
        sources = (_source(value) for op in natives for value in op.operands_source())
        vectors = [op for op in sources if op is not None and op.name() == "builtin.combine"]
        self._retire([*natives, *vectors])

    def drop_initialisers(self, names: Collection[str]) -> None:
        setters = [self._setters.pop(name) for name in names if name in self._setters]
        values = [op.operand_source(0) for op in setters]
        self._retire(setters)
        self._retire(_source(value) for value in values if value.use_empty())

    def _retire(self, ops: Iterable[Any]) -> None:
        """An op that is erased crashes Python when it is printed, and minimize() returns some."""
        retired = paddle.pir.Program()
        with writing(retired) as writer:
            end = writer.full(COUNTER, 0).address.get_defining_op()
        self.program._retired = [*getattr(self.program, "_retired", ()), retired]
        for op in ops:
            _bypass_results_in_place(op)
            op.move_before(end)
            for operand in op.operands():
                operand.set_source(pir.fake_value())
        self._aim(None)

    def repeat(self, ops: Sequence[Op]) -> None:
        copies = pir.IrMapping()
        for op in list(self._with_companions(ops)):
            for value in op.operands_source():
                if value.initialized() and not copies.has(value):
                    copies.add(value, value)
            op.clone(copies, pir.CloneOptions(False, True, False))

    def _with_companions(self, ops: Sequence[Op]) -> Iterator[Any]:
        for op in ops:
            yield from _with_companions(self._ops[op.address])

    def create(self, name: str, type_: TensorType) -> None:
        self._set(name, self.full(type_, 0).address)

    def _set(self, name: str, value: Any) -> None:
        value.persistable = True
        # Not as a shadow output: each new executor would free that under the older ones.
        _pir_ops.set_parameter(value, name)
        self._from_scope[name] = Var(_pir_ops.parameter(name))

    def comm_init(self, type_: OwnOp, handle: str, **attributes: Any) -> None:
        ours = [op for op in self._ops if op.name().startswith("custom_op.pdc_")]
        after = ours[-1].result(0) if ours else None
        [value] = _C_ops._run_custom_op(type_.type, after, *attributes.values())
        self._set(handle, value)
        self._handle = handle

    def device_init(self, library: str, rank: int, endpoints: Sequence[str]) -> None:
        raise NotImplementedError("PIR has no op that makes a communicator")

    def custom(
        self, type_: OwnOp, handle: Var, tensors: Sequence[Var] | Var, **attributes: Any
    ) -> None:
        token = handle.address
        if isinstance(tensors, Var):
            _C_ops._run_custom_op(type_.type, token, self._value(tensors), *attributes.values())
            return
        key = tuple(tensors)
        if key not in self._vectors or self._vectors[key][0] > self._position:
            values = list(map(self._value, tensors))
            self._vectors[key] = self._position, _pir_ops.builtin_combine(values)
        vector = self._vectors[key][1]
        # Paddle's time is quadratic in the length of a vector, so build with one element and swap.
        results = _C_ops._run_custom_op(type_.type, token, [token], *attributes.values())
        op = results[0].get_defining_op()
        placeholder = op.operand_source(1).get_defining_op()
        op.operand(1).set_source(vector)
        placeholder.erase()
        for result in op.results()[1:]:
            # Readers keep the original values, so the split that Paddle adds has no use.
            for split in result.all_used_ops():
                split.erase()
            result.set_type(vector.type())

    def compute(
        self, type_: OwnOp, inputs: Mapping[str, Var], made: Var, **attributes: Any
    ) -> None:
        operands = map(self._value, inputs.values())
        [value] = _C_ops._run_custom_op(type_.type, *operands, *attributes.values())
        self._succeed(made, value)

    def copy_instead(self, source: Var, made: Var) -> None:
        self._succeed(made, self.copy(source).address)

    def _succeed(self, made: Var, value: Any) -> None:
        old = self._value(made)
        value.set_type(old.type())
        old.replace_all_uses_with(value)
        self._successors[made] = value

    def static_collective(
        self, type_: OwnOp, handle: Var, operand: Any, result: TensorType, **attributes: int
    ) -> Any:
        token, value = _C_ops._run_custom_op(
            type_.type, handle.address, operand, *attributes.values()
        )
        token.stop_gradient, value.stop_gradient = True, operand.stop_gradient
        return value

    def order_static_gradient(self) -> None:
        _C_ops._run_custom_op(STATIC_ORDER.type, self._from_scope[STATIC_HANDLE].address)

    def update_is_due(self, handle: Var, by_optimizer: bool) -> Var:
        [due] = _C_ops._run_custom_op(UPDATE_IS_DUE.type, handle.address, by_optimizer)
        return Var(due)

    def replace_rows(self, type_: OwnOp, handle: Var, ops: Sequence[Op], **attributes: Any) -> None:
        raise NotImplementedError("the reader finds no sparse gradients in PIR")

    def assign(self, source: Var, target: Var) -> None:
        _C_ops.assign_out_(self._value(source), self._value(target))

    def copy(self, source: Var) -> Var:
        return Var(_C_ops.assign(self._value(source)))

    def full(self, type_: TensorType, value: float) -> Var:
        place = paddle.base.core.Place()  # the executor's
        return Var(_C_ops.full(list(type_.shape), value, _dtype(type_.dtype), place))

    def binary(self, operation: Binary, left: Var, right: Var) -> Var:
        return Var(getattr(_C_ops, operation)(self._value(left), self._value(right)))

    def where(self, condition: Var, left: Var, right: Var) -> Var:
        return Var(_C_ops.where(*map(self._value, (condition, left, right))))

    def cast(self, tensor: Var, dtype: str) -> Var:
        return Var(_C_ops.cast(self._value(tensor), _dtype(dtype)))

    def count_elements(self, tensor: Var) -> Var:
        return Var(_C_ops.numel(self._value(tensor)))

    def reshape(self, tensor: Var, shape: tuple[int, ...]) -> Var:
        return Var(_C_ops.reshape(self._value(tensor), list(shape)))

    def fuse(self, tensors: Sequence[Var]) -> Var:
        values = list(map(self._value, tensors))
        copy_without_gaps: Any = (True, False, False, 0.0, False, -1, -1, [], [])
        _, fused = _C_ops.coalesce_tensor(values, values[0].dtype, *copy_without_gaps)
        fused.set_type(pir.create_shaped_type(values[0].type(), [-1]))  # Paddle leaves it unset
        return Var(fused)

    def split(self, vector: Var, sizes: Sequence[int]) -> list[Var]:
        return [Var(part) for part in _C_ops.split(self._value(vector), list(sizes), 0)]

    def all_reduce(self, tensor: Var) -> Var:
        return Var(_C_ops.all_reduce(self._value(tensor), RING, paddle.distributed.ReduceOp.SUM))

    def broadcast(self, tensor: Var, root: int) -> Var:
        return Var(_C_ops.broadcast(self._value(tensor), RING, root))

    def all_gather(self, vector: Var, ranks: int) -> Var:
        return Var(_C_ops.all_gather(self._value(vector), RING, ranks))


def _dtype(name: str) -> Any:
    return getattr(paddle.base.core.DataType, name.upper())


@functools.cache
def _pir_type(type_: TensorType) -> Any:
    scratch = paddle.pir.Program()
    with writing(scratch) as writer:
        return writer.full(type_, 0).address.type()


def _source(value: Any) -> Any:
    return value.get_defining_op() if value.initialized() else None


def _bypass_results_in_place(op: Any) -> None:
    """The operand is the same memory, and is visible from wherever the op goes."""
    in_place = pir.get_op_inplace_info(op) if op.name().endswith("_") else {}
    for index, operand in in_place.items():
        result = op.result(index)
        if not result.use_empty() and not result.is_combine():
            result.replace_all_uses_with(op.operand_source(operand))


def _with_companions(op: Any) -> Iterator[Any]:
    """An op, with those around it that the reader made no `Op` of."""
    for source in map(_source, op.operands_source()):
        if source is not None and source.name() == "builtin.combine":
            yield source
    users = [user for result in op.results() for user in result.all_used_ops()]
    yield op
    for user in users:
        if user.name() in ("builtin.split", _DETACH):
            yield from _with_companions(user)
