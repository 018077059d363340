"""Asks Paddle in a process of its own, because a broken install crashes whoever imports it."""

import ctypes
import json
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ...ops import loader
from ...ops.process import tune_process

_SECONDS = 300  # a GPU build has 3 GB to load
_ANSWER = "paddle-collective answers: "  # Paddle prints too


class ProbeError(RuntimeError):
    pass


class Library(NamedTuple):
    """One that we compile on first use."""

    path: str
    compiler: list[str]
    missing: str  # what to do if there is no such compiler


class Facts(NamedTuple):
    version: str
    uses_pir: bool
    cuda: str | None  # the version that Paddle was built for
    gpus: list[str]
    bad_variables: list[str]  # why a library is None, or nothing is tuned
    tuning: dict[str, str]  # what transpile() would do to its process
    shim: Library | None
    gpu_library: Library | None


def ask_paddle() -> Facts:
    *plain, shim, gpu_library = _ask("paddle")
    return Facts._make([*plain, *(each and Library(*each) for each in (shim, gpu_library))])


def ask_nccl_version() -> int:
    """NCCL's own code for it, such as 21903 for 2.19.3."""
    return int(_ask("nccl"))


def _ask(question: str) -> Any:
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__, question],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise ProbeError(f"no answer in {_SECONDS} s") from None
    if done.returncode < 0:
        raise ProbeError(f"it crashed: {signal.strsignal(-done.returncode)}")
    _, found, answer = done.stdout.partition(_ANSWER)
    if done.returncode or not found:
        raise ProbeError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
    return json.loads(answer.partition("\n")[0])


def _facts() -> Facts:
    import paddle

    from ...ops.gpu import gpu_recipe

    bad_variables = []

    def library(make: Callable[[], loader.Recipe]) -> Library | None:
        try:
            recipe = make()
        except loader.BuildError as error:
            bad_variables.append(str(error))
            return None
        return Library(str(loader.cached_path(recipe)), recipe.compiler, recipe.missing)

    try:
        tuning = tune_process()
    except ValueError as error:
        bad_variables.append(str(error))
        tuning = {}
    paddle.enable_static()
    cuda = paddle.device.cuda
    return Facts(
        paddle.__version__,
        isinstance(paddle.static.default_main_program(), paddle.pir.Program),
        paddle.version.cuda() if paddle.is_compiled_with_cuda() else None,
        [cuda.get_device_name(gpu) for gpu in range(cuda.device_count())],
        bad_variables,
        tuning,
        library(loader.shim_recipe),
        library(gpu_recipe),
    )


def _nccl_version() -> int:
    """Through the function that csrc/paddle/gpu/support.cc calls, so that it is the same copy."""
    import paddle

    find = ctypes.CDLL(paddle.base.libpaddle.__file__)["_ZN3phi7dynload16GetNCCLDsoHandleEv"]
    find.restype = ctypes.c_void_p
    # Where there is none it throws a C++ exception, which ends this process.
    nccl, version = ctypes.CDLL("libnccl.so", handle=find()), ctypes.c_int()
    nccl.ncclGetVersion(ctypes.byref(version))
    return version.value


if __name__ == "__main__":
    answer_to: dict[str, Callable[[], object]] = {"paddle": _facts, "nccl": _nccl_version}
    print(_ANSWER + json.dumps(answer_to[sys.argv[1]]()), flush=True)
