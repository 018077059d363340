"""Starts this host's ranks through Paddle's launcher, and says which of them failed first."""

import json
import os
import re
import secrets
import selectors
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ...ops import key
from . import ports
from .cores import ranks_for_host

RANK_COMMAND = (sys.executable, "-u", "-m", f"{__package__}.rank")

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_SECONDS_TO_STOP = 30
_SECONDS_TO_FINISH = 3
_LINES_SHOWN = 30
_ABOUT_ANOTHER_RANK = re.compile("waited for it|Reported by rank")
_FROM_A_LOADER = "Blocking queue is killed"  # the cause is then only in the log
# Any of these, or its variable, says that the job is not just on this host's loopback.
_PLACES = {"ips": "PADDLE_IPS", "master": "PADDLE_MASTER", "nnodes": "PADDLE_NNODES"}
_OWN_COUNTS = ("devices", "gpus", "xpus", "npus", "server_num", "servers", "trainer_num")


@dataclass
class _Rank:
    pid: int
    received: bytes = b""
    number: int = -1
    on_host: int = -1
    status: int | None = None  # as it has reported
    error: str = ""
    stage: str = ""  # in an elastic job


def run_job(script: list[str], ranks: int | None, restarts: int, options: dict[str, str]) -> int:
    if ranks is None and not (options.keys() & {*_OWN_COUNTS} or _has_paddle_for_devices()):
        ranks, reason = ranks_for_host()
        _say(f"{ranks} rank{'s' * (ranks > 1)}, {reason}")
    if ranks:
        options = options | {"nproc_per_node": str(ranks)}
    received: list[int] = []
    for each in _SIGNALS:
        if signal.getsignal(each) is not signal.SIG_IGN:  # as under nohup
            signal.signal(each, lambda number, _: received.append(number))
    # The launcher writes its environment into its logs, so the folder is private.
    is_own = "log_dir" not in options
    folder = Path(tempfile.mkdtemp(prefix="paddle-collective-") if is_own else options["log_dir"])
    for left in range(restarts, -1, -1):
        attempt = _Attempt(script, options | {"log_dir": str(folder)}, received, restarts)
        status = attempt.run()
        if status == 0 or received:
            break
        status = attempt.explain_failure(folder) or status
        if left and attempt.ranks and not attempt.is_elastic:
            _say(f"starting the job again: restart {restarts - left + 1} of {restarts}")
        else:
            _say(f"the logs of the other ranks are in {folder}")
            return status if status > 0 else 1
    if is_own:
        shutil.rmtree(folder, ignore_errors=True)
    return status and 128 + received[0]


def _has_paddle_for_devices() -> bool:
    """Its launcher then gives each device a rank."""
    for name in ("paddlepaddle-gpu", "paddlepaddle-xpu"):
        with suppress(metadata.PackageNotFoundError):
            return bool(metadata.version(name)) and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    return False


def _end_workers(rank: _Rank) -> None:
    """Each rank leads a group of its own, in which one that was killed has left its loader's."""
    if rank.status is None and (group := rank.pid):
        rank.pid = 0
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)


def _say(text: str) -> None:
    print(f"paddle-collective run: {text}", file=sys.stderr, flush=True)


