"""Gives some members another's tensors. All members call these."""

import ctypes
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
import xxhash
from numpy.typing import NDArray

from ....ops import CommunicationError
from ....ops._core import broadcast_between_steps
from ...ir.writer import COUNTER
from ...plan.state import Entry
from ...rewrite.emitter import CODEC_STEPS_KEY
from ..checkpoint.dtypes import stored_as
from ..job import Job
from ..scheduler import rate_name
from ..scopes import has_value
from .group import Group

_CHUNK_BYTES = 16 << 20


def copy_tensors(
    job: Job, group: Group, entries: Iterable[Entry], root: int, is_wanted: bool, is_atomic: bool
) -> None:
    """With `is_atomic` a failure changes nothing, which takes memory for a second copy."""
    scope, rate, is_root = job.scopes[0], rate_name(job.plan.main_program), job.plan.rank == root
    known = {each.key: (each.name, each.type.dtype) for each in entries if each.name != rate}
    if job.spec.packing:
        known["codec steps"] = f"{job.plan.key}{CODEC_STEPS_KEY}", COUNTER.dtype

    def tensor_of(key: str) -> Any:
        return scope.var(known[key][0]).get_tensor()

    def describe() -> list[tuple[str, list[int], int]]:
        keys = (key for key, (name, _) in known.items() if is_root and has_value(scope, name))
        return [(key, tensor_of(key).shape(), len(_bytes_of(tensor_of(key)))) for key in keys]

    def room_for(key: str, shape: list[int], size: int) -> NDArray[np.uint8]:
        tensor = tensor_of(key)
        if not has_value(scope, known[key][0]) or len(_bytes_of(tensor)) != size:
            tensor.set(np.zeros(shape, stored_as(known[key][1])), paddle.CPUPlace())
        if len(room := _bytes_of(tensor)) != size:
            raise CommunicationError(f"`{known[key][0]}` has another dtype than its program says.")
        return room

    digest, staged, scratch = xxhash.xxh3_64(), [], np.empty(_CHUNK_BYTES, "uint8")
    for key, shape, size in group.ranks.each(describe)[root]:
        values = None
        if is_wanted and is_atomic and key in known:
            staged.append((key, shape, values := np.empty(size, "uint8")))
        elif is_root or (is_wanted and key in known):
            values = room_for(key, shape, size)
        for first in range(0, size, _CHUNK_BYTES):
            chunk = scratch[: size - first] if values is None else values[first:][:_CHUNK_BYTES]
            broadcast_between_steps(group.handle, root, chunk)
            digest.update(chunk.data)
    if len(set(group.ranks.each(digest.hexdigest))) > 1:
        raise CommunicationError(
            f"the model of rank {root} has arrived with another checksum. Check the machines' "
            "memory and network."
        )
    for key, shape, values in staged:
        room_for(key, shape, len(values))[:] = values


def _bytes_of(tensor: Any) -> NDArray[np.uint8]:
    """Its own memory."""
    size = math.prod(tensor.shape()) * paddle.base.core.size_of_dtype(tensor._dtype())
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(tensor._ptr()))
