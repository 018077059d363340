"""Paddle's random generator for the CPU."""

import ctypes
import functools

import numpy as np

from ....ops.loader import load_shim
from .store import Array


@functools.cache
def _shim() -> ctypes.CDLL:
    """Paddle 2.6 shows Python only the seed of its generator, and not how far it has come."""
    shim = load_shim()
    shim.pdc_generator_state.restype = ctypes.c_char_p
    return shim


def generator_state() -> Array:
    return np.frombuffer(_shim().pdc_generator_state(), "uint8")


def restore_generator(state: Array) -> None:
    _shim().pdc_set_generator_state(state.tobytes())
