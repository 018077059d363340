"""The files of one checkpoint. docs/checkpoints.md describes the format."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from ...errors import CheckpointError
from .manifest import are_keys, fault_in

SHARED = "shared"
VERSION = 3
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 256 << 20
PART_BYTES = 64 << 20  # a file is closed once it holds this much, so that saving needs little

Array = np.ndarray[Any, Any]
Part = dict[str, Any]  # its "file", "bytes" and "xxh3", and the sizes of its "tensors"


@contextmanager
def touching(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot {action} {path}: {error.strerror or error}.") from error


def write_manifest(folder: Path, content: dict[str, Any]) -> str:
    """Returns its checksum."""
    checksum = _checksum(content)
    manifest = {"version": VERSION, "xxh3": checksum, "content": content}
    _write(folder / MANIFEST, json.dumps(manifest, separators=(",", ":")).encode())
    return checksum


def write_parts(folder: Path, owner: str, tensors: Iterable[tuple[str, Array]]) -> list[Part]:
    parts: list[Part] = []
    for batch in _in_batches(tensors):
        data, file = safetensors.numpy.save(batch), f"{owner}.{len(parts)}.safetensors"
        _write(folder / file, data)
        part = {"file": file, "bytes": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}
        parts.append(part | {"tensors": _sizes(batch)})
        del batch, data  # before the next are made
    return parts


def _sizes(tensors: dict[str, Array]) -> dict[str, int]:
    return {key: values.size for key, values in tensors.items()}


def _in_batches(tensors: Iterable[tuple[str, Array]]) -> Iterator[dict[str, Array]]:
    batch, size = {}, 0
    for name, values in tensors:
        batch[name], size = values, size + values.nbytes
        if size >= PART_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _write(path: Path, data: bytes) -> None:
    with touching(path, "write"), path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file)


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())


class DamagedError(CheckpointError):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(
            f"{path} {fault}. Restore it from a copy, or move the folder {path.parent.name} away "
            "to go back to the checkpoint before it, if there is one."
        )


class Stored:
    """One finished checkpoint. All that it returns has passed its checksum."""

    def __init__(self, folder: Path) -> None:
        self.manifest = folder / MANIFEST
        self.checksum, self.content = self._read_manifest()

    def _read_manifest(self) -> tuple[str, dict[str, Any]]:
        path = self.manifest
        if (size := _size_of(path)) > MAX_MANIFEST_BYTES:
            raise DamagedError(path, f"has {size:,} bytes, more than any manifest")
        try:
            with touching(path, "read"):
                manifest = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise DamagedError(path, f"is truncated or damaged ({error})") from error
        match manifest:
            case {"version": int(version)} if version > VERSION:
                raise CheckpointError(
                    f"{path} has format version {version}, which is newer than the {VERSION} that "
                    "this paddle-collective reads. Upgrade it."
                )
            case {"version": 1 | 2 | 3 as version, "xxh3": stated, "content": dict(content)}:
                if stated == _checksum(content):
                    if version < 3:
                        content |= {"finite": True, "earlier": [], "unset": []}
                    if fault := fault_in(content):
                        raise DamagedError(path, f"is damaged: {fault}")
                    return stated, content
        raise DamagedError(path, "is damaged: its checksum is wrong")

    def misfit(self, key: str) -> DamagedError:
        """For a tensor that is not as the manifest's own model has it."""
        return DamagedError(
            self.manifest, f"is damaged: `{key:.200}` is missing or does not fit its model"
        )

    def parts(self) -> list[Part]:
        return [part for parts in self.content["parts"].values() for part in parts]

    def sizes(self, part: Part) -> dict[str, int]:
        """Of its tensors."""
        if "tensors" not in part:  # version 1
            part["tensors"] = _sizes(self.read(part))
        return dict(part["tensors"])

    def tensors(self, owner: str, is_wanted: Callable[[str], bool]) -> dict[str, Array]:
        found: dict[str, Array] = {}
        for part in self.content["parts"][owner]:
            if keys := list(filter(is_wanted, self.sizes(part))):
                tensors = self.read(part)
                found.update((key, tensors[key]) for key in keys)
        return found

    def read(self, part: Part) -> dict[str, Array]:
        path = self.manifest.with_name(part["file"])
        if (size := _size_of(path)) != part["bytes"]:
            fault = "truncated" if size < part["bytes"] else "damaged"
            raise DamagedError(path, f"is {fault}: it has {size:,} of {part['bytes']:,} bytes")
        with touching(path, "read"):
            data = path.read_bytes()
        if xxhash.xxh3_64_hexdigest(data) != part["xxh3"]:
            raise DamagedError(path, "is damaged: its checksum is wrong")
        try:
            tensors = safetensors.numpy.load(data)
        # The last two for a type that NumPy lacks, and for a shape that it cannot make.
        except (safetensors.SafetensorError, KeyError, ValueError) as error:
            raise DamagedError(path, f"is damaged ({error!r:.200})") from error
        sizes = _sizes(tensors)
        if sizes != part.get("tensors", sizes) or not are_keys(sizes):
            raise DamagedError(path, "is damaged: its tensors are not those of the manifest")
        return tensors


def _size_of(path: Path) -> int:
    with touching(path, "read"):
        if not path.is_file():
            raise DamagedError(path, "is missing")
        return path.stat().st_size


def owner_name(replica: int) -> str:
    return f"replica-{replica}"
