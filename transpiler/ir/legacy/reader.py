"""Turns a legacy program into a `Graph`.

The address of an op is its position in the block, and that of a variable its name.
"""

import functools
import re
from typing import Any

import paddle
from paddle.base import core

from ..adapter import Program
from ..graph import Graph, Kind, Op, TensorType, Var, slot_name
from ..paddle_ops import COLLECTIVES, RANGE_TRACKERS, VARYING
from ..writer import RING

VarType = core.VarDesc.VarType
# Paddle 3 renamed it.
DENSE = getattr(VarType, "DENSE_TENSOR", None) or VarType.LOD_TENSOR

_BACKWARD = int(core.op_proto_and_checker_maker.OpRole.Backward)
_PIR_NAMES = {
    "c_allgather": "all_gather",
    "c_allreduce_sum": "all_reduce",
    "c_broadcast": "broadcast",
    "conditional_block": "if",
    "elementwise_div": "divide",
    "elementwise_max": "maximum",
    "elementwise_min": "minimum",
    "elementwise_mul": "multiply",
    "elementwise_sub": "subtract",
    "fill_any_like": "full_like",
    "size": "numel",
    "sum": "add_n",
}


def read(program: Program) -> Graph:
    return _Reader(program).graph


def initialised_by(startup: Program) -> set[str]:
    block = startup.global_block()
    written = {name for op in block.ops for name in op.output_arg_names}
    return {name for name, var in block.vars.items() if var.persistable and name in written}


def type_of_variable(declared: Any) -> TensorType:
    dtype = paddle.base.data_feeder.convert_dtype(declared.dtype)
    return TensorType("bfloat16" if dtype == "uint16" else dtype, tuple(declared.shape))


@functools.cache
def _pir_name(type_: str) -> str:
    return _PIR_NAMES.get(type_) or re.sub(r"^(elementwise|reduce)_|(_v)?2$", "", type_)


