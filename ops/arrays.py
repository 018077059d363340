"""Turns whatever users give a Communicator into plain NumPy arrays over the same memory."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

DTYPES = ("float16", "bfloat16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")


def plain(given: Any, is_written: bool, name: str) -> tuple[Any, bool]:
    """An aligned, contiguous array in native order, and whether its float16 stands for bfloat16.

    What is only read is copied if it has to be.
    """
    if _is_tensor(given):
        return _over_tensor(given, is_written, name)
    if not isinstance(given, np.ndarray | np.generic) or isinstance(given, np.ma.MaskedArray):
        raise TypeError(
            f"{name} must be a NumPy array or a Paddle tensor, not {type(given).__name__}."
        )
    require_dtype(given.dtype.name, name)
    faults = {
        "read-only": isinstance(given, np.generic) or not given.flags.writeable,
        "not contiguous": not given.flags.c_contiguous,
        "not aligned": not given.flags.aligned,
        "not in this machine's byte order": not given.dtype.isnative,
    }
    for fault, is_so in faults.items():
        if is_so and is_written:
            raise ValueError(
                f"{name} is written in place, but is {fault}. Pass a copy, "
                f'np.array({name}, "{given.dtype.name}", order="C"), and read the result from that.'
            )
    array = np.require(given, given.dtype.name, ["C", "A", "E"])
    is_bfloat16 = array.dtype.name == "bfloat16"
    return array.view(np.float16) if is_bfloat16 else array, is_bfloat16


def empty_like(given: Any, shape: Sequence[int]) -> Any:
    if not _is_tensor(given):
        return np.empty(shape, given.dtype.name)
    import paddle

    # Paddle takes uint16 for bfloat16, and crashes if a tensor is made in static mode.
    memory = np.empty(shape, _dtype_of(given).replace("bfloat16", "uint16"))
    place = paddle.CPUPlace()
    with nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard(place):
        return paddle.base.core.eager.Tensor(value=memory, place=place, zero_copy=True)


def stack(parts: Sequence[Any]) -> Any:
    arrays = [plain(part, False, "each of parts") for part in parts]
    if len({(array.shape, array.dtype, is_bfloat16) for array, is_bfloat16 in arrays}) != 1:
        raise ValueError("parts must have an array for each rank, all of out's shape and dtype.")
    whole = empty_like(parts[0], (len(parts), *arrays[0][0].shape))
    np.stack([array for array, _ in arrays], out=plain(whole, True, "parts")[0])
    return whole


def _is_tensor(given: Any) -> bool:
    # A job on one host needs no Paddle, which takes seconds to import.
    return "paddle" in sys.modules and isinstance(given, sys.modules["paddle"].Tensor)


def _dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def require_dtype(dtype: str, name: str) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"{name} is {dtype}. Convert it to one of {', '.join(DTYPES)}.")


def view_of(tensor: Any, name: str = "tensor") -> Any:
    """A Paddle tensor's own memory, gaps and all. Its bfloat16 shows as float16."""
    require_dtype(dtype := _dtype_of(tensor), name)
    stored = np.dtype(dtype.replace("bfloat16", "float16"))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, stored)
    if not (tensor.is_dense() and tensor._is_initialized() and tensor.place.is_cpu_place()):
        raise ValueError(f"{name} must be a dense tensor on the CPU. Pass {name}.cpu().")
    return np.asarray(_TensorMemory(tensor, stored))


def _over_tensor(tensor: Any, is_written: bool, name: str) -> tuple[Any, bool]:
    array = view_of(tensor, name)
    if is_written and array.size and not tensor.is_contiguous():
        raise ValueError(
            f"{name} is written in place, but is not contiguous. Pass {name}.clone().contiguous(), "
            "and read the result from that."
        )
    return np.require(array, requirements="C"), _dtype_of(tensor) == "bfloat16"


class _TensorMemory:
    """Shows NumPy a tensor's memory, and keeps that alive even if the tensor gets another."""

    def __init__(self, tensor: Any, dtype: Any) -> None:
        dense = tensor.get_tensor()
        self._owner = type(dense)()
        self._owner._share_data_with(dense)
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.get_strides()),
            "typestr": dtype.str,
        }
