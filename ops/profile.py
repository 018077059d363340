"""What `paddle-collective profile` has measured, and the file that holds it."""

import itertools
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from .cluster import MAX_RANKS

FORMAT = "paddle-collective profile"
VERSION = 1
MAX_FILE_BYTES = 1 << 20
# What plans and predictions are made from. A profile may hold more.
NEEDED = ("all_reduce", "all_gather")
_UpToOne = Annotated[float, Meta(ge=0, le=1)]


@dataclass(frozen=True)
class Curve:
    """One collective's times on a ladder of sizes. A size is that of its larger buffer."""

    bytes: tuple[Annotated[int, Meta(ge=0, le=2**48)], ...]
    seconds: tuple[Annotated[float, Meta(ge=1e-12, le=1e6)], ...]


@dataclass(frozen=True)
class Machine:
    """How fast one rank computes, which decides how much of a transfer it can hide."""

    op_seconds: _UpToOne  # the executor's, for an op with nothing to do
    multiply_add_seconds: _UpToOne
    byte_seconds: _UpToOne  # to write a byte of gradient, and again to update by it
    busy: _UpToOne  # the part of a transfer's time that is lost to computing, from 0 to 1


@dataclass(frozen=True)
class Profile:
    ranks: Annotated[int, Meta(ge=2, le=MAX_RANKS)]
    hosts: Annotated[int, Meta(ge=1)]  # with Gloo alone, each rank counts as one
    machine: Machine
    collectives: dict[str, Curve]
    transport: str = "gloo"  # the file has it in its "backend"

    @property
    def backend(self) -> str:
        if self.hosts == 1:
            return "shm"
        return self.transport if self.hosts == self.ranks else f"shm and {self.transport}"

    def save(self, path: Path) -> None:
        head = {"format": FORMAT, "version": VERSION, "backend": self.backend}
        unfinished = path.with_name(f".{path.name}.{os.getpid()}")
        fields = asdict(self)
        del fields["transport"]
        unfinished.write_text(json.dumps(head | fields, indent=1) + "\n")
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
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it has no "format" of "{FORMAT}"')
    if (version := document.get("version")) != VERSION:
        raise ValueError(
            f"it has version {version!r:.40}, and this release reads version {VERSION}"
        )
    is_fabric = "libfabric" in str(document.get("backend")).lower()
    document["transport"] = "libfabric" if is_fabric else "gloo"
    profile = msgspec.convert(document, Profile, strict=False)  # its errors are ValueErrors
    if profile.hosts > profile.ranks or not profile.collectives.keys() >= {*NEEDED}:
        raise ValueError(
            f"it needs no more hosts than ranks, and curves for {' and '.join(NEEDED)}"
        )
    for name, curve in profile.collectives.items():
        if not len(curve.bytes) == len(curve.seconds) >= 2:
            raise ValueError(f"{name:.40} needs as many seconds as bytes, and two or more of each")
        if any(smaller >= larger for smaller, larger in itertools.pairwise(curve.bytes)):
            raise ValueError(f"the sizes of {name:.40} must rise")
    return profile
