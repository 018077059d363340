"""The GPUs that our own ops run on, and the library that lets them."""

import ctypes
import functools
import os
import re
import shutil
from pathlib import Path
from typing import Any

import paddle

from .loader import (
    SOURCES,
    BuildError,
    Recipe,
    build,
    command_in,
    load_shim,
    paddle_arguments,
    warning_arguments,
)


def require_gpu() -> None:
    if not (device := paddle.device.get_device()).startswith("gpu"):
        raise ValueError(
            f"the nccl backend needs an NVIDIA GPU, but Paddle's device is {device!r}. If this "
            'machine has one, install paddlepaddle-gpu and call paddle.set_device("gpu") first. '
            'Otherwise use backend="auto".'
        )


def place_of(thread: int, threads: int) -> Any:
    """For a replica's executor. None stands for the device that Paddle has selected."""
    if threads == 1:
        return None
    if len(places := paddle.static.cuda_places()) < threads:
        raise RuntimeError(
            f"each of {threads} threads needs a GPU of its own, but this process has "
            f"{len(places)}. List more in FLAGS_selected_gpus, or pass fewer threads."
        )
    return places[thread]


@functools.cache
def load_gpu_ops() -> None:
    """Let the `pdc_*` ops take tensors on a GPU."""
    shim = load_shim()
    find = ctypes.CDLL(str(build_gpu_ops())).pdc_gpu_support
    find.restype = ctypes.c_void_p
    if not (support := find()):
        raise BuildError(
            "this Paddle lacks the CUDA functions that the nccl backend calls. Install "
            'paddlepaddle-gpu, or use backend="paddle".'
        )
    shim.pdc_use_gpu_support(ctypes.c_void_p(support))


def build_gpu_ops() -> Path:
    """Return the compiled library, compiling it if the cache does not have it."""
    return build(gpu_recipe())


def gpu_recipe() -> Recipe:
    compiling, linking = paddle_arguments()
    targets = (
        f"-gencode=arch=compute_{each},code=[sm_{each},compute_{each}]" for each in architectures()
    )
    arguments = [
        *("--options-file", str(SOURCES / "cuda/nvcc.options"), "-shared", *targets, *compiling),
        *(str(SOURCES / name) for name in ("cuda/all.cu", "paddle/gpu/support.cc")),
        *linking,
    ]
    if warnings := warning_arguments():
        arguments += ["-Werror", "all-warnings", "-Xcompiler", ",".join(warnings)]
    named, home = (os.environ.get(each, "") for each in ("CUDACXX", "CUDA_HOME"))
    places = home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc"
    found = (each for each in places if shutil.which(each))
    return Recipe(
        "gpu",
        command_in("CUDACXX") or [next(found, "nvcc")],
        arguments,
        missing="Install the CUDA toolkit, 11.8 or later, or set CUDACXX to the path of nvcc. For "
        "an image without it, run `paddle-collective build --gpu` while it is made",
        needs="an nvcc from CUDA 11.8 on that knows these GPUs, or those in "
        "PADDLE_COLLECTIVE_CUDA_ARCHS: sm_70 needs one before CUDA 13. CUDACXX chooses it",
        variant=named + home,
    )


def architectures() -> list[str]:
    """The compute capabilities to build for, such as "80"."""
    if typed := re.findall(r"[^,;\s]+", os.environ.get("PADDLE_COLLECTIVE_CUDA_ARCHS", "")):
        kinds = {each.lower().removeprefix("sm_").replace(".", "") for each in typed}
        if not all(re.fullmatch("[0-9]{2,3}", each) for each in kinds):
            raise BuildError(
                f'PADDLE_COLLECTIVE_CUDA_ARCHS must be like "80,90", not {",".join(typed)!r}.'
            )
        return sorted(kinds)
    cuda = paddle.device.cuda
    found = {"{}{}".format(*cuda.get_device_capability(gpu)) for gpu in range(cuda.device_count())}
    return sorted(found) or ["80", "90"]
