"""Tunes this process for training on the CPU, and leaves alone whatever the user has set."""

import ctypes
import functools
import os
import re
from pathlib import Path

from .settings import wants_tuning

# glibc's numbers for them, with our values. Blocks up to the first size are kept for the next step,
# and not faulted in again. The pad is only address space, and keeps other threads' heaps alive.
_MALLOC = {
    "mmap_threshold": (-3, 256 << 20),
    "trim_threshold": (-1, 1 << 30),
    "top_pad": (-2, 64 << 20),
}
_ARENA_MAX = -8
_MKL_TYPE = "MKL_DEBUG_CPU_TYPE"
_MKL_CHOICES = _MKL_TYPE, "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS"
# MKL's code paths, best first, with what they need.
_MKL_PATHS = {
    7: ("AVX-512", "avx2 fma bmi2 avx512f avx512cd avx512bw avx512dq avx512vl"),
    5: ("AVX2", "avx2 fma bmi1 bmi2"),
}
# Paddle's flags: what each gives, its default, and our value.
_FLAGS = {
    "FLAGS_enable_pir_in_executor_trace_run": ("PIR ops run in program order", False, True),
    "FLAGS_new_executor_sequential_run": ("legacy ops run in program order", False, True),
    # Or else the executor wakes a thread for each tensor.
    "FLAGS_eager_delete_tensor_gb": ("temporaries are freed 2 MiB at a time", 0.0, 2**-9),
}

_done: dict[str, str] = {}


def tune_process(threads: int = 1) -> dict[str, str]:
    """Says for each part what was done, or why not. Only the first call does anything."""
    if not wants_tuning():
        return {"tuning": "off, by PADDLE_COLLECTIVE_TUNE"}
    if not _done:
        _done["allocator"], _done["math library"] = _allocator(threads), _math_library()
        _done["executor"] = _executor()
    return _done


def tune_math_library() -> None:
    """Only that part, which cannot wait until something has been computed."""
    if wants_tuning():
        _math_library()


def processor() -> dict[str, str]:
    """The fields that /proc/cpuinfo has for the first core, or none."""
    try:
        first = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    except OSError:
        return {}
    return dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))


def _allocator(threads: int) -> str:
    names = (*_MALLOC, "mmap_max")
    given = [name for each in names if (name := f"MALLOC_{each.upper()}_") in os.environ]
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    given += [name for each in names if (name := f"glibc.malloc.{each}") in tunables]
    if given:
        return f"left as {given[0]} has set it"
    process = ctypes.CDLL(None)
    if not (_is_glibc_malloc(process) and all(process.mallopt(*each) for each in _MALLOC.values())):
        return "left as it is: it is not glibc's, or refuses our settings"
    # Each arena would keep a step's memory, and Paddle runs ops on several threads in turn.
    if "MALLOC_ARENA_MAX" not in os.environ and "glibc.malloc.arena_max" not in tunables:
        process.mallopt(_ARENA_MAX, threads)
    return "keeps freed blocks under 256 MiB for the next step"


def _is_glibc_malloc(process: ctypes.CDLL) -> bool:
    """Another allocator, preloaded, may still have a mallopt."""
    if not hasattr(process, "__libc_malloc"):
        return False
    own, glibcs = (ctypes.cast(process[n], ctypes.c_void_p) for n in ("malloc", "__libc_malloc"))
    return own.value == glibcs.value


@functools.cache
def _math_library() -> str:
    import paddle

    if given := [name for name in _MKL_CHOICES if os.environ.get(name)]:
        return f"left as {given[0]} has set it"
    fields, library = processor(), Path(paddle.__file__).parent / "libs/libmklml_intel.so"
    flags = set(fields.get("flags", "").split())
    paths = [number for number, (_, needs) in _MKL_PATHS.items() if flags >= set(needs.split())]
    if fields.get("vendor_id") != "AuthenticAMD" or not paths or not library.exists():
        return "left as it is: only MKL on an AMD processor with AVX2 needs help"
    mkl, best = ctypes.CDLL(str(library)), paths[0]
    # MKL reads it once. Children must not inherit it, because they may run on other hosts.
    os.putenv(_MKL_TYPE, str(best))
    chosen = mkl.mkl_serv_cpu_detect()
    mkl.mkl_vml_serv_cpu_detect()
    os.unsetenv(_MKL_TYPE)
    if chosen == best:
        return f"MKL runs its {_MKL_PATHS[best][0]} kernels on this AMD processor"
    return (
        "too late, and slow: MKL had already computed something. Call transpile(), compile() or "
        "patch_fleet() before that, "
        f"or set {_MKL_TYPE}={best} on this host"
    )


def _executor() -> str:
    import paddle

    said, known = [], paddle.base.core.globals()
    for name, (gain, default, ours) in _FLAGS.items():
        if name in os.environ or known[name] != default:
            said.append(f"{name} is left at {known[name]}")
        else:
            known[name] = ours
            said.append(gain)
    return "; ".join(said)
