"""What `paddle-collective profile` has measured, and the file that holds it."""

import itertools
import json
import math
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from .cluster import MAX_RANKS

FORMAT = "paddle-collective profile"
VERSION = 1
MAX_FILE_BYTES = 1 << 20
# What plans and predictions are made from. A profile may hold more.
NEEDED = ("all_reduce", "all_gather")


@dataclass(frozen=True)
class Curve:
    """One collective's times on a ladder of sizes. A size is that of its larger buffer."""

    bytes: tuple[int, ...]
    seconds: tuple[float, ...]


@dataclass(frozen=True)
class Machine:
    """How fast one rank computes, which decides how much of a transfer it can hide."""

    op_seconds: float  # the executor's, for an op with nothing to do
    multiply_add_seconds: float
    byte_seconds: float  # to write a byte of gradient, and again to update by it
    busy: float  # the part of a transfer's time that is lost to computing, from 0 to 1


@dataclass(frozen=True)
class Profile:
    ranks: int
    hosts: int  # with Gloo alone, each rank counts as one
    machine: Machine
    collectives: dict[str, Curve]

    @property
    def backend(self) -> str:
        return "shm" if self.hosts == 1 else "gloo" if self.hosts == self.ranks else "shm and gloo"

    def save(self, path: Path) -> None:
        head = {"format": FORMAT, "version": VERSION, "backend": self.backend}
        unfinished = path.with_name(f".{path.name}.{os.getpid()}")
        unfinished.write_text(json.dumps(head | asdict(self), indent=1) + "\n")
        unfinished.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Profile":
        """Raises a ValueError that names the file and its fault."""
        try:
            with path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise ValueError(f"it has more than {MAX_FILE_BYTES:,} bytes")
            return _parse(json.loads(content))
        except (OSError, ValueError, RecursionError) as error:
            fault = error.strerror if isinstance(error, OSError) else error
            raise ValueError(
                f"cannot use the profile {path}: {fault}. `paddle-collective profile` writes one."
            ) from None


def _parse(document: Any) -> Profile:
    if _field(document, "format") != FORMAT:
        raise ValueError(f'its "format" is not "{FORMAT}"')
    if (version := _field(document, "version")) != VERSION:
        raise ValueError(
            f"it has version {version!r:.40}, and this release reads version {VERSION}"
        )
    ranks = _number(_field(document, "ranks"), "ranks", 2, MAX_RANKS, whole=True)
    hosts = _number(_field(document, "hosts"), "hosts", 1, ranks, whole=True)
    given = _field(document, "machine")
    machine = Machine(*(_number(_field(given, f.name), f.name, 0, 1) for f in fields(Machine)))
    curves = _field(document, "collectives")
    for name in NEEDED:
        _field(curves, name)
    return Profile(
        ranks, hosts, machine, {name: _curve(curves[name], name[:40]) for name in curves}
    )


def _curve(given: Any, name: str) -> Curve:
    sizes, times = _field(given, "bytes"), _field(given, "seconds")
    if not (isinstance(sizes, list) and isinstance(times, list) and len(sizes) == len(times) >= 2):
        raise ValueError(f"{name} needs as many seconds as bytes, and two or more of each")
    curve = Curve(
        tuple(_number(size, f"each size of {name}", 0, 2**48, whole=True) for size in sizes),
        tuple(_number(time, f"each time of {name}", 1e-12, 1e6) for time in times),
    )
    if any(smaller >= larger for smaller, larger in itertools.pairwise(curve.bytes)):
        raise ValueError(f"the sizes of {name} must rise")
    return curve


def _field(holder: Any, key: str) -> Any:
    if not isinstance(holder, dict) or key not in holder:
        raise ValueError(f'it has no "{key}"')
    return holder[key]


def _number(value: Any, name: str, low: float, high: float, *, whole: bool = False) -> Any:
    if type(value) in (int, float) and low <= value <= high and (not whole or value % 1 == 0):
        return math.floor(value) if whole else value
    kind = "whole number" if whole else "number"
    raise ValueError(f"{name} must be a {kind} from {low:g} to {high:g}, not {value!r:.40}")
