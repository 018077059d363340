"""Compiles the custom ops against the installed Paddle, once, and registers them."""

import ctypes
import functools
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import platformdirs
import xxhash

_PACKAGE = Path(__file__).parent
SOURCES = _PACKAGE / "csrc"
_BUILD_SECONDS = 600
_SEAL_BYTES = 16


class BuildError(RuntimeError):
    """The custom ops could not be compiled."""


class Recipe(NamedTuple):
    name: str
    compiler: list[str]
    arguments: list[str]
    missing: str  # what to do if there is no such compiler
    needs: str  # what the sources need beside Paddle
    variant: str = ""  # what else calls for a build of its own


@functools.cache
def load_shim() -> ctypes.CDLL:
    return ctypes.CDLL(str(build_shim()))


def register_ops(declared: Iterable[tuple[str, bool, Sequence[str]]]) -> None:
    """Make the shim's ops known to Paddle, with those that its `pdc_declare_op` makes of these."""
    from paddle.utils.cpp_extension import extension_utils

    for type_, writes, numbers in declared:
        names = (ctypes.c_char_p * len(numbers))(*map(str.encode, numbers))
        load_shim().pdc_declare_op(type_.encode(), writes, len(numbers), names)
    extension_utils.load_op_meta_info_and_register_op(str(build_shim()))


def build_shim() -> Path:
    """Return the compiled shim, compiling it if the cache does not have it."""
    return build(shim_recipe())


def shim_recipe() -> Recipe:
    compiling, linking = paddle_arguments()
    arguments = [
        *("-std=c++17", "-O2", "-shared", "-fPIC", *warning_arguments(), *compiling),
        # Paddle's float16.h would define it again without a value, which libstdc++ 16 cannot read.
        "-U__SSE2__",
        # As one file, because most of the time goes into Paddle's headers.
        *(word for file in sorted(SOURCES.glob("paddle/*.cc")) for word in ("-include", str(file))),
        *("-xc++", os.devnull, *linking),
        *(["-DPDC_HAS_ONEDNN", "-l:libdnnl.so.3"] if has_onednn() else []),
    ]
    return Recipe(
        "shim",
        command_in("CXX") or ["c++"],
        arguments,
        missing="Install a C++17 compiler (`apt install g++` or `dnf install gcc-c++`), or set "
        "CXX to the one that you have. For an image without one, run `paddle-collective build` "
        "while it is made",
        needs="g++ 9 or later, or clang with its libstdc++; set CXX to choose one",
    )


def has_onednn() -> bool:
    import paddle

    return (Path(paddle.__file__).parent / "libs/libdnnl.so.3").exists()


def warning_arguments() -> list[str]:
    """Only in our own checks: a user's compiler may know a warning that ours does not."""
    return ["-Wall", "-Wextra", "-Werror"] if os.environ.get("PDC_WERROR") == "1" else []


