"""Paddle gives bfloat16 as its bits, which are the top half of a float32."""

from typing import Any

import numpy as np

from .store import Array


def stored_as(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else dtype


def widened(values: Array, dtype: str = "float64") -> Array:
    if values.dtype == "uint16":
        values = (values.astype("uint32") << 16).view("float32")
    return values.astype(dtype, copy=False)


def narrowed(values: Array, dtype: Any) -> Array:
    if dtype in ("uint16", "bfloat16"):
        bits = np.asarray(values, "float32").view("uint32")
        values, dtype = (bits + 0x7FFF + (bits >> 16) % 2) >> 16, "uint16"  # ties go to even
    return np.asarray(values).astype(dtype, copy=False)
