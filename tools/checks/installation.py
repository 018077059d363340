"""Paddle, and what it takes to compile the ops against it."""

import importlib.metadata
import os
import platform
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np

from ...ops.loader import fault_of
from .finding import Finding, failure
from .probe import Facts, Library, ProbeError

_SUPPORTED = re.compile(r"2\.6\.2(?![0-9])|3\.[0-3]\.")
_INSTALL = "`pip install 'paddlepaddle>=3,<3.4'`"
_COMPILER_SECONDS = 60
_OLDEST_GCC = 9  # as in CMakeLists.txt


def check_packages() -> Finding:
    """From pip's records alone, so that it also explains a Paddle that cannot be imported."""
    found = [
        each
        for each in importlib.metadata.distributions()
        if re.fullmatch("paddlepaddle([-_].+)?", each.metadata["Name"] or "", re.IGNORECASE)
    ]
    if not found:
        return Finding("packages", "pip has no record of Paddle")
    # One that lies in a later folder of the path is hidden, and does no harm.
    folder = found[0].locate_file("")
    builds = sorted({(each.name, each.version) for each in found if each.locate_file("") == folder})
    listed = " and ".join(map(" ".join, builds))
    if len(builds) > 1:
        names = " ".join(dict(builds))
        return failure(
            "packages",
            f"{listed} are installed over each other in {folder}",
            f"Run `pip uninstall {names}`, and install only the one that you want.",
        )
    if builds[0][1].startswith("2.") and int(np.__version__.partition(".")[0]) >= 2:
        return failure(
            "packages",
            f"{listed} crashes with NumPy {np.__version__}",
            "Run `pip install 'numpy<2'`.",
        )
    python = platform.python_version()
    return Finding("packages", f"{listed}, with NumPy {np.__version__}, on Python {python}")


def broken_paddle(error: ProbeError) -> Finding:
    return failure(
        "Paddle",
        f"it cannot be imported ({error}), so the compiler, the cache and CUDA are not checked",
        f"Mend any failure above, or install it afresh, as by {_INSTALL}.",
    )


def check_paddle(facts: Facts) -> Finding:
    if not _SUPPORTED.match(facts.version):
        fault = f"{facts.version} is not supported, only 2.6.2 and 3.0 to 3.3"
        return failure("Paddle", fault, f"Install one of those, as by {_INSTALL}.")
    return Finding(
        "Paddle", f"{facts.version}, with {'PIR' if facts.uses_pir else 'the legacy IR'}"
    )


def check_compiler(shim: Library) -> Finding:
    # One header shows that the driver has its C++ half, and whose standard library it uses.
    macros = output_of(shim, "-std=c++17", "-dM", "-E", "-include", "cstddef", "-xc++", os.devnull)
    if not (version := re.search('__VERSION__ "(.*)"', macros)):
        return without_compiler("compiler", shim, "is missing or is not a C++17 compiler")
    # Paddle's interface passes libstdc++'s types, so clang's own library will not do.
    release = re.search(r"_GLIBCXX_RELEASE (\d+)", macros)
    if not release or int(release[1]) < _OLDEST_GCC:
        fault = f"is version {version[1]}, without the libstdc++ of g++ {_OLDEST_GCC} or later"
        remedy = f"Set CXX to g++ {_OLDEST_GCC} or later, or to a clang that uses its libstdc++"
        return without_compiler("compiler", shim._replace(missing=remedy), fault)
    return Finding("compiler", f"{shlex.join(shim.compiler)}, version {version[1]}")


def output_of(library: Library, *words: str) -> str:
    """Of its compiler; empty if that is missing or fails."""
    try:
        return subprocess.check_output(
            [*library.compiler, *words],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            text=True,
            errors="replace",
            timeout=_COMPILER_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def without_compiler(subject: str, library: Library, fault: str) -> Finding:
    fault = f"`{shlex.join(library.compiler)}` {fault}"
    if not fault_of(Path(library.path)):
        return Finding(subject, f"{fault}, but the cache has what it would compile")
    return failure(subject, fault, f"{library.missing}.")


def obstacle_to_writing(folder: Path) -> Path | None:
    """What keeps this process from making the folder and files in it."""
    nearest = next(filter(os.path.lexists, [folder, *folder.absolute().parents]))
    return None if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK) else nearest


def check_cache(subject: str, library: Library) -> Finding:
    path = Path(library.path)
    obstacle = obstacle_to_writing(path.parent)
    if not (fault := fault_of(path)):
        folder = "read-only" if obstacle else "writable"
        return Finding(subject, f"{path} is built, in a {folder} folder")
    if not obstacle:
        return Finding(subject, f"{path} {fault}, and its folder is writable: a job compiles it")
    return failure(
        subject,
        f"{path} {fault}, and {obstacle} is not a folder that you can write to",
        "Set PADDLE_COLLECTIVE_CACHE to one that is, or to one that `paddle-collective build` "
        "has filled.",
    )
