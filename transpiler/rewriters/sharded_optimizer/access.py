"""Keeps a script from taking one rank's part of a tensor for the whole."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from ...ir import Program, adapter_for, paddle_ops
from ...ir.executor import wrap
from ...ir.graph import Graph, Kind
from ...plan.spec import Spec
from ...plan.state import Placement
from ...runtime.scopes import read
from .spec import UPDATE_SHARDS, ShardedSpec

# What ends a sharded variable, as in shard.cc: a mark, the history, and more.
_STAMP = struct.Struct("<QQ16x")
_MARK = 0x7FFF_6463_7FFF_6864


def history_of(values: NDArray[Any]) -> int | None:
    """None unless the values are a shard."""
    if values.dtype.kind not in "iu" or values.ndim != 1 or values.nbytes < _STAMP.size:
        return None
    mark, history = _STAMP.unpack(values[-_STAMP.size // values.itemsize :].tobytes())
    return int(history) if mark == _MARK else None


def sharded(spec: Spec) -> ShardedSpec:
    assert isinstance(spec, ShardedSpec)
    return spec


def require_fetchable(spec: ShardedSpec, program: Program, fetch_list: Sequence[Any]) -> None:
    ir = adapter_for(program)
    graph = ir.read(program)
    partial = {graph.variables.get(name) for name in spec.state.placed(Placement.SHARDED)}
    buckets = zip(spec.buckets, spec.scattered, strict=True)
    are_scattered = [each for bucket, each in buckets for _ in bucket.parameters]
    for op in (op for op in graph.ops if op.own is UPDATE_SHARDS):
        partial.update(var for var, each in zip(op.inputs[1:], are_scattered, strict=False) if each)
    for number, fetched in enumerate(fetch_list):
        if (value := ir.fetched(program, fetched)) is None:
            continue
        var = graph.find(value)
        # The ops that clip a gradient have left the program.
        is_gone = var is None or (var.kind is Kind.TEMPORARY and not var.writers)
        is_gone &= not (value.persistable or getattr(value, "is_data", False))
        if is_gone or var in partial:
            raise RuntimeError(
                f"under ShardedOptimizer no rank has all of fetch_list[{number}], which is a "
                "gradient or a part of the optimizer. For a gradient's mean, add "
                "paddle.assign(gradient) before transpile(), and fetch that."
            )


def takes_any_velocity(spec: Spec) -> bool:
    """The Momentum of Paddle 2.6 checks neither size nor dtype, and would train on from a shard."""
    rules = sharded(spec).updated_by.values()
    has_velocity = any(rule.kind in ("momentum", "nesterov") for rule in rules)
    return has_velocity and paddle.__version__.startswith("2.")


def unsafe_to_save(spec: Spec, scope: Any) -> set[str]:
    """For Paddle's ops that save, which go past `seal_shards`."""
    state = spec.state.placed(Placement.SHARDED) if takes_any_velocity(spec) else ()
    return {name for name in state if history_of(read(scope, name)) is not None}


def refuse_saving_shards(spec: Spec, graph: Graph, scope: Any) -> None:
    saved = {var.name for op in graph.ops if op.type in paddle_ops.SAVES for var in op.inputs}
    for name in saved and saved & unsafe_to_save(spec, scope):
        raise RuntimeError(
            f"this would save one rank's part of `{name}`, which Paddle's Momentum would take "
            "for the whole. Use save_checkpoint or paddle.static.save, or "
            "fleet.save_persistables on every worker."
        )


@functools.cache
def seal_shards() -> None:
    """From now on a shard reaches NumPy, and so Paddle's files, in a dtype that Paddle refuses."""
    tensors = paddle.base.core.LoDTensor

    @wrap(tensors, "__array__")
    def _(paddles: Any, tensor: Any, *arguments: Any, **named: Any) -> Any:
        values = paddles(tensor, *arguments, **named)
        return values if history_of(values) is None else values.view(f"u{values.itemsize}")

    @wrap(tensors, "set")
    def _(paddles: Any, tensor: Any, array: Any, *arguments: Any, **named: Any) -> None:
        is_sealed = isinstance(array, np.ndarray) and history_of(array) is not None
        if is_sealed and history_of(np.array(tensor)) is not None:
            array = array.view(f"i{array.itemsize}")
        paddles(tensor, array, *arguments, **named)
