"""The processor and the kernel."""

import mmap
import os
import platform
import shutil

from ...ops.process import processor
from .finding import Finding, failure

_TRIAL_BYTES = 1 << 20


def check_simd() -> Finding:
    """The flag by which csrc/core/kernels/avx2.h chooses. All kernels give the same bits."""
    if not (fields := processor()):
        return Finding("SIMD", "unknown, and the kernels run on any processor")
    if "avx2" in fields.get("flags", "").split():
        return Finding("SIMD", "AVX2")
    return Finding("SIMD", f"this {platform.machine()} has no AVX2, so the portable kernels run")


def check_shared_memory() -> Finding:
    try:
        with open(os.memfd_create("paddle-collective"), "r+b") as file:
            os.posix_fallocate(file.fileno(), 0, _TRIAL_BYTES)
            mmap.mmap(file.fileno(), _TRIAL_BYTES).close()
    except OSError as error:
        return failure(
            "shared memory",
            f"cannot make and map a memfd: {error.strerror}",
            "Allow memfd_create and fallocate in the container's seccomp profile, and check its "
            "limits. Or set PADDLE_COLLECTIVE_BACKEND=gloo.",
        )
    except AttributeError:
        return Finding("shared memory", "not checked: this Python is built without memfd_create")
    return Finding("shared memory", "memfd_create works")


def describe_dev_shm() -> Finding:
    try:
        room = f"{shutil.disk_usage('/dev/shm').free >> 20:,} MiB free"
    except OSError as error:
        room = str(error.strerror)
    users = "Paddle's DataLoader workers and NCCL use it, but our shared memory is not there"
    return Finding("/dev/shm", f"{room}; {users}")
