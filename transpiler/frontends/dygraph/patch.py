"""The part of `patch_fleet()` that is for dygraph scripts."""

import importlib
from typing import Any

import paddle
from paddle.distributed import collective, fleet
from paddle.distributed.communication import stream

from ...ir.executor import wrap
from ..redirect import Function, redirect, redirect_if
from . import data_parallel, groups


def patch_dygraph() -> None:
    public = paddle.distributed
    redirect(public, "init_parallel_env", groups.init_parallel_env)
    redirect(public, "new_group", groups.new_group)
    redirect_if(groups.is_ours, collective, "_new_process_group_impl", groups.new_process_group)
    redirect(fleet.Fleet, "init", groups.init_fleet)
    # The public ones take AVG apart, by a question that only a GPU can answer.
    for name in ("all_reduce", "reduce", "reduce_scatter"):
        redirect_if(groups.is_ours, public, name, _by_stream(name))
    redirect_if(groups.is_ours, public, "wait", lambda *_, **__: None)
    public.ParallelEnv._device_id = 0  # a CPU build has none, and scripts read it all the same

    wrap(paddle.DataParallel, "init_reducer")(data_parallel.init_reducer)
    wrap(paddle.DataParallel, "forward")(data_parallel.forward)
    wrap(paddle.base.core.eager, "run_backward")(data_parallel.run_backward)
    wrap(paddle.optimizer.Optimizer, "_apply_optimize")(data_parallel.apply_optimize)
    utilities = importlib.import_module("paddle.distributed.fleet.utils.hybrid_parallel_util")
    ours = data_parallel.fused_allreduce_gradients
    redirect_if(groups.is_ours, utilities, ours.__name__, ours)


def _by_stream(name: str) -> Function:
    def call(*arguments: Any, **named: Any) -> Any:
        if "tensor_list" in named:
            named["tensor_or_tensor_list"] = named.pop("tensor_list")
        return getattr(stream, name)(*arguments, **named)

    return call
