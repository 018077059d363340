"""Collectives as ops in a user's own static program. They need no `transpile()`.

Each adds an op to the default main program and returns its result, a new value. The first also
makes the default startup program join the launcher's job, so build the program before that runs.
All ranks must run the same collectives in the same order. Their gradients are those of the sum of
all ranks' losses.
"""

from typing import Any

import paddle

from ..ops import settings
from ..ops.arrays import require_dtype
from ..ops.cluster import Cluster, under_launcher, whole_number
from ..ops.communicator import REDUCTIONS
from ..ops.exiting import leave_jobs_at_exit
from ..ops.transports import load_transport, transport_of
from .errors import TranspileError, checking_arguments
from .ir import Adapter, adapter_for, own_ops
from .ir.graph import TensorType
from .ir.writer import COUNTER, STATIC_HANDLE, Writer
from .plan.refusals import require_static_collectives
from .rewrite.emitter import handle_name
from .runtime.guard import guard
from .runtime.plans import live_plans

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]


def all_reduce(x: Any, op: str = "sum") -> Any:
    """The "sum", "mean", "prod", "min" or "max" of `x` over ranks."""
    return add_collective(own_ops.STATIC_ALL_REDUCE, x, op=op)


def broadcast(x: Any, root: int = 0) -> Any:
    """The root's `x`. Every rank's must have the same shape."""
    return add_collective(own_ops.STATIC_BROADCAST, x, root=root)


def all_gather(x: Any) -> Any:
    """All ranks' `x`, in the shape `(ranks, *x.shape)`."""
    return add_collective(own_ops.STATIC_ALL_GATHER, x)


def reduce_scatter(x: Any, op: str = "sum") -> Any:
    """This rank's part of `all_reduce(x, op)`, which is split evenly along axis 0."""
    return add_collective(own_ops.STATIC_REDUCE_SCATTER, x, op=op)


def all_to_all(x: Any) -> Any:
    """Split `x` evenly along axis 0, and return each rank's part for this one, in rank order."""
    return add_collective(own_ops.STATIC_ALL_TO_ALL, x)


def add_collective(
    type_: own_ops.OwnOp, x: Any, op: str = "sum", root: int = 0, cluster: Cluster | None = None
) -> Any:
    """`cluster` defaults to the launcher's."""
    if paddle.in_dynamic_mode():
        raise TranspileError(
            "the static collectives need paddle.enable_static(). For tensors that already have "
            "values, use paddle_collective.ops.Communicator."
        )
    if cluster is None and not under_launcher():
        raise TranspileError(
            "the static collectives take their job from the launcher. Start this script with "
            "`fleetrun --host 127.0.0.1 --nproc_per_node 2`."
        )
    main = paddle.static.default_main_program()
    if main is paddle.static.default_startup_program():
        raise TranspileError(
            "a static collective cannot stand in the startup program. Put it in a program of its "
            "own, and run that afterwards."
        )
    ir = adapter_for(main)
    given = ir.type_of_operand(main, x)
    with checking_arguments():
        cluster = cluster or Cluster.describe()
        require_dtype(given.dtype, "x")
        attributes = {"ranks": cluster.size, "op": REDUCTIONS[op], "root": -1}
        if type_ is own_ops.STATIC_BROADCAST:
            attributes["root"] = whole_number("root", root, 0, cluster.size - 1)
    if attributes["op"] == REDUCTIONS["mean"] and not given.is_float:
        raise TranspileError(f'op="mean" needs floats, not {given.dtype}. Cast x, or use "sum".')
    result = TensorType(given.dtype, _result_shape(type_, given.shape, cluster.size))

    with ir.writing(main) as writer:
        earlier = _handles_of_plans(writer)
    if not given.shape and not x.stop_gradient:  # Paddle 3 cannot infer a scalar gradient's type
        return add_collective(type_, x.reshape([1]), op, root, cluster).reshape(result.shape)
    if attributes["op"] not in (REDUCTIONS["sum"], REDUCTIONS["mean"]):
        type_ = own_ops.NONLINEAR[type_]
    _join_at_startup(ir, cluster)
    if not x.stop_gradient:
        guard.watch()
    with ir.writing(main) as writer:
        handle = writer.from_scope(STATIC_HANDLE, COUNTER)
        for name in earlier:
            writer.custom(own_ops.FENCE, writer.from_scope(name, COUNTER), handle)
        return writer.static_collective(type_, handle, x, result, **attributes)


def _result_shape(type_: own_ops.OwnOp, shape: tuple[int, ...], ranks: int) -> tuple[int, ...]:
    if type_ is own_ops.STATIC_ALL_GATHER:
        return (ranks, *shape)
    if type_ not in (own_ops.STATIC_REDUCE_SCATTER, own_ops.STATIC_ALL_TO_ALL):
        return shape
    if not shape:
        raise TranspileError("x is split along axis 0, so it needs an axis.")
    if shape[0] > 0 and shape[0] % ranks:
        raise TranspileError(
            f"x has {shape[0]} rows, which cannot be split evenly among {ranks} ranks. Pad it."
        )
    return shape if type_ is own_ops.STATIC_ALL_TO_ALL else (shape[0] // ranks, *shape[1:])


def _handles_of_plans(writer: Writer) -> list[str]:
    """Of those that have been applied to the program. Their ops must come before the new one."""
    names = []
    for plan in live_plans():
        if plan.key is None:
            continue
        if writer.uses(handle_name(plan.key)) or writer.program is plan.main_program:
            require_static_collectives(plan.spec)
            names.append(handle_name(plan.key))
    return names


def _join_at_startup(ir: Adapter, cluster: Cluster) -> None:
    startup = paddle.static.default_startup_program()
    with checking_arguments():
        groups = settings.memory_groups(backend := settings.choose_backend(None), cluster)
        timeout = settings.choose_timeout(None)
    own_ops.load_ops()
    load_transport(transport := transport_of(backend), groups)
    leave_jobs_at_exit()
    if STATIC_HANDLE in ir.initialised_by(startup):
        return
    with ir.writing(startup) as writer:
        writer.comm_init(
            own_ops.STATIC_INIT,
            STATIC_HANDLE,
            rank=cluster.rank,
            endpoints=list(cluster.endpoints),
            job_id=cluster.job_id,
            host_of=list(groups),
            transport=transport,
            timeout=timeout,
        )
