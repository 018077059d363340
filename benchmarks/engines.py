"""Each library's collectives, as one rank calls them from Python."""

import atexit
import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Engine(NamedTuple):
    rank: int
    size: int
    # From a buffer, another as large, and one rank's part of such: each collective that the
    # library has, ready to call. All work on those NumPy arrays' own memory.
    calls: Callable[[Any, Any, Any], dict[str, Callable[[], Any]]]


def ours() -> Engine:
    from paddle_collective.ops import Communicator

    comm = Communicator.from_env()

    def calls(whole, other, part):
        stacked = other.reshape(comm.size, -1)
        return {
            "allreduce": lambda: comm.all_reduce(whole),
            "broadcast": lambda: comm.broadcast(whole),
            "allgather": lambda: comm.all_gather(part, out=stacked),
            "reduce-scatter": lambda: comm.reduce_scatter(other, out=part),
            "all-to-all": lambda: comm.all_to_all(whole, out=other),
            "memcpy": lambda: np.copyto(other, whole),
        }

    return Engine(comm.rank, comm.size, calls)


def mpi() -> Engine:
    from mpi4py.MPI import COMM_WORLD as comm
    from mpi4py.MPI import IN_PLACE

    def calls(whole, other, part):
        return {
            "allreduce": lambda: comm.Allreduce(IN_PLACE, whole),
            "broadcast": lambda: comm.Bcast(whole),
            "allgather": lambda: comm.Allgather(part, other),
            "reduce-scatter": lambda: comm.Reduce_scatter_block(other, part),
            "all-to-all": lambda: comm.Alltoall(whole, other),
        }

    return Engine(comm.rank, comm.size, calls)


def oneccl() -> Engine:
    ccl = ctypes.CDLL(f"{sys.prefix}/binding.so")
    rank, size = ctypes.c_int(), ctypes.c_int()
    ccl.join(ctypes.byref(rank), ctypes.byref(size))
    atexit.register(ccl.leave)

    def calls(*arrays):
        whole, other, part = (array.ctypes.data_as(ctypes.c_void_p) for array in arrays)
        count, _, each = (ctypes.c_size_t(array.size) for array in arrays)
        return {
            "allreduce": lambda: ccl.allreduce(whole, count),
            "broadcast": lambda: ccl.broadcast(whole, count),
            "allgather": lambda: ccl.allgather(part, other, each),
            "reduce-scatter": lambda: ccl.reduce_scatter(other, part, each),
            "all-to-all": lambda: ccl.alltoall(whole, other, each),
        }

    return Engine(rank.value, size.value, calls)


def _place() -> tuple[int, int]:
    return int(os.environ["PADDLE_TRAINER_ID"]), int(os.environ["PADDLE_TRAINERS_NUM"])


def deepspeed() -> Engine:
    import torch
    from deepspeed.ops.op_builder import ShareMemCommBuilder

    rank, size = _place()
    ShareMemCommBuilder().load(verbose=False).initialize(size, rank)
    all_reduce = torch.ops.deepspeed.inference_all_reduce_.default

    def calls(whole, *_):
        tensor = torch.from_numpy(whole)
        return {"allreduce": lambda: all_reduce(tensor)}

    return Engine(rank, size, calls)


def torch_gloo() -> Engine:
    import torch
    import torch.distributed as dist

    rank, size = _place()
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/store", rank=rank, world_size=size)
    atexit.register(dist.destroy_process_group)

    def calls(*arrays):
        whole, other, part = map(torch.from_numpy, arrays)
        return {
            "allreduce": lambda: dist.all_reduce(whole),
            "broadcast": lambda: dist.broadcast(whole, 0),
            "allgather": lambda: dist.all_gather_into_tensor(other, part),
            "reduce-scatter": lambda: dist.reduce_scatter_tensor(part, other),
            "all-to-all": lambda: dist.all_to_all_single(other, whole),
        }

    return Engine(rank, size, calls)


def paddle_gloo() -> Engine:
    import paddle
    import paddle.distributed as dist

    dist.init_parallel_env()

    def calls(*arrays):
        whole, other, part = (
            paddle.base.core.eager.Tensor(value=array, place=paddle.CPUPlace(), zero_copy=True)
            for array in arrays
        )
        return {
            "allreduce": lambda: dist.all_reduce(whole),
            "broadcast": lambda: dist.broadcast(whole, 0),
            "allgather": lambda: dist.stream.all_gather(other, part),
        }

    return Engine(*_place(), calls)
