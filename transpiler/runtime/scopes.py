"""Reads the variables of a scope."""

from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..rewrite.emitter import handle_name
from .plan import Plan


def has_value(scope: Any, name: str) -> bool:
    variable = scope.find_var(name)
    return variable is not None and bool(variable.get_tensor()._is_initialized())


def read(scope: Any, name: str) -> NDArray[Any]:
    return np.array(scope.find_var(name).get_tensor())


def checksum(scope: Any, name: str) -> str:
    """Empty if it has no value."""
    return xxhash.xxh3_64_hexdigest(read(scope, name).tobytes()) if has_value(scope, name) else ""


def handle_in(scope: Any, plan: Plan) -> int | None:
    """None unless our own ops carry out the plan, and its startup program has run there."""
    if plan.key is None or plan.spec.backend.library or not has_value(scope, handle_name(plan.key)):
        return None
    return int(read(scope, handle_name(plan.key)).item())
