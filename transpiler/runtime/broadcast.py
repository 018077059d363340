from typing import Any

import paddle

from ...ops.cluster import whole_number
from ..ir import adapter_for
from ..plan import Plan


def broadcast_parameters(plan: Plan, root: int = 0, *, scope: Any = None) -> None:
    """Give every rank the root's parameters, buffers and optimizer state. All ranks must call it.

    Use it after one rank has loaded or set weights. `scope` defaults to the global scope.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be what transpile() returned, not {type(plan).__name__}.")
    root = whole_number("root", root, 0, plan.size - 1)
    if plan._handle is None:
        return
    program = adapter_for(plan.main_program, "main_program").broadcast_program(
        plan.main_program, plan._handle, plan._decisions.broadcast, root
    )
    paddle.static.Executor(paddle.CPUPlace()).run(program, scope=scope)
