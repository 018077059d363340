"""The checkpoints in a directory, which may hold anything else besides.

A checkpoint is written in a folder of another name, and renamed when all of it is on disk. An old
one is renamed again before it is removed. So whatever has a checkpoint's name is whole.
"""

import os
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import CheckpointError
from . import store
from .manifest import PART_FILE

NOT_SHARED = (
    "the ranks do not all see the same directory. Give every host the same path on a shared file "
    "system."
)
_FINISHED = re.compile(r"checkpoint-([0-9]{1,18})")
_UNFINISHED = re.compile(r"checkpoint-[0-9]+\.unfinished-[0-9a-f]{8}")
_SECONDS_TO_APPEAR = 5


def as_directory(given: object) -> Path:
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise CheckpointError(
            f'directory must be a folder\'s path, not {given!r}. For the working folder, pass ".".'
        )
    return Path(path)


def look_again(path: Path) -> None:
    """A client of NFS remembers that a name was missing, until the folder above is opened."""
    for folder in reversed(path.absolute().parents):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def appears(path: Path) -> bool:
    """Whether what another rank has made shows here. Some file systems take seconds."""
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
        look_again(path)
    return True


def is_checkpoint(folder: Path) -> bool:
    """Ours, whole or damaged. Other tools use the same names, and some a manifest.json too."""
    if any(os.path.exists(folder / f"{owner}.0.safetensors") for owner in ("shared", "replica-0")):
        return True
    with suppress(OSError), (folder / store.MANIFEST).open("rb") as manifest:
        return b'"xxh3"' in manifest.read(64)
    return False


def finished(directory: Path) -> list[Path]:
    """Oldest first."""
    look_again(directory)
    with store.touching(directory, "read"):
        named = filter(_number, directory.iterdir()) if directory.exists() else []
        return sorted(filter(is_checkpoint, named), key=_number)


def _number(folder: Path) -> int:
    match = _FINISHED.fullmatch(folder.name)
    return int(match[1]) if match else 0


def _unfinished(folder: Path) -> Path:
    return folder.with_name(f"{folder.stem}.unfinished-{secrets.token_hex(4)}")


def begin(directory: Path) -> Path:
    """Make the folder in which to write the next checkpoint."""
    number = max(map(_number, finished(directory)), default=0) + 1
    while os.path.lexists(name := directory / f"checkpoint-{number:06}"):
        number += 1
    folder = _unfinished(name)
    with store.touching(directory, "write to"):
        folder.mkdir(parents=True)
        for left in list(directory.iterdir()):
            if left != folder and _UNFINISHED.fullmatch(left.name):
                # What cannot be removed does no harm, and the next save tries again.
                with suppress(OSError):
                    remove(left)
    return folder


def remove(folder: Path) -> None:
    """Only the files that a save writes. If there are others, the folder stays with those."""
    if folder.is_symlink():
        return
    # After this, no save that is still under way can finish with files missing.
    going = folder.rename(_unfinished(folder))
    for file in list(going.iterdir()):
        if file.name == store.MANIFEST or PART_FILE.fullmatch(file.name):
            file.unlink()
    going.rename(folder) if any(going.iterdir()) else going.rmdir()


def finish(folder: Path, content: dict[str, Any]) -> str:
    """Returns the new checkpoint's label."""
    for part in (part for parts in content["parts"].values() for part in parts):
        if not appears(folder / part["file"]):
            raise CheckpointError(f"{folder / part['file']} was written, but {NOT_SHARED}")
    checksum = store.write_manifest(folder, content)
    with store.touching(folder, "finish"):
        store.sync(folder)
        named = folder.rename(folder.with_suffix(""))
        store.sync(folder.parent)
    return label(named, checksum)


def label(folder: Path, checksum: str) -> str:
    """By which a job knows a checkpoint for its own. A copy under another name is not."""
    return f"{folder.name} {checksum}"


def remove_older(directory: Path, own: list[str], keep: int) -> list[str]:
    """Of the checkpoints with the `own` labels. Returns the labels of those that it removed."""
    names = {each.rpartition(" ")[0] for each in own}
    if len(folders := [each for each in finished(directory) if each.name in names]) <= keep:
        return []
    found: dict[str, store.Stored] = {}
    for folder in folders:
        with suppress(CheckpointError):
            stored = store.Stored(folder)
            if (its := label(folder, stored.checksum)) in own:
                found[its] = stored
    finite = [its for its, stored in found.items() if stored.content["finite"]]
    older = [its for its in list(found)[:-keep] if its not in finite[-1:]]
    for folder in (found[its].manifest.parent for its in older):
        with store.touching(folder, "remove the older"):
            remove(folder)
    return older
