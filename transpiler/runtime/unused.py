"""Catches the script that transpiles one program and then trains another."""

import atexit
import os
import sys
import warnings

from ...ops._core import Stage, stage_of
from ...ops.cluster import under_launcher


def warn_at_exit_if_unused(handle: str) -> None:
    atexit.register(_warn_if_unused, handle, os.getpid())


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
