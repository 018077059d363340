"""Turns a PIR program into a `Graph`.

PIR's declarations and its packing of tensors into vectors do no work, so they become no `Op`.
The address of an op is its position in the block, and that of a variable (position, result).
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import paddle
from paddle.base.libpaddle import pir

from ..adapter import Program
from ..graph import Graph, Kind, Op, TensorType, Var, slot_name
from ..paddle_ops import COLLECTIVES, RANGE_TRACKERS, VARYING
from ..writer import RING

# The attribute that holds the variable's name, for ops that declare one and ops that set one.
_DECLARATIONS = {"builtin.parameter": "parameter_name", "pd_op.data": "name", "pd_op.feed": "name"}
_SETTERS = {"builtin.set_parameter": "parameter_name", "builtin.shadow_output": "output_name"}
_STATISTICS = frozenset({"mean", "variance", "in_scale", "in_accum", "in_state"})


class _Signature(NamedTuple):
    """What is the same for all ops of one name."""

    type: str
    in_place: dict[int, int]  # from result to operand
    update: tuple[int, int] | None  # the operands that are the parameter and the gradient
    master: int | None  # and the parameter's float32 copy
    varies: bool


def read(program: Program) -> Graph:
    return _Reader(program).graph


def initialisers(ops: Iterable[Any]) -> dict[str, Any]:
    """For each variable that the ops set, the last op that does."""
    return {op.str_attr(_SETTERS[op.name()]): op for op in ops if op.name() in _SETTERS}


def type_of_value(value: Any) -> TensorType | None:
    if not value.initialized() or not value.is_dense_tensor_type():
        return None
    return TensorType(value.dtype.name.lower(), tuple(value.shape))


def _signature(op: Any) -> _Signature:
    name = op.name()
    type_ = name.partition(".")[2].removesuffix("_")
    # Paddle lists views among the in-place results of other ops, but those write nothing.
    in_place = pir.get_op_inplace_info(op) if name.endswith("_") else {}
    operands = op.get_input_names() if in_place else []
    update = None
    if "param" in operands and "grad" in operands:
        update = operands.index("param"), operands.index("grad")
    master = operands.index("master_param") if "master_param" in operands else None
    return _Signature(type_, in_place, update, master, type_ in VARYING or op.has_attr("seed"))


class _Reader:
    def __init__(self, program: Program) -> None:
        self._program = program  # its ops and values do not keep it alive
        block = program.global_block()
        self._native = block.ops
        self._signatures: dict[str, _Signature] = {}
        # By the hash of a value. A vector stands for several variables.
        self._vars: dict[int, list[Var]] = {
            value.hash(): [Var(name, Kind.OURS, name)] for name, value in block.kwargs().items()
        }
        type_of, describe = functools.cache(self._type_of), functools.cache(self._describe)
        self.graph = Graph([], {}, type_of, self._find, describe, self._results)
        for position, native in enumerate(self._native):
            if op := self._read(native, position):
                self.graph.ops.append(op)
        self.graph.link()

    def _type_of(self, var: Var) -> TensorType | None:
        if not isinstance(var.address, tuple):
            return None
        return type_of_value(self._native[var.address[0]].result(var.address[1]))

    def _find(self, value: Any) -> Var | None:
        found = self._vars.get(value.hash(), []) if isinstance(value, paddle.pir.Value) else []
        return found[0] if len(found) == 1 else None

    def _describe(self, op: Op) -> tuple[dict[str, list[Var]], dict[str, Any]]:
        native = self._native[op.address]
        slots, settings = {}, native.attrs()
        for name, value in zip(native.get_input_names(), native.operands_source(), strict=True):
            slots[slot_name(name)] = self._vars.get(value.hash(), [])
            source = value.get_defining_op() if value.initialized() else None
            if source is not None and source.name() in ("pd_op.full", "pd_op.full_int_array"):
                settings[name] = source.attrs()["value"]
        return slots, settings

    def _results(self, op: Op) -> dict[str, list[Var]]:
        native = self._native[op.address]
        results = zip(native.get_output_names(), native.results(), strict=True)
        return {slot_name(name): self._vars[v.hash()] for name, v in results if type_of_value(v)}

    def _read(self, native: Any, position: int | None) -> Op | None:
        """`position` is None inside control flow, where nothing needs to be found again."""
        name = native.name()
        if name in _DECLARATIONS:
            self._declare(native, name, position)
            return None
        operands = [self._vars.get(value.hash(), []) for value in native.operands_source()]
        inputs = [var for operand in operands for var in operand]
        # The second is detach(), which counts as in place but writes nothing.
        if name in ("builtin.combine", "pd_op.share_data_"):
            self._vars[native.result(0).hash()] = inputs
            for var in inputs if name != "builtin.combine" else ():
                var.detached = True
            return None
        if name == "builtin.split" and self._split(native, position, operands[0]):
            return None

        if name not in self._signatures:
            self._signatures[name] = _signature(native)
        signature = self._signatures[name]
        op = Op(signature.type, len(self.graph.ops), position, inputs, [], varies=signature.varies)
        for index, result in enumerate(native.results()):
            if index in signature.in_place:
                results = operands[signature.in_place[index]]
            else:
                results = [_new_var(position, index)]
            self._vars[result.hash()] = results
            op.outputs += results
        # Where Paddle has decomposed a gradient op, the parts remember it.
        whole = native.str_attr("comp_op_name") if native.has_attr("comp_op_name") else ""
        op.backward = op.type.endswith("_grad") or whole.removesuffix("_").endswith("_grad")
        self._last_op = op

        if signature.update:
            parameters, gradients = (operands[index] for index in signature.update)
            op.updates = tuple(zip(parameters, gradients, strict=True))
            op.masters = () if signature.master is None else tuple(operands[signature.master])
        elif op.type in COLLECTIVES:
            op.on_our_ring = native.int_attr("ring_id") == RING
        elif ("batch_norm" in name or op.type in RANGE_TRACKERS) and not op.backward:
            slots = zip(native.get_input_names(), operands, strict=False)
            op.statistics = tuple(v for slot, vs in slots if slot in _STATISTICS for v in vs)
        elif name in _SETTERS:
            target = self.graph.variables.get(native.str_attr(_SETTERS[name]))
            op.outputs += [target] if target else []
        elif native.num_regions():
            self._read_body(native, op)
        return op

    def _declare(self, native: Any, op_name: str, position: int | None) -> None:
        value, name = native.result(0), native.str_attr(_DECLARATIONS[op_name])
        if op_name == "builtin.parameter":
            kind = Kind.PARAMETER
        else:
            kind = Kind.STATE if value.persistable else Kind.FEED
        address = None if position is None else (position, 0)
        var = self.graph.variables.setdefault(name, Var(address, kind, name))
        var.trainable |= kind is Kind.PARAMETER and value.trainable and not value.stop_gradient
        var.distributed |= value.is_distributed
        self._vars[value.hash()] = [var]

    def _split(self, native: Any, position: int | None, vector: list[Var]) -> bool:
        """Let the parts of a vector stand in for it, if it is known what they are."""
        results = native.results()
        source = native.operand_source(0).get_defining_op()
        if source is None:
            return False
        signature = self._signatures.get(source.name())
        if signature and native.operand_source(0).index() not in signature.in_place:
            # A new vector: the op that made it made its parts.
            if vector[0] not in self._last_op.outputs:
                return False
            self._last_op.outputs.remove(vector[0])
            vector[:] = [_new_var(position, index) for index in range(len(results))]
            self._last_op.outputs += vector
        for result, var in zip(results, vector, strict=True):
            self._vars[result.hash()] = [var]
        return True

    def _read_body(self, native: Any, op: Op) -> None:
        # A loop's own variables are unknown here, but then the loop as a whole is what counts.
        if op.type == "if" and op.inputs:
            op.condition = op.inputs[0]
        inner = (self._read(each, None) for block in native.blocks() for each in block.ops)
        op.body = tuple(each for each in inner if each)
        op.inputs += _outside(var for each in op.body for var in each.inputs)
        op.outputs += _outside(var for each in op.body for var in each.outputs)
        op.varies = any(each.varies for each in op.body)
        op.backward = any(each.backward for each in op.body)
        self._last_op = op


def _new_var(position: int | None, result: int) -> Var:
    return Var(None if position is None else (position, result))


def _outside(variables: Iterable[Var]) -> Iterable[Var]:
    """Those that exist outside all control flow, once each."""
    return dict.fromkeys(var for var in variables if var.address is not None or var.name)
