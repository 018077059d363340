"""Under LocalSGD on Paddle's own ops, notices the weights that a script sets between two steps.

Our ops do the same in csrc/core/training/replica_local.cc.
"""

from typing import Any

import numpy as np
import xxhash

from ..lowering.lowering import OUTER_VELOCITY_KEY, SNAPSHOT_KEY
from ..plan import Plan
from .scopes import has_value, read

_TENSORS_SAMPLED = 8


def accept_weights(plan: Plan, scope: Any) -> None:
    """After a step, or a change of ours."""
    plan._life_in(scope).as_left = _checksums(plan, scope)


def restart_set_weights(plan: Plan, scope: Any, place: Any) -> None:
    """Before the first step, all count as set."""
    life, now = plan._life_in(scope), _checksums(plan, scope)
    changed = [name for name in now if now[name] != life.as_left.get(name)]
    if changed and len(now) < len(plan._decisions.meeting):  # the rest may have changed too
        changed = list(plan._decisions.meeting)
    for name in changed:
        values = read(scope, name)
        scope.find_var(name + SNAPSHOT_KEY).get_tensor().set(values, place)
        if has_value(scope, name + OUTER_VELOCITY_KEY):
            scope.find_var(name + OUTER_VELOCITY_KEY).get_tensor().set(np.zeros_like(values), place)
    life.as_left = now


def _checksums(plan: Plan, scope: Any) -> dict[str, int]:
    """An outer optimizer would enlarge any change. Each read of a device makes the host wait."""
    names, is_exact = plan._decisions.meeting, plan._decisions.has_outer_optimizer
    sums = {}
    for name in names if is_exact else names[:: -(-len(names) // _TENSORS_SAMPLED) or 1]:
        tensor = scope.find_var(name).get_tensor()
        is_whole = (is_exact and plan._is_for_cpu) or not tensor.shape()
        sums[name] = xxhash.xxh3_64_intdigest(
            np.array(tensor if is_whole else tensor._slice(0, 1)).tobytes()
        )
    return sums
