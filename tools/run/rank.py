"""One rank: `python -m paddle_collective.tools.run.rank SOCKET RESTARTS`.

With no socket's name, the script and its arguments follow instead.

It imports neither Paddle nor NumPy, so that the flags which the script sets before them count.
"""

import importlib.machinery
import json
import os
import signal
import socket
import sys
import threading
import traceback
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import keeper


class _Patcher:
    """Applies the patch once Paddle has been imported, and any module of ours that led to that."""

    def __init__(self, listener: Callable[[str], None]) -> None:
        self._depth, self._listener = 0, listener

    def find_spec(self, name: str, *arguments: Any) -> Any:
        if name != "paddle" and not name.startswith("paddle_collective."):
            return None
        others = (each for each in sys.meta_path if each is not self)
        spec = next(filter(None, (each.find_spec(name, *arguments) for each in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module
            vars(spec.loader)["exec_module"] = lambda module: self._execute(execute, module)
        return spec

    def _execute(self, execute: Any, module: Any) -> None:
        self._depth += 1
        try:
            execute(module)
        finally:
            self._depth -= 1
        if self._depth == 0 and "paddle" in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            from ...ops import launcher
            from ...transpiler import patch_fleet

            # Paddle reports SIGTERM as a crash, and the launcher sends it when another rank fails.
            with suppress(ValueError, TypeError):  # off the main thread, or not Python's handler
                signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            launcher.listeners.append(self._listener)
            patch_fleet()


def _join(name: str) -> tuple[socket.socket, list[str]]:
    """The job's own process tells this one what to run, and gives the first rank its terminal."""
    line = socket.socket(socket.AF_UNIX)
    line.connect(f"\0{name}")
    places = (os.environ.get(each, "0") for each in ("PADDLE_TRAINER_ID", "PADDLE_LOCAL_RANK"))
    line.sendall(json.dumps(list(map(int, places))).encode() + b"\n")
    welcome, descriptors, *_ = socket.recv_fds(line, 1, 3)
    if not welcome:
        raise ConnectionResetError
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with line.makefile("rb") as lines:
        script, variables = json.loads(lines.readline())
    os.environ.update(variables)
    # The job takes its closing for this rank's end. So no loader's worker may keep it open, and
    # Python must not close it before the very last.
    descriptor = os.dup(line.fileno())
    os.register_at_fork(after_in_child=lambda: _leave(line.detach(), descriptor))
    threading.Thread(target=_end_with_job, args=[descriptor], daemon=True).start()
    return line, script


def _leave(*descriptors: int) -> None:
    for each in descriptors if min(descriptors) >= 0 else ():
        os.close(each)


def _end_with_job(descriptor: int) -> None:
    with suppress(OSError):
        os.read(descriptor, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _run(script: list[str], patcher: _Patcher) -> tuple[int, str]:
    """The exit status, and what Python would have printed."""
    sys.argv, sys.path[0] = script, os.path.dirname(os.path.realpath(script[0]))
    sys.meta_path.insert(0, patcher)
    # Not by runpy, which changes sys.argv, and takes the module away before the process ends.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = path = os.path.abspath(script[0])
    try:
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(module))
    except SystemExit as end:
        return (end.code or 0, "") if isinstance(end.code, int | None) else (1, f"{end.code}\n")
    except BaseException as error:
        frames = error.__traceback__ and error.__traceback__.tb_next  # the first is ours
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        return status, "".join(traceback.format_exception(type(error), error, frames))
    return 0, ""


def main() -> None:
    name, *rest = sys.argv[1:]
    tell_keeper = keeper.keep(int(rest[0])) if name and int(rest[0]) else None
    try:
        line, script = _join(name) if name else (None, rest)
    except ConnectionError:  # the job is ending
        sys.exit(1)

    stages: set[str] = set()

    def note_stage(stage: str) -> None:
        if line and tell_keeper and stage not in stages:
            stages.add(stage)
            tell_keeper(stage)
            line.sendall(json.dumps(stage).encode() + b"\n")

    note_stage("joined")
    status, text = _run(script, _Patcher(note_stage))
    if line and line.fileno() >= 0:
        line.sendall(json.dumps([status, text]).encode() + b"\n")
    # The job shows only the first error, but the log of each rank has its own.
    if not line or os.environ.get("PADDLE_LOCAL_RANK") != "0":
        sys.stderr.write(text)
    sys.exit(status)


if __name__ == "__main__":
    main()
