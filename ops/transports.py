"""The transports between hosts, and what adds each to the table in csrc/core/transport."""

import ctypes
import functools
import os
import warnings
from collections.abc import Sequence

from ._core import MESSAGE_BYTES, set_message_bytes
from .cost_model import CostModel
from .loader import SOURCES, Recipe, build, command_in, load_shim, warning_arguments

FABRIC_ADVICE = "`apt install libfabric-dev` or `dnf install libfabric-devel`"


def fabric_recipe() -> Recipe:
    files = map(str, sorted(SOURCES.glob("fabric/*.cc")))
    arguments = ["-std=c++17", "-O2", "-shared", "-fPIC", *warning_arguments(), f"-I{SOURCES}"]
    return Recipe(
        "fabric",
        command_in("CXX") or ["c++"],
        [*arguments, *files, f"-L{SOURCES.parent}", "-lpaddle_collective_core", "-lfabric"],
        missing="Install a C++17 compiler, or set CXX to the one that you have",
        needs=f'for backend="libfabric" its headers, 1.9 or later: {FABRIC_ADVICE}',
    )


@functools.cache
def load_fabric() -> ctypes.CDLL:
    # A provider's library would otherwise take over SIGINT and SIGTERM as it is loaded.
    os.environ.setdefault("IPATH_NO_BACKTRACE", "1")
    # Data loaders fork. Before Linux 5.12 that would part the device from registered memory.
    for name in ("RDMAV_FORK_SAFE", "FI_EFA_FORK_SAFE"):
        os.environ.setdefault(name, "1")
    return ctypes.CDLL(str(build(fabric_recipe())))


_LOADERS = {"gloo": load_shim, "libfabric": load_fabric}


def transport_of(backend: str) -> str:
    return backend if backend in _LOADERS else "gloo"


def load_transport(name: str, groups: Sequence[int]) -> None:
    """A job on one host needs none. Between hosts, the profile then chooses the algorithms."""
    if not any(groups):
        return
    _LOADERS[name]()
    try:
        cost = CostModel.from_env()
    except ValueError as error:
        cost = None
        warnings.warn(f"paddle-collective: {error}", RuntimeWarning, stacklevel=1)
    set_message_bytes(cost.message_bytes if cost else MESSAGE_BYTES)
