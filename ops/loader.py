"""Compiles the custom ops against the installed Paddle, once, and registers them."""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import platformdirs

_PACKAGE = Path(__file__).parent
_SOURCES = _PACKAGE / "csrc"
_BUILD_SECONDS = 600


class BuildError(RuntimeError):
    """The custom ops could not be compiled."""


@functools.cache
def load_ops() -> None:
    """Make the `pdc_*` ops known to Paddle."""
    from paddle.utils.cpp_extension import extension_utils

    extension_utils.load_op_meta_info_and_register_op(str(build_shim()))


def build_shim() -> Path:
    """Return the compiled shim, compiling it if the cache does not have it."""
    cache = Path(
        os.environ.get("PADDLE_COLLECTIVE_CACHE")
        or platformdirs.user_cache_dir("paddle-collective")
    ).absolute()
    arguments = _compiler_arguments()
    shim = cache / f"shim-{_cache_key(arguments)}.so"
    if shim.exists():
        return shim
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # All ranks start together: one compiles, and the others find its result.
        with filelock.FileLock(shim.with_suffix(".lock"), timeout=_BUILD_SECONDS):
            if not shim.exists():
                _compile(arguments, shim)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(
            f"cannot build paddle-collective's ops in {cache}: {error}. "
            "Set PADDLE_COLLECTIVE_CACHE to a folder that you can write to."
        ) from error
    return shim


def _compiler_arguments() -> list[str]:
    import paddle

    root = Path(paddle.__file__).parent
    folders = (root / "base", root / "libs", _PACKAGE)
    # Paddle has spread itself over these libraries differently in each version.
    known = ("phi_core", "phi", "common")
    libraries = [name for name in known if (root / f"libs/lib{name}.so").exists()]
    return [
        *("-std=c++17", "-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"),
        *("-DPADDLE_NO_PYTHON", "-DPADDLE_WITH_CUSTOM_KERNEL"),
        *(f"-I{_SOURCES}", f"-I{_SOURCES / 'paddle'}"),
        *("-isystem", str(root / "include"), "-isystem", str(root / "include/third_party")),
        # As one file, because most of the time goes into Paddle's headers.
        *(
            word
            for file in sorted(_SOURCES.glob("paddle/*.cc"))
            for word in ("-include", str(file))
        ),
        *("-xc++", os.devnull),
        *(f"-L{folder}" for folder in folders),
        *(word for folder in folders for word in ("-Xlinker", f"-rpath={folder}")),
        *("-l:libpaddle.so", *(f"-l{name}" for name in libraries), "-lpaddle_collective_core"),
        "-Wl,--no-undefined",
    ]


def _cache_key(arguments: list[str]) -> str:
    import paddle

    digest = hashlib.sha256(repr((paddle.__version__, paddle.version.commit, arguments)).encode())
    for source in sorted(_SOURCES.rglob("*")):
        if source.is_file():
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _compile(arguments: list[str], shim: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise BuildError(
            f"paddle-collective compiles its ops on first use, but found no `{compiler[0]}`. "
            "Install a C++17 compiler (`apt install g++` or `dnf install gcc-c++`), "
            "or set CXX to the one that you have."
        )
    print(f"paddle-collective: compiling the ops, once, into {shim.parent}", file=sys.stderr)
    unfinished = shim.with_suffix(".unfinished")
    done = subprocess.run(
        [*compiler, *arguments, "-o", unfinished],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_BUILD_SECONDS,
        check=False,
    )
    if done.returncode != 0:
        raise BuildError(
            f"`{compiler[0]}` could not compile paddle-collective's ops. They need Paddle 2.6.2 or "
            "3.0 to 3.3, and a C++17 compiler such as g++ 12; set CXX to choose one.\n"
            + done.stderr[-4000:]
        )
    unfinished.replace(shim)
