"""`paddle.distributed`'s collectives in a static program, with the arguments of its `stream` ones.

Paddle's write their results over a tensor, or into a list.
"""

from typing import Any, NoReturn

import paddle

from ....ops._core import has_started
from ....ops.cluster import whole_number
from ...errors import TranspileError, checking_arguments
from ...ir import adapter_for, own_ops
from ...runtime.plans import live_plans
from ...static import add_collective
from . import helpers, job

_REDUCTIONS = ("sum", "max", "min", "prod", "mean")  # as paddle.distributed.ReduceOp numbers them


def all_reduce(tensor: Any, op: int = 0, group: Any = None, *_: Any, **__: Any) -> None:
    _write(_add(own_ops.STATIC_ALL_REDUCE, tensor, group, op), tensor)


def reduce(tensor: Any, dst: int = 0, op: int = 0, group: Any = None, *_: Any, **__: Any) -> None:
    is_root = _is_own("dst", dst)
    reduced = _add(own_ops.STATIC_ALL_REDUCE, tensor, group, op)
    if not tensor.stop_gradient:  # all ranks take part in the backward pass
        _write(paddle.where(paddle.full_like(tensor, is_root, "bool"), reduced, tensor), tensor)
    elif is_root:
        _write(reduced, tensor)


def broadcast(tensor: Any, src: int, group: Any = None, *_: Any, **__: Any) -> None:
    _write(_add(own_ops.STATIC_BROADCAST, tensor, group, root=src), tensor)


def all_gather(
    tensor_or_tensor_list: Any, tensor: Any, group: Any = None, *_: Any, **__: Any
) -> None:
    _deliver(_add(own_ops.STATIC_ALL_GATHER, tensor, group), tensor_or_tensor_list)


def reduce_scatter(
    tensor: Any, tensor_or_tensor_list: Any, op: int = 0, group: Any = None, *_: Any, **__: Any
) -> None:
    parts = _stacked(tensor_or_tensor_list)
    _write(_add(own_ops.STATIC_REDUCE_SCATTER, parts, group, op)[0], tensor)


def scatter(
    tensor: Any,
    tensor_or_tensor_list: Any = None,
    src: int = 0,
    group: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    given = tensor_or_tensor_list
    if not _is_own("src", src) and not _have_gradients(given):
        given = [tensor] * job.cluster().size
    _write(_add(own_ops.STATIC_ALL_TO_ALL, _stacked(given), group)[src], tensor)


def alltoall(
    out_tensor_or_tensor_list: Any,
    in_tensor_or_tensor_list: Any,
    group: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    parts = _stacked(in_tensor_or_tensor_list)
    _deliver(_add(own_ops.STATIC_ALL_TO_ALL, parts, group), out_tensor_or_tensor_list)


def barrier(group: Any = None) -> None:
    """Between steps it is meant for now. An op would make every later step wait instead."""
    if any(plan.key and has_started(plan.key) for plan in live_plans()):
        _require_whole_job(group)
        helpers.barrier()
    elif job.cluster().size > 1:
        _add(own_ops.STATIC_ALL_REDUCE, paddle.zeros([1]), group)


def wait(*_: Any, **__: Any) -> None:
    """Each of our ops returns with its result."""


def send_or_recv(*_: Any, **__: Any) -> NoReturn:
    raise TranspileError(
        "paddle-collective has no send or recv inside a program. Fetch the value, and pass it to "
        "paddle_collective.ops.Communicator."
    )


def _add(type_: own_ops.OwnOp, x: Any, group: Any, op: int = 0, root: int = 0) -> Any:
    _require_whole_job(group)
    with checking_arguments():
        reduction = _REDUCTIONS[whole_number("op, a ReduceOp,", op, 0, len(_REDUCTIONS) - 1)]
    return add_collective(type_, x, reduction, root, job.cluster())


def _have_gradients(given: Any) -> bool:
    parts = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return any(not each.stop_gradient for each in parts)


def _write(result: Any, tensor: Any) -> None:
    """A gradient would not pass an assignment, whose target the backward pass may need, too."""
    if result.stop_gradient or tensor.persistable:
        paddle.assign(result, tensor)
    else:
        adapter_for(tensor.block.program).rebind(tensor, result)


def _require_whole_job(group: Any) -> None:
    if group is not None and list(group.ranks) != list(range(job.cluster().size)):
        raise TranspileError(
            "a collective in a program takes in all ranks, so leave out group=. For some of them, "
            "fetch the value, and use new_group() of paddle_collective.ops.Communicator."
        )


def _is_own(name: str, rank: int) -> bool:
    cluster = job.cluster()
    with checking_arguments():
        return whole_number(name, rank, 0, cluster.size - 1) == cluster.rank


def _stacked(given: Any) -> Any:
    """A part for each rank, along a new first axis."""
    ranks = job.cluster().size
    parts = given if isinstance(given, list | tuple | None) else paddle.split(given, ranks)
    if len(parts or ()) != ranks:
        raise TranspileError(f"the list needs a tensor for each of the {ranks} ranks.")
    return paddle.stack(parts)


def _deliver(stacked: Any, target: Any) -> None:
    parts = paddle.unstack(stacked, 0, job.cluster().size)
    if isinstance(target, list):
        target[:] = parts
    else:
        _write(paddle.concat(parts) if parts[0].shape else stacked, target)
