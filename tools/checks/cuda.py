"""What backend="nccl" needs. A build of Paddle without CUDA needs none of it."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from ...ops.settings import choose_backend
from .finding import Finding, failure
from .installation import check_cache, output_of, without_compiler
from .probe import Facts, Library, ProbeError, ask_nccl_version

_OLDEST_NVCC = 11, 8
_OLDEST_NCCL = 21900  # as in csrc/cuda/libraries.h


def check_all(facts: Facts) -> Iterator[Finding]:
    yield _check_gpus(facts)
    if facts.gpu_library:
        yield _check_nvcc(facts.gpu_library, is_needed=bool(facts.cuda))
        if facts.cuda:
            yield check_cache("GPU cache", facts.gpu_library)
    yield _check_nccl() if facts.cuda else Finding("NCCL", "not used by a Paddle without CUDA")


def _check_gpus(facts: Facts) -> Finding:
    if facts.gpus:
        listed = ", ".join(f"{count} x {name}" for name, count in Counter(facts.gpus).items())
        return Finding("GPU", f"{listed}; Paddle is built for CUDA {facts.cuda}")
    if facts.cuda:
        return failure(
            "GPU",
            f"Paddle is built for CUDA {facts.cuda}, but finds no GPU",
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or install the CPU build, paddlepaddle.",
        )
    with suppress(ValueError):  # the settings have a check of their own
        if choose_backend(None) == "nccl":
            return failure(
                "GPU",
                "PADDLE_COLLECTIVE_BACKEND is nccl, but this Paddle is built without CUDA",
                "Unset it, or replace paddlepaddle by paddlepaddle-gpu.",
            )
    return Finding("GPU", "not used by a Paddle without CUDA")


def _check_nvcc(library: Library, is_needed: bool) -> Finding:
    release = re.search(r"release (\d+)\.(\d+)", output_of(library, "--version"))
    if release and tuple(map(int, release.groups())) >= _OLDEST_NVCC:
        return Finding("nvcc", f"{shlex.join(library.compiler)}, {release[0]}")
    if not is_needed:
        return Finding("nvcc", "none from CUDA 11.8 on, and a Paddle without CUDA needs none")
    return without_compiler("nvcc", library, "is missing or is not from CUDA 11.8 or later")


def _check_nccl() -> Finding:
    # Paddle 2.6.2 ignores FLAGS_nccl_dir, and pip's NCCL has only libnccl.so.2.
    remedy = (
        "Install NCCL 2.19 or later, and add to LD_LIBRARY_PATH a folder that has it under the "
        "name libnccl.so."
    )
    try:
        code = ask_nccl_version()
    except ProbeError:
        return failure("NCCL", "Paddle cannot load it", remedy)
    if code < _OLDEST_NCCL:
        return failure("NCCL", f"it is too old: its version code is {code}", remedy)
    return Finding("NCCL", f"{code // 10000}.{code // 100 % 100}.{code % 100}")
