"""The `Writer` for legacy programs.

It edits their descriptions directly. Paddle's Python layer would infer shapes, which it cannot do
for the variables that we hide from it, and 3.x has lost most of its functions for this IR.
"""

import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from paddle.base import core, framework

from ....ops.paddle_devices import library_for_device
from ..adapter import Program
from ..graph import Op, TensorType, Var
from ..own_ops import COMM_INIT, STATIC_INIT, STATIC_ORDER, UPDATE_IS_DUE, OwnOp
from ..writer import COUNTER, RING, STATIC_HANDLE, Binary
from .reader import DENSE, VarType, initialised_by

Slots = Mapping[str, Sequence[str]]

_ARITHMETIC = {
    "add": "elementwise_add",
    "subtract": "elementwise_sub",
    "multiply": "elementwise_mul",
    "divide": "elementwise_div",
    "remainder": "elementwise_mod",
}
_SETTERS = {
    core.AttrType.BOOL: "_set_bool_attr",
    core.AttrType.BOOLS: "_set_bools_attr",
    core.AttrType.FLOAT: "_set_float32_attr",
    core.AttrType.FLOATS: "_set_float32s_attr",
    core.AttrType.INT: "_set_int32_attr",
    core.AttrType.INTS: "_set_int32s_attr",
    core.AttrType.LONG: "_set_int64_attr",
    core.AttrType.LONGS: "_set_int64s_attr",
    core.AttrType.STRING: "_set_str_attr",
    core.AttrType.STRINGS: "_set_strs_attr",
    core.AttrType.BLOCK: "set_block_attr",
}
# clone(for_test=True) and save_inference_model() drop ops with this role.
_ROLE = int(core.op_proto_and_checker_maker.OpRole.Optimize)
NAME_SCOPE = "/paddle_collective/"  # tells the ops that we have added from the script's

_numbers = itertools.count()


