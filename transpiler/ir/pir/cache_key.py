"""Saves the executor from printing a PIR program at every run, which it does for its cache key."""

import ctypes
import functools
from typing import Any

import paddle
from paddle.base import executor

from ....ops.loader import load_shim
from ..adapter import Program
from ..executor import notes_on, wrap


@functools.cache
def remember_cache_keys() -> None:
    """From now on a program is printed only if it has changed. The key still follows its text."""
    stamp_of = getattr(load_shim(), "pdc_stamp_of_block", None)  # Paddle 2.6 has none
    if stamp_of is None:
        return
    stamp_of.argtypes, stamp_of.restype = [ctypes.c_void_p], ctypes.c_uint64

    @wrap(executor, "_get_strong_program_cache_key_for_new_exe")
    def _(paddles: Any, program: Program, scope: Any, feed: Any, fetch_list: Any) -> Any:
        block = program.global_block() if isinstance(program, paddle.pir.Program) else None
        if block is None or block.empty() or not (values := block.front().results()):
            return paddles(program, scope, feed, fetch_list)
        stamp, notes = stamp_of(int(values[0].id, 16)), notes_on(program)
        if (known := notes.get("printed", (None, 0)))[0] != stamp:
            known = notes["printed"] = stamp, hash(str(program))
        return known[1], scope.raw_address(), executor._get_program_cache_key(feed, fetch_list)