class _Reader:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._declared = {
            name: var for block in reversed(program.blocks) for name, var in block.vars.items()
        }
        self._vars: dict[str, Var] = {}
        type_of, describe = functools.cache(self._type_of), functools.cache(self._describe)
        self.graph = Graph([], {}, type_of, self._find, describe, self._results)
        block = program.global_block()
        for parameter in block.all_parameters():
            self._var(parameter.name, is_read=True)
        self._descs = [native.desc for native in block.ops]
        for position, desc in enumerate(self._descs):
            self.graph.ops.append(self._read(desc, position))
        self.graph.link()

    def _type_of(self, var: Var) -> TensorType | None:
        declared = self._declared.get(var.address)
        if declared is None or declared.type not in (DENSE, VarType.SELECTED_ROWS):
            return None
        return type_of_variable(declared)

    def _find(self, value: Any) -> Var | None:
        if (
            isinstance(value, paddle.base.framework.Variable)
            and value.block.program is self._program
        ):
            return self._var(value.name, True) if value.is_data else self._vars.get(value.name)
        return None

    def _var(self, name: str, is_read: bool) -> Var:
        """What a step writes before it reads does not last, even if it is marked persistable."""
        if name in self._vars:
            return self._vars[name]
        var = self._vars[name] = Var(name)
        declared = self._declared.get(name)
        if declared is None:  # a gradient that is not wanted
            return var
        var.sparse = declared.type == VarType.SELECTED_ROWS
        if declared.type == VarType.RAW:
            var.kind, var.name = Kind.OURS, name
        elif is_read and (declared.persistable or declared.type == DENSE):
            var.kind, var.name = Kind.STATE if declared.persistable else Kind.FEED, name
            if isinstance(declared, paddle.base.framework.Parameter):
                var.kind, var.trainable = Kind.PARAMETER, declared.trainable
            var.distributed = bool(getattr(declared, "is_distributed", False))
            self.graph.variables[name] = var
        return var

    def _lasts(self, name: str) -> bool:
        return bool(getattr(self._declared.get(name), "persistable", False))

    def _slots(self, desc: Any) -> dict[str, list[Var]]:
        return {
            slot_name(slot): [self._var(name, True) for name in desc.input(slot)]
            for slot in desc.input_names()
        }

    def _describe(self, op: Op) -> tuple[dict[str, list[Var]], dict[str, Any]]:
        desc = self._descs[op.address]
        slots = self._slots(desc)
        return slots, {
            name: None if slots.get(f"{name}tensor") else desc.attr(name)
            for name in desc.attr_names()
        }

    def _results(self, op: Op) -> dict[str, list[Var]]:
        desc = self._descs[op.address]
        return {
            slot_name(slot): [self._vars[name] for name in names]
            for slot in desc.output_names()
            if (names := [name for name in desc.output(slot) if name in self._declared])
        }

    def _read(self, desc: Any, position: int) -> Op:
        type_ = _pir_name(desc.type())
        op = Op(type_, position, position, [], [], varies=type_ in VARYING or desc.has_attr("seed"))
        role = desc.attr("op_role") if desc.has_attr("op_role") else 0
        op.backward = bool(role & _BACKWARD) or type_.endswith("_grad")
        if desc.has_attr("sub_block"):
            self._read_body(desc, op)
            return op
        slots = self._slots(desc)
        op.inputs = [var for slot in slots.values() for var in slot]
        # These add to what they write, even where they do not list it as an input.
        tracks_range = type_ in RANGE_TRACKERS
        written = desc.output_arg_names()
        if type_ == "hierarchical_sigmoid":  # it lists its weight too, for parameter servers
            written = [name for name in written if name not in desc.input("W")]
        op.outputs = [self._var(name, tracks_range and self._lasts(name)) for name in written]
        if "param" in slots and "grad" in slots:
            op.updates = tuple(zip(slots["param"], slots["grad"], strict=True))
            op.masters = tuple(slots.get("masterparam", ()))
            reads_too_far = type_ in ("adam", "adamw") and not desc.attr("lazy_mode")
            op.needs_last_row = reads_too_far or type_ in ("momentum", "rmsprop")
        elif "batch_norm" in type_ and not op.backward:
            op.statistics = (*slots["mean"], *slots["variance"])
        elif tracks_range:
            op.statistics = tuple(var for var in op.outputs if var.persists)
        elif type_.startswith("lookup_table") and op.backward:
            op.looks_up_rows = op.outputs[0].sparse
        elif type_ == "fill_constant" and op.backward and desc.attr("value") == 1:
            loss, is_gradient, _ = written[0].partition("@GRAD")
            op.differentiates = self._vars.get(loss) if is_gradient else None
        elif type_ in COLLECTIVES:
            op.on_our_ring = desc.attr("ring_id") == RING
        return op

    def _read_body(self, desc: Any, op: Op) -> None:
        block = self._program.block(desc._block_attr_id("sub_block"))
        # It may not run at all, so what it writes may keep an earlier value.
        for name in (name for each in block.ops for name in each.output_arg_names):
            if name not in block.vars and self._lasts(name):
                op.inputs.append(self._var(name, True))
        if op.type == "if":
            op.condition = self._var(desc.input("Cond")[0], True)
        op.body = tuple(self._read(each.desc, op.index) for each in block.ops)
        inside = {name for name in block.vars if name not in self._program.global_block().vars}
        reads = [var.address for each in op.body for var in each.inputs]
        writes = [var.address for each in op.body for var in each.outputs]
        for variables, listed, found in (
            (op.inputs, desc.input_arg_names(), reads),
            (op.outputs, desc.output_arg_names(), writes),
        ):
            names = dict.fromkeys([*listed, *(name for name in found if name not in inside)])
            variables += [self._var(name, variables is op.inputs) for name in names]
        op.varies = any(each.varies for each in op.body)
