"""The backend and the timeout, from arguments or from the environment."""

import math
import os

from .cluster import Cluster

BACKENDS = ("auto", "shm", "gloo")
DEFAULT_TIMEOUT = 600.0


def choose_backend(backend: str | None) -> str:
    source, typed = _given("backend", backend, "auto")
    name = str(typed).strip().lower()
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, not {typed!r}.")
    return name


def choose_timeout(timeout: float | str | None) -> float:
    source, typed = _given("timeout", timeout, DEFAULT_TIMEOUT)
    try:
        seconds = float(str(typed))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e9:
        raise ValueError(
            f"{source} must be a number of seconds, above 0 and up to 1e9, not {typed!r}."
        )
    return seconds


def memory_groups(backend: str, cluster: Cluster) -> tuple[int, ...]:
    """A number for each rank. Ranks with the same one share memory, and Gloo joins the groups."""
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
