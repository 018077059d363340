"""The PADDLE_COLLECTIVE_* settings, read by the code that reads them in a job."""

import difflib
import os
from collections.abc import Callable
from pathlib import Path

from ...ops import key
from ...ops.cost_model import CostModel
from ...ops.settings import choose_backend, choose_silence, choose_timeout, choose_weight
from .finding import Finding, failure
from .installation import obstacle_to_writing

_PREFIX = "PADDLE_COLLECTIVE_"
_KNOWN = [
    _PREFIX + name
    for name in (
        "BACKEND",
        "TIMEOUT",
        "SILENCE",
        "TIMELINE",
        "PROFILE",
        "CACHE",
        "CUDA_ARCHS",
        "TUNE",
        "WEIGHT",
    )
] + [key.VARIABLE]


def check_all(faults_of_builds: list[str]) -> list[Finding]:
    found = [failure("settings", fault) for fault in faults_of_builds]
    readers: list[Callable[[], object]] = [
        lambda: choose_backend(None),
        lambda: choose_timeout(None),
        lambda: choose_weight(None),
        choose_silence,
        CostModel.from_env,
    ]
    for read in readers:
        try:
            read()
        except ValueError as error:
            found.append(failure("settings", error))
    timeline = os.environ.get(f"{_PREFIX}TIMELINE")
    if timeline and (obstacle := obstacle_to_writing(Path(timeline))):
        fault = f"{obstacle} is not a folder that you can write to"
        found.append(failure("settings", fault, f"Set {_PREFIX}TIMELINE to one that is."))
    given = sorted(name for name in os.environ if name.startswith(_PREFIX))
    for name in given:
        if name not in _KNOWN:
            [nearest] = difflib.get_close_matches(name.upper(), _KNOWN, n=1, cutoff=0)
            remedy = f"Unset it, or rename it: the nearest is {nearest}."
            found.append(failure("settings", f"nothing reads {name}", remedy))
    listed = " ".join(
        f"{name}=(hidden)" if name == key.VARIABLE else f"{name}={os.environ[name]!r}"
        for name in given
    )
    return found or [Finding("settings", listed or f"no {_PREFIX}* is set")]