def command_in(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(
            f"{variable} must be a command as a shell reads it, not {os.environ[variable]!r}."
        ) from error


def cached_path(recipe: Recipe) -> Path:
    """Where the library is, or will be once it has been compiled."""
    cache = Path(
        os.environ.get("PADDLE_COLLECTIVE_CACHE")
        or platformdirs.user_cache_dir("paddle-collective")
    ).absolute()
    return cache / f"{recipe.name}-{_cache_key(recipe)}.so"


def build(recipe: Recipe) -> Path:
    library = cached_path(recipe)
    cache = library.parent
    if not (fault := fault_of(library)):
        return library
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # All ranks start together: one compiles, and the others find its result.
        lock = filelock.FileLock(library.with_suffix(".lock"), timeout=_BUILD_SECONDS)
        try:
            held = lock.acquire(timeout=1)
        except filelock.Timeout:
            print("paddle-collective: waiting for another process's compiler", file=sys.stderr)
            held = lock.acquire()
        with held:
            if fault := fault_of(library):
                _compile(recipe, library, fault)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(
            f"cannot build paddle-collective's ops in {cache}, where {library.name} {fault}: "
            f"{error}. Set PADDLE_COLLECTIVE_CACHE to a folder that you can write to."
        ) from error
    return library


def fault_of(library: Path) -> str:
    """Why it must be compiled, such as "is damaged"; empty if it can be loaded."""
    try:
        content = library.read_bytes()
    except OSError:
        # Unlike Path.exists, this also answers in a folder that is closed to us.
        return "cannot be read" if os.path.exists(library) else "is not built yet"
    return "" if content[-_SEAL_BYTES:] == _seal(content[:-_SEAL_BYTES]) else "is damaged"


def _seal(code: bytes) -> bytes:
    """Ends a library, where the dynamic loader ignores it, so one rename or copy carries both."""
    return xxhash.xxh3_128_digest(code)


def paddle_arguments() -> tuple[list[str], list[str]]:
    """For compiling and for linking against Paddle and our core. nvcc takes them too."""
    import paddle

    root = Path(paddle.__file__).parent
    folders = (root / "base", root / "libs", _PACKAGE)
    # Paddle has spread itself over these libraries differently in each version.
    known = ("phi_core", "phi", "common")
    libraries = [name for name in known if (root / f"libs/lib{name}.so").exists()]
    compiling = [
        *("-DPADDLE_NO_PYTHON", "-DPADDLE_WITH_CUSTOM_KERNEL"),
        *(f"-I{SOURCES}", f"-I{SOURCES / 'paddle'}"),
        *("-isystem", str(root / "include"), "-isystem", str(root / "include/third_party")),
    ]
    # With no run path: whoever loads the result has imported all of these.
    return compiling, [
        *(f"-L{folder}" for folder in folders),
        *("-l:libpaddle.so", *(f"-l{name}" for name in libraries), "-lpaddle_collective_core"),
        *("-Xlinker", "--no-undefined"),
    ]


def _cache_key(recipe: Recipe) -> str:
    """Of all that goes into the library, but not of where we or Paddle are installed."""
    import paddle

    root = Path(paddle.__file__).parent
    build = paddle.__version__, paddle.version.commit, (root / "base/libpaddle.so").stat().st_size
    words = [each.replace(str(root), "").replace(str(_PACKAGE), "") for each in recipe.arguments]
    digest = hashlib.sha256(repr((build, words, recipe.variant)).encode())
    folders = [Path(each[2:]) for each in recipe.arguments if each.startswith("-I")]
    files = [Path(each) for each in recipe.arguments if os.path.isfile(each)]
    for file in files:  # which grows by what they include
        digest.update(text := file.read_bytes())
        for name in re.findall(r'^#include ["<](.+)[">]', text.decode(), re.MULTILINE):
            found = (folder.joinpath(name).resolve() for folder in (file.parent, *folders))
            files += [each for each in found if each not in files and each.is_file()]
    return digest.hexdigest()[:16]


def _compile(recipe: Recipe, library: Path, fault: str) -> None:
    compiler = recipe.compiler[0]
    if shutil.which(compiler) is None:
        raise BuildError(
            f"paddle-collective must compile its ops, because {library} {fault}, but found no "
            f"`{compiler}`. {recipe.missing}."
        )
    print(f"paddle-collective: compiling the ops, once, as {library} {fault}", file=sys.stderr)
    # A folder for each attempt, because the compiler of a killed rank may still be writing.
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=library.parent) as folder:
        unfinished = Path(folder, library.name)
        done = subprocess.run(
            [*recipe.compiler, *recipe.arguments, "-o", unfinished],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_BUILD_SECONDS,
            check=False,
        )
        if done.returncode != 0:
            raise BuildError(
                f"`{compiler}` could not compile paddle-collective's ops. They need Paddle 2.6.2 "
                f"or 3.0 to 3.3, and {recipe.needs}.\n{done.stderr[-4000:]}"
            )
        with unfinished.open("r+b") as file:
            file.write(_seal(file.read()))
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(library)
