"""The backend, timeout, weight, tuning and threads, from arguments or from the environment."""

import math
import os
from collections.abc import Callable

from .cluster import Cluster, whole_number

BACKENDS = ("auto", "shm", "gloo", "libfabric", "nccl", "paddle")
DEFAULT_TIMEOUT = 600.0
SILENCE = "PADDLE_COLLECTIVE_SILENCE"
MAX_THREADS = 256
MAX_WEIGHT = 1e15  # as in csrc/core's weights.cc


def choose_backend(backend: str | None) -> str:
    source, typed = _given("backend", backend, "auto")
    name = str(typed).strip().lower()
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, not {typed!r}.")
    return name


def choose_timeout(timeout: float | str | None) -> float:
    source, typed = _given("timeout", timeout, DEFAULT_TIMEOUT)
    allowed = "of seconds, above 0 and up to 1e9"
    return real_number(source, typed, allowed, lambda seconds: 0 < seconds <= 1e9)


def choose_silence() -> float:
    """After which an elastic job drops a rank."""
    source, typed = _given("silence", None, 10)
    return real_number(source, typed, "of seconds, from 0.1 to 3600", lambda s: 0.1 <= s <= 3600)


def choose_weight(weight: object) -> float | None:
    """None if it is to be found from the loss."""
    source, typed = _given("weight", weight, None)
    if typed is None:
        return None
    allowed = "from 0 to 1e15" + (", or a scalar of the program" if weight is not None else "")
    return real_number(source, typed, allowed, lambda number: 0 <= number <= MAX_WEIGHT)


def wants_tuning() -> bool:
    source, typed = _given("tune", None, "1")
    words = dict.fromkeys(["1", "true", "on", "yes", ""], True)
    words |= dict.fromkeys(["0", "false", "off", "no"], False)
    if (wanted := words.get(str(typed).strip().lower())) is None:
        raise ValueError(f"{source} must be 0 or 1, not {typed!r}.")
    return wanted


def real_number(name: str, typed: object, allowed: str, check: Callable[[float], bool]) -> float:
    """Read a number, or its digits, that must pass a check which `allowed` puts into words."""
    try:
        number = float(str(typed))
    except ValueError:
        number = math.nan
    if not check(number):
        raise ValueError(f"{name} must be a number {allowed}, not {typed!r}.")
    return number


def switch(name: str, typed: object) -> bool:
    if typed not in (True, False):
        raise ValueError(f"{name} must be True or False, not {typed!r}.")
    return bool(typed)


def choose_threads(threads: int | str | None) -> int:
    if threads is not None:
        return whole_number("threads", threads, 1, MAX_THREADS)
    if gpus := os.environ.get("FLAGS_selected_gpus", "").replace(",", " ").split():  # noqa: SIM112
        return len(gpus)
    return whole_number("CPU_NUM", os.environ.get("CPU_NUM") or 1, 1, MAX_THREADS)


def memory_groups(backend: str, cluster: Cluster) -> tuple[int, ...]:
    """A number for each rank. Ranks with the same one share memory, and a transport joins them."""
    if backend == "gloo":
        return tuple(range(cluster.size))
    if backend == "shm" and any(cluster.host_of):
        other = cluster.endpoints[cluster.host_of.index(1)]
        raise ValueError(
            f"the shm backend needs all ranks on one host, but {cluster.endpoints[0]} and {other} "
            'have different addresses. Use backend="auto".'
        )
    return cluster.host_of


def _given(argument: str, value: object, default: object) -> tuple[str, object]:
    """The value to use, and the name by which the user set it."""
    if value is not None:
        return argument, value
    variable = f"PADDLE_COLLECTIVE_{argument.upper()}"
    return variable, os.environ.get(variable) or default
