"""Where a user's key is kept. All ranks of a first job race to make it, and must get the same."""

import contextlib
import fcntl
import os
import secrets
import shlex
import stat
import tempfile
from pathlib import Path

import platformdirs

_BYTES = 65  # of a key that we make: 64 digits and a newline
_SPARE = "paddle-collective-key-"


def find() -> Path | None:
    """The one in the configuration folder, if it is there."""
    path = _usual_path()
    return path if path and os.path.lexists(path) else None


def find_or_make() -> Path:
    if found := find():
        return found
    with contextlib.suppress(OSError):
        if path := _usual_path():
            return _make(path)
    try:
        return _spare_in(_temporary_folder())
    except OSError as error:
        raise ValueError(
            f"cannot keep the job's key in the home or in a temporary folder: {error}. Set TMPDIR "
            "to a folder that you can write to, or PADDLE_COLLECTIVE_KEY to the output of "
            "`openssl rand -hex 32`, the same for all ranks."
        ) from None


def read(path: Path, most: int) -> bytes:
    """Refuses a file that another user may have read or written."""
    quoted = shlex.quote(str(path))
    try:
        # A link of root's is a mount's or an administrator's.
        if path.lstat().st_uid not in (0, os.geteuid()) or path.stat().st_uid != os.geteuid():
            raise ValueError(
                f"the key file {path} belongs to another user. Replace it with a copy of your own, "
                "or set XDG_CONFIG_HOME to a folder of your own."
            )
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if _is_private(status):
                return file.read(most)
    except OSError as error:
        fault = error.strerror
    else:
        if stat.S_ISREG(status.st_mode):
            raise ValueError(
                f"the key file {path} is open to other users. Run `chmod 600 {quoted}`; or, if "
                "one may have read it, delete it, and the job makes another."
            )
        fault = "it is no regular file"
    raise ValueError(
        f"cannot read the key file {path}: {fault}. Delete it, and the job makes another."
    )


def _usual_path() -> Path | None:
    try:
        folder = Path(platformdirs.user_config_dir("paddle-collective"))
    except RuntimeError:  # this user has no home
        return None
    return folder / "key" if folder.is_absolute() else None


def _is_private(status: os.stat_result) -> bool:
    is_own = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
    return is_own and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def _fill(descriptor: int) -> None:
    if not _is_private(os.fstat(descriptor)):
        raise OSError("its file system keeps no owners or modes")
    if os.write(descriptor, f"{secrets.token_hex(32)}\n".encode()) != _BYTES:
        raise OSError("its file system is full")
    os.fsync(descriptor)


def _make(path: Path) -> Path:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix="unfinished-") as draft:
        _fill(draft.fileno())
        # Unlike a rename, a link never replaces another rank's file, on NFS either.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
    return path


def _temporary_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:  # as in a container whose root is read-only
        return Path("/dev/shm")


def _spare_in(folder: Path) -> Path:
    """Another user could take any name that is known beforehand, be it a key's or a lock's.

    So each rank makes an empty file with a random name, and then locks all such files of this
    user. Of any two ranks, the later sees the earlier one's file, so they share a lock.
    """
    if found := _filled_in(folder):
        return found
    with contextlib.ExitStack() as held:
        descriptor, name = tempfile.mkstemp(dir=folder, prefix=_SPARE)
        held.callback(os.close, descriptor)
        for path in _spares_in(folder):
            try:
                other = held.enter_context(open(path, "r+b", opener=_open_no_link))
            except OSError:
                if _filled_in(folder):  # so its maker has removed it, and anyone may have the name
                    break
                raise
            if _is_private(os.fstat(other.fileno())):
                fcntl.flock(other, fcntl.LOCK_EX)
        if found := _filled_in(folder):
            os.unlink(name)
            return found
        _fill(descriptor)
        return Path(name)


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)


def _spares_in(folder: Path) -> dict[Path, int]:
    """This user's, in order, with their sizes."""
    sizes = {}
    for path in sorted(folder.glob(f"{_SPARE}*")):
        with contextlib.suppress(FileNotFoundError):
            if _is_private(status := path.lstat()):
                sizes[path] = status.st_size
    return sizes


def _filled_in(folder: Path) -> Path | None:
    return next((path for path, size in _spares_in(folder).items() if size == _BYTES), None)