class _Attempt:
    def __init__(
        self, script: list[str], options: dict[str, str], signals: list[int], restarts: int
    ) -> None:
        self._restarts, self.is_elastic = restarts, False  # its ranks then restart one by one
        self._script, self._options, self._signals = script, options, signals
        self._env = dict(os.environ)
        # Ranks get the key from us, so that it is in no log.
        self._secret = (
            {key.VARIABLE: self._env.pop(key.VARIABLE)} if key.VARIABLE in self._env else {}
        )
        for name in options:  # the launcher would prefer these
            self._env.pop(f"PADDLE_{name.upper()}", None)
        self.ranks: dict[socket.socket, _Rank] = {}
        self._events: list[tuple[_Rank, bool]] = []  # each report, and each end
        self._output = ""
        self._over_since: float | None = None  # for an elastic job

    def run(self) -> int:
        name, options = f"paddle-collective-run-{secrets.token_hex(16)}", dict(self._options)
        with ExitStack() as stack:
            if not any(each in options or _PLACES[each] in self._env for each in _PLACES):
                options["ips"] = options.setdefault("host", "127.0.0.1")
                with ExitStack() as held:
                    count = int(options.get("nproc_per_node", 64))
                    options.setdefault("start_port", str(ports.reserve(count, held)))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(f"\0{name}")
            listener.listen(socket.SOMAXCONN)
            output = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            words = (f"--{option}={value}" for option, value in options.items())
            rank_command = *RANK_COMMAND, name, str(self._restarts)
            launcher = subprocess.Popen(
                [sys.executable, "-m", "paddle.distributed.launch", *words, *rank_command],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that a Ctrl-C reaches the script, through us
            )
            try:
                self._serve(listener, launcher)
            finally:
                for line in self.ranks:
                    line.close()  # which ends any rank that is left
            output.seek(0)
            self._output = output.read() if not self.ranks else ""
            status = launcher.wait()
            for rank in self.ranks.values():
                _end_workers(rank)
            if self.is_elastic and all(each.status != 0 for each in self.ranks.values()):
                return status or 1
            return status

    def _serve(self, listener: socket.socket, launcher: "subprocess.Popen[bytes]") -> None:
        passed_on, deadline = 0, float("inf")
        with selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            while (ready := selector.select(0.05)) or launcher.poll() is None:
                for each, _ in ready:
                    if each.fileobj is listener:
                        self._accept(listener, selector)
                    elif isinstance(each.fileobj, socket.socket) and not self._read(each.fileobj):
                        selector.unregister(each.fileobj)
                self._end_latecomers()
                for number in self._signals[passed_on:]:
                    alive = [self.ranks[e.fileobj] for e in selector.get_map().values() if e.data]  # type: ignore[index]
                    for rank in alive:
                        with suppress(ProcessLookupError):
                            os.kill(rank.pid, signal.SIGKILL if passed_on else number)
                    passed_on, deadline = (
                        passed_on + 1,
                        time.monotonic() + _SECONDS_TO_STOP * bool(alive),
                    )
                if time.monotonic() > deadline:
                    launcher.terminate()
                    return

    def _end_latecomers(self) -> None:
        """They would wait for a job that is over, or even train it once more."""
        has_finished = any(each.stage == "finished" for each in self.ranks.values())
        if self.is_elastic and (has_finished or any(e.status == 0 for e in self.ranks.values())):
            self._over_since = self._over_since or time.monotonic()
        if self._over_since and time.monotonic() > self._over_since + _SECONDS_TO_FINISH:
            for line, rank in self.ranks.items():
                if rank.stage != ("finished" if has_finished else "member"):
                    with suppress(OSError):
                        line.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        line, _ = listener.accept()
        credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
        pid, user, _ = struct.unpack("3i", credentials)
        if user != os.geteuid() or self._signals or self._over_since:
            line.close()
            return
        self.ranks[line] = _Rank(pid)
        selector.register(line, selectors.EVENT_READ, True)

    def _read(self, line: socket.socket) -> bool:
        """Returns whether the rank still lives."""
        rank, data = self.ranks[line], b""
        with suppress(OSError):
            *messages, rank.received = (rank.received + (data := line.recv(1 << 16))).split(b"\n")
            for message in map(json.loads, messages):
                if isinstance(message, str):
                    rank.stage = message
                    self.is_elastic |= message == "elastic"
                elif rank.number < 0:
                    rank.number, rank.on_host = message
                    socket.send_fds(line, [b"."], [0, 1, 2] if rank.on_host == 0 else [])
                    line.sendall(json.dumps([self._script, self._secret]).encode() + b"\n")
                else:
                    rank.status, rank.error = message
                    self._events.append((rank, False))
        if not data:
            self._events.append((rank, True))
            is_news = not (self._signals or self._over_since) or rank.error
            if self.is_elastic and is_news and rank.status not in (0, 143):
                _end_workers(rank)
                _say(f"rank {rank.number} has failed\n{rank.error}".rstrip())
        return bool(data)

    def _first_to_fail(self) -> _Rank | None:
        failed: list[tuple[_Rank, bool]] = []
        finished = [each for each in self._events if each[0].stage == "finished"]
        for rank, has_ended in finished or self._events:
            # Once one has ended in a failure, the launcher kills the others.
            is_killed = rank.status is None and any(end for each, end in failed)
            if rank.status != 0 and not is_killed:
                failed.append((rank, has_ended))
        ranks = (rank for rank, _ in failed)
        return min(ranks, key=lambda e: bool(_ABOUT_ANOTHER_RANK.search(e.error)), default=None)

    def explain_failure(self, folder: Path) -> int | None:
        """Returns that rank's exit status, if it is known."""
        if (rank := self._first_to_fail()) is None:
            lines = self._output.splitlines()[-_LINES_SHOWN:]
            what = "a rank failed after its script's end" if self.ranks else "the launcher failed"
            _say("\n".join([what, *lines]))
            return None
        what = f"failed first, with exit status {rank.status}"
        if rank.status is None:
            what = "died first, by a signal or os._exit(). If memory ran out, give -n fewer ranks"
        text, log = rank.error, folder / f"workerlog.{rank.on_host}"
        if (not text or _FROM_A_LOADER in text) and rank.on_host > 0 and log.exists():
            lines = log.read_text(errors="replace").replace(text, "").splitlines()
            text = "\n".join([*lines[-_LINES_SHOWN:], text])
        _say(f"rank {rank.number} {what}{':' if text else '.'}\n{text}".rstrip())
        return rank.status
