"""What a process that has transpiled a program does when it ends.

Training that bypasses our ops cannot be seen from inside them, so it is looked for here.
"""

import atexit
import os
import sys
import warnings
from collections.abc import Iterator

from ...ops._core import Stage, stage_of
from ...ops.cluster import under_launcher
from ...ops.exiting import leave_jobs_at_exit
from ..ir import adapter_for
from ..plan import Plan

plans: list[Plan] = []  # all that this process has made


def prepare_for_exit(plan: Plan) -> None:
    if not plans:
        atexit.register(_warn, os.getpid())
    plans.append(plan)
    leave_jobs_at_exit()


def _warn(pid: int) -> None:
    if os.getpid() != pid or hasattr(sys, "last_value"):
        return  # a forked child, or a script that has already shown its error
    for doubt in _doubts():
        warnings.warn(f"paddle-collective: {doubt}", RuntimeWarning, stacklevel=1)


def _doubts() -> Iterator[str]:
    planned = {variable.name for plan in plans for variable in plan._decisions.variables}
    for plan in plans:
        if plan._key is None or plan._decisions.replicas == 1:
            continue
        stage = stage_of(plan._key)
        if stage is Stage.NOT_STARTED and not under_launcher():
            continue  # transpiled only to be looked at
        # Steps of Paddle's own ops cannot be seen.
        if stage is not Stage.TRAINING and not plan._decisions.library:
            yield (
                "the transpiled program never ran a step. If this script trained a clone() made "
                "before transpile(), each rank trained alone. Train plan.main_program, or make "
                "the copy after transpile()."
            )
        # Every optimizer leaves its rate in the startup program.
        startup = plan.startup_program
        unplanned = adapter_for(startup).initialised_by(startup) - planned
        if rates := sorted(name for name in unplanned if "learning_rate" in name):
            yield (
                f"the optimizer with the rate `{rates[0]}` is in no transpiled program. If this "
                "script ran it, each rank trained those parameters alone. Call transpile() for "
                "every training program, after its last minimize()."
            )