class LegacyWriter:
    ops_get_variables = False
    has_device_init = True

    def __init__(self, program: Program) -> None:
        self.program = program
        self._block = program.global_block()
        self._ops = list(self._block.ops)
        self._before: Any = None
        self._from_scope: dict[str, Var] = {}
        self._hidden_dtypes: dict[str, Any] = {}

    def go_before(self, op: Op | None) -> None:
        self._before = None if op is None else self._ops[op.address]

    def _new_op(self, type_: str) -> Any:
        ops = self._block.ops
        index = len(ops) if self._before is None else ops.index(self._before)
        desc = self._block.desc._insert_op(index)
        desc.set_type(type_)
        ops.insert(index, framework.Operator(self._block, desc))
        return ops[index]

    def _copy(self, original: Any) -> Any:
        copy = self._new_op(original.type)
        copy.desc.copy_from(original.desc)
        return copy

    def _add(self, type_: str, inputs: Slots, outputs: Slots, **attributes: Any) -> None:
        desc = self._new_op(type_).desc
        role = attributes.pop("op_role", _ROLE)
        for slot, names in inputs.items():
            desc.set_input(slot, list(names))
        for slot, names in outputs.items():
            desc.set_output(slot, list(names))
        # Left to guess, Paddle gets the types of empty lists and of small longs wrong.
        types = {each.name: core.AttrType(each.type) for each in _protos()[type_].attrs}
        for name, value in attributes.items():
            getattr(desc, _SETTERS[types[name]])(name, value)
        desc._set_int32_attr("op_role", role)
        desc._set_str_attr("op_namescope", NAME_SCOPE)
        desc.check_attrs()

    def _new_var(self, dtype: Any, type_: Any = DENSE) -> str:
        name = f"paddle_collective.tmp_{next(_numbers)}"
        shape = [-1] if type_ == DENSE else None
        self._block.create_var(name=name, type=type_, dtype=dtype, shape=shape, stop_gradient=True)
        return name

    def _dtype_of(self, name: str) -> Any:
        if name in self._hidden_dtypes:
            return self._hidden_dtypes[name]
        return self._block._var_recursive(name).dtype

    def _like(self, var: Var) -> str:
        return self._new_var(self._dtype_of(var.address))

    @functools.cached_property
    def _initialised(self) -> set[str]:
        # A main program writes its parameters too, but is only asked for variables of ours.
        return initialised_by(self.program)

    def from_scope(self, name: str, type_: TensorType) -> Var:
        if name in self._from_scope:
            return self._from_scope[name]
        var = self._from_scope[name] = Var(name)
        if self.uses(name):
            self._hidden_dtypes[name] = _dtype(type_.dtype)
        elif name in self._initialised:
            # A second op with a parameter as its output would break later programs on this startup.
            var.address = self._like(var)
            if type_.dtype == "bfloat16":  # share_data has no kernel for it
                outputs = {"Out": [var.address], "XOut": [self._like(var)]}
                self._add("share_buffer", {"X": [name]}, outputs, share_dims_and_dtype=[True])
            else:
                self._add("share_data", {"X": [name]}, {"Out": [var.address]})
        else:
            # Saving skips what is RAW, and loading what looks like a feed.
            hidden = {"type": VarType.RAW, "persistable": True, "need_check_feed": True}
            self.program.global_block().create_var(name=name, **hidden)
            self._hidden_dtypes[name] = _dtype(type_.dtype)
            if type_ == COUNTER:
                # If it is missing, Paddle does not say which variable is, but shows the stack of
                # the op that asked. And the name gives the reason.
                self._add("assign", {"X": [name]}, {"Out": [self._like(var)]}, op_callstack=[name])
        return var

    def uses(self, name: str) -> bool:
        declared = self.program.global_block().vars.get(name)
        return declared is not None and declared.type == VarType.RAW

    @contextmanager
    def branch(self, condition: Var) -> Iterator[None]:
        outside = self._block, self._before
        body = self.program._create_block(self._block.idx)
        self.program._rollback()
        self._block, self._before = body, None
        yield
        self._block, self._before = outside
        reads = [name for op in body.ops for name in op.input_arg_names if name not in body.vars]
        writes = [name for op in body.ops for name in op.output_arg_names if name not in body.vars]
        self._add(
            "conditional_block",
            {"Cond": [condition.address], "Input": sorted(set(reads))},
            {"Out": sorted(set(writes)), "Scope": [self._new_var(None, VarType.STEP_SCOPES)]},
            sub_block=body.desc,
            is_scalar_condition=True,
        )

    def move(self, ops: Sequence[Op]) -> None:
        self._take(self._ops[op.address] for op in ops)

    def _take(self, originals: Iterable[Any]) -> None:
        for original in originals:
            # Users hold these objects, so each takes the place of its copy.
            copy = self._copy(original)
            original.block._remove_op(original.block.ops.index(original), sync=False)
            original.block, original.desc = copy.block, copy.desc
            copy.block.ops[copy.block.ops.index(copy)] = original

    def repeat(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self._copy(self._ops[op.address]).desc._set_str_attr("op_namescope", NAME_SCOPE)

    def zeros_instead_of(self, op: Op, type_: TensorType) -> Var:
        self._fill(op.outputs[0].address, type_, 0)
        return op.outputs[0]

    def use_stored_statistics(self, batch_norm: Op) -> None:
        self._ops[batch_norm.address].desc._set_bool_attr("use_global_stats", True)

    def serve_by(self, op: Op, name: str) -> None:
        self._ops[op.address].desc._set_str_attr("op", name)

    def order_detached_reads(self) -> None:
        """Here detach() is an op like any other, and has moved with its readers."""

    def remove(self, ops: Sequence[Op]) -> None:
        for op in (op for op in ops if op.own):  # those of replace_rows() give new variables
            for own, gathered in zip(op.inputs[1:], op.outputs[1:], strict=False):
                for reader in gathered.readers if gathered is not own else ():
                    self._ops[reader.address]._rename_input(gathered.address, own.address)
        LegacyWriter(framework.Program())._take(self._ops[op.address] for op in ops)

    def drop_initialisers(self, names: Collection[str]) -> None:
        setters = [op for op in self._ops if any(name in names for name in op.output_arg_names)]
        LegacyWriter(framework.Program())._take(setters)
        for name in filter(self._block.has_var, names):
            self._block._remove_var(name, sync=False)

    def _declare(self, name: str, type_: TensorType) -> None:
        dtype = _dtype(type_.dtype)
        self._block.create_var(name=name, dtype=dtype, shape=type_.shape, persistable=True)

    def create(self, name: str, type_: TensorType) -> None:
        self._declare(name, type_)
        self._fill(name, type_, 0)
        self._from_scope[name] = Var(name)

    def comm_init(self, type_: OwnOp, handle: str, **attributes: Any) -> None:
        inits = (COMM_INIT.type, STATIC_INIT.type)
        ours = [op.output("Handle") for op in self._ops if op.type in inits]
        self._declare(handle, COUNTER)
        after = {"After@OPTIONAL": ours[-1]} if ours else {}
        self._add(type_.type, after, {"Handle": [handle]}, **attributes)
        self._from_scope[handle] = Var(handle)

    def device_init(self, library: str, rank: int, endpoints: Sequence[str]) -> None:
        name = f"paddle_collective.{library}_id"
        if name in self._block.vars:
            return  # another program has this startup program too
        self._block.create_var(name=name, type=VarType.RAW, persistable=True)
        member = {"rank": rank, "ring_id": RING}
        others = [each for each in endpoints if each != endpoints[rank]]
        peers = {"endpoint": endpoints[rank], "other_endpoints": others}
        self._add(f"c_gen_{library}_id", {}, {"Out": [name]}, **member, **peers)
        job = {"nranks": len(endpoints), "endpoints": ",".join(endpoints)}
        self._add("c_comm_init", {"X": [name]}, {}, **member, **job)

    def custom(
        self, type_: OwnOp, handle: Var, tensors: Sequence[Var] | Var, **attributes: Any
    ) -> None:
        if isinstance(tensors, Var):
            suffix, names = "", [tensors.address]
        else:
            suffix, names = "@VECTOR", [var.address for var in tensors]
        outputs = {"HandleOut": [handle.address]}
        if len(_protos()[type_.type].outputs) > 1:
            outputs[f"Out{suffix}"] = names
        self._add(
            type_.type, {"Handle": [handle.address], f"X{suffix}": names}, outputs, **attributes
        )

    def compute(
        self, type_: OwnOp, inputs: Mapping[str, Var], made: Var, **attributes: Any
    ) -> None:
        slots = {slot: [var.address] for slot, var in inputs.items()}
        self._add(type_.type, slots, {"Out": [made.address]}, **attributes)

    def copy_instead(self, source: Var, made: Var) -> None:
        self.assign(source, made)

    def static_collective(
        self, type_: OwnOp, handle: Var, operand: Any, result: TensorType, **attributes: int
    ) -> Any:
        value = self._block.var(self._new_var(operand.dtype))
        value.desc.set_shape(result.shape)
        value.stop_gradient = operand.stop_gradient
        self._add(
            type_.type,
            {"Handle": [handle.address], "X": [operand.name]},
            {"HandleOut": [handle.address], "Out": [value.name]},
            op_role=int(self.program._op_role),
            **attributes,
        )
        value.op = self._block.ops[-1]  # minimize() asks a loss for it
        return value

    def order_static_gradient(self) -> None:
        self._add(STATIC_ORDER.type, {"Handle": [STATIC_HANDLE]}, {"HandleOut": [STATIC_HANDLE]})

    def update_is_due(self, handle: Var, by_optimizer: bool) -> Var:
        due = self._new_var(VarType.BOOL)
        slots = {"Handle": [handle.address]}, {"Due": [due]}
        self._add(UPDATE_IS_DUE.type, *slots, by_optimizer=by_optimizer)
        return Var(due)

    def replace_rows(self, type_: OwnOp, handle: Var, ops: Sequence[Op], **attributes: Any) -> None:
        lookups = [self._ops[op.address] for op in ops if op.looks_up_rows]
        slots = list(itertools.product(lookups, ("Ids", "Out@GRAD")))
        own = [lookup.input(slot)[0] for lookup, slot in slots]
        gathered = [self._like(Var(name)) for name in own]
        self._add(
            type_.type,
            {"Handle": [handle.address], "X@VECTOR": own},
            {"HandleOut": [handle.address], "Out@VECTOR": gathered},
            **attributes,
        )
        self.move(ops)
        for (lookup, slot), name in zip(slots, gathered, strict=True):
            lookup.desc.set_input(slot, [name])

    def assign(self, source: Var, target: Var) -> None:
        self._add("assign", {"X": [source.address]}, {"Out": [target.address]})

    def copy(self, source: Var) -> Var:
        copy = Var(self._like(source))
        self.assign(source, copy)
        return copy

    def _fill(self, name: str, type_: TensorType, value: float) -> None:
        declared = {"dtype": int(_dtype(type_.dtype)), "shape": list(type_.shape)}
        # `value` alone has only 32 bits.
        self._add("fill_constant", {}, {"Out": [name]}, **declared, str_value=repr(value))

    def full(self, type_: TensorType, value: float) -> Var:
        name = self._new_var(_dtype(type_.dtype))
        self._fill(name, type_, value)
        return Var(name)

    def binary(self, operation: Binary, left: Var, right: Var) -> Var:
        out = self._like(left) if operation in _ARITHMETIC else self._new_var(VarType.BOOL)
        inputs = {"X": [self._typed(left)], "Y": [self._typed(right)]}
        self._add(_ARITHMETIC.get(operation, operation), inputs, {"Out": [out]})
        return Var(out)

    def _typed(self, var: Var) -> str:
        """Paddle 3 asks the operands of arithmetic for their dtypes, and a hidden one has none."""
        return str((self.copy(var) if var.address in self._hidden_dtypes else var).address)

    def where(self, condition: Var, left: Var, right: Var) -> Var:
        out, sides = self._like(left), {"X": [self._typed(left)], "Y": [self._typed(right)]}
        self._add("where", {"Condition": [condition.address], **sides}, {"Out": [out]})
        return Var(out)

    def cast(self, tensor: Var, dtype: str) -> Var:
        out = self._new_var(_dtype(dtype))
        dtypes = {"in_dtype": int(self._dtype_of(tensor.address)), "out_dtype": int(_dtype(dtype))}
        self._add("cast", {"X": [tensor.address]}, {"Out": [out]}, **dtypes)
        return Var(out)

    def count_elements(self, tensor: Var) -> Var:
        out = self._new_var(VarType.INT64)
        self._add("size", {"Input": [tensor.address]}, {"Out": [out]})
        return Var(out)

    def reshape(self, tensor: Var, shape: tuple[int, ...]) -> Var:
        outputs = {"Out": [self._like(tensor)], "XShape": [self._like(tensor)]}
        self._add("reshape2", {"X": [tensor.address]}, outputs, shape=list(shape))
        return Var(outputs["Out"][0])

    def fuse(self, tensors: Sequence[Var]) -> Var:
        fused = self._like(tensors[0])
        self._add(
            "coalesce_tensor",
            {"Input": [var.address for var in tensors]},
            {"Output": list(map(self._like, tensors)), "FusedOutput": [fused]},
            dtype=int(self._dtype_of(fused)),
            copy_data=True,
            use_align=False,
        )
        return Var(fused)

    def split(self, vector: Var, sizes: Sequence[int]) -> list[Var]:
        parts = [self._like(vector) for _ in sizes]
        self._add("split", {"X": [vector.address]}, {"Out": parts}, sections=list(sizes), axis=0)
        return list(map(Var, parts))

    def _collective(self, type_: str, older: str | None, tensor: Var, **attributes: int) -> Var:
        """Paddle 2.6 serves devices through the `older` op, and the CPU through the newer."""
        source, out = [tensor.address], [self._like(tensor)]
        if older and "c_broadcast" in _protos() and library_for_device() != "gloo":
            self._add(
                older, {"X": source}, {"Out": out}, ring_id=RING, use_calc_stream=True, **attributes
            )
        else:
            self._add(type_, {"x": source}, {"out": out}, ring_id=RING, **attributes)
        return Var(out[0])

    def all_reduce(self, tensor: Var) -> Var:
        return self._collective("all_reduce", "c_allreduce_sum", tensor)

    def broadcast(self, tensor: Var, root: int) -> Var:
        return self._collective("broadcast", "c_broadcast", tensor, root=root)

    def all_gather(self, vector: Var, ranks: int) -> Var:
        older = "c_allgather" if library_for_device() == "bkcl" else None
        return self._collective("all_gather", older, vector, nranks=ranks)


def _dtype(name: str) -> Any:
    short = {"bfloat16": "BF16"}.get(name) or name.upper().replace("FLOAT", "FP")
    return getattr(VarType, short)


def _protos() -> dict[str, Any]:
    protos: dict[str, Any] = framework.OpProtoHolder.instance().op_proto_map
    return protos
