"""The job's key, which the core asks for when a process opens its endpoint."""

import codecs
import os
from dataclasses import dataclass, field
from pathlib import Path

from . import key_file, launcher_logs

VARIABLE = "PADDLE_COLLECTIVE_KEY"
MIN_CHARACTERS = 16
MAX_BYTES = 4096


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    origin: str  # the variable or the file


def load() -> Key:
    """The variable's key, or else the user's file's, which is made if there is none."""
    if VARIABLE in os.environ:
        hide()
        return _parse(os.fsencode(os.environ[VARIABLE]), VARIABLE, "Unset it")
    return _read(key_file.find_or_make())


def hide() -> None:
    """Take the variable's key out of the launcher's logs, also in a job that never loads it."""
    launcher_logs.blank_out(VARIABLE)


def find() -> Key | None:
    """The same, but it makes no file."""
    if VARIABLE in os.environ:
        return load()
    path = key_file.find()
    return _read(path) if path else None


def _read(path: Path) -> Key:
    origin = os.fsencode(path).decode(errors="replace")
    return _parse(key_file.read(path, MAX_BYTES + 1), origin, "Delete it")


def _parse(content: bytes, origin: str, undo: str) -> Key:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as from PowerShell
    text = content.decode("utf-16" if is_wide else "utf-8", errors="replace")
    secret = "".join(text.replace("\N{BYTE ORDER MARK}", "").split())
    if len(content) > MAX_BYTES:
        fault = f"is longer than {MAX_BYTES:,} bytes"
    elif not secret:
        fault = "is empty"
    elif not secret.isprintable() or "\N{REPLACEMENT CHARACTER}" in secret:
        fault = "is not printable text"
    elif len(secret) < MIN_CHARACTERS:
        fault = f"has fewer than {MIN_CHARACTERS} characters"
    else:
        return Key(secret, origin)
    raise ValueError(
        f"the key in {origin} {fault}. {undo}, and the job makes a key of its own; or give it the "
        "output of `openssl rand -hex 32`."
    )
