"""What a process that has transpiled a program does when it ends."""

import atexit
import multiprocessing.util
import os
import sys
import warnings

from ...ops._core import Stage, leave_jobs, stage_of
from ...ops.cluster import under_launcher


def prepare_for_exit(handle: str) -> None:
    atexit.register(_warn_if_unused, handle, os.getpid())
    if multiprocessing.parent_process():
        # A forked child ends in os._exit(), which its peers would take for its death.
        multiprocessing.util.Finalize(None, leave_jobs, exitpriority=0)


def _warn_if_unused(handle: str, pid: int) -> None:
    if os.getpid() != pid or hasattr(sys, "last_value"):
        return  # a forked child, or a script that has already shown its error
    stage = stage_of(handle)
    # With no launcher and no start-up, the program was transpiled only to be looked at.
    if stage is Stage.STARTED or (stage is Stage.NOT_STARTED and under_launcher()):
        warnings.warn(
            "paddle-collective: the transpiled program never ran a step. If this script trained a "
            "clone() made before transpile(), each rank trained alone. "
            "Train plan.main_program, or make the copy after transpile().",
            RuntimeWarning,
            stacklevel=1,
        )
