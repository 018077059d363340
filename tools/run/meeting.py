"""Lets the tasks of another launcher find each other, and gives them Paddle's variables.

Rank 0 listens on one of a few ports that follow from the job's name. Each other task calls it,
proves the job's key, says who it is, and is told all endpoints.
"""

import hashlib
import ipaddress
import json
import os
import queue
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from ...ops import CommunicationError, key
from ...ops._core import prove_key
from ...ops.cluster import MAX_RANKS
from . import ports
from .tasks import Task

_PORTS = 8
_SECONDS_TO_PROVE = 5
_SECONDS_REFUSED = 10  # another user's job may have one of the ports, and this one come later
_SECONDS_BETWEEN_NOTICES = 30
_MAX_UNPROVEN = 256
_MAX_LINE = 1 << 20


class _Guest(NamedTuple):
    line: socket.socket
    task: Task
    port: int


def meet(task: Task, seconds: float) -> dict[str, str]:
    with ExitStack() as held:
        # The second is for Paddle's own store, in a job that stays Paddle's.
        port = ports.reserve(2, held)
        meeting = _Meeting(task, port, seconds)
        hosts, numbers = meeting.host(held) if task.rank == 0 else meeting.visit()
    names = [f"[{each}]" if ":" in each else each for each in hosts]
    endpoints = [f"{name}:{number}" for name, number in zip(names, numbers, strict=True)]
    on_host = hosts[: task.rank].count(hosts[task.rank])
    variables = {
        "PADDLE_TRAINER_ID": task.rank,
        "PADDLE_GLOBAL_RANK": task.rank,
        "PADDLE_TRAINERS_NUM": task.size,
        "PADDLE_GLOBAL_SIZE": task.size,
        "PADDLE_LOCAL_RANK": on_host,
        "PADDLE_RANK_IN_NODE": on_host,
        "PADDLE_LOCAL_SIZE": hosts.count(hosts[task.rank]),
        "PADDLE_NNODES": len(set(hosts)),
        "PADDLE_CURRENT_ENDPOINT": endpoints[task.rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_MASTER": f"{names[0]}:{numbers[0] + 1}",
    }
    if gpus := os.environ.get("CUDA_VISIBLE_DEVICES"):
        chosen = os.environ.get("FLAGS_selected_gpus")  # noqa: SIM112
        variables["FLAGS_selected_gpus"] = chosen or on_host % len(gpus.split(","))
    return {name: str(value) for name, value in variables.items()}


class _Meeting:
    def __init__(self, task: Task, port: int, seconds: float) -> None:
        self._task, self._port, self._key = task, port, key.load()
        self._deadline = time.monotonic() + seconds
        self._notice = time.monotonic() + _SECONDS_BETWEEN_NOTICES
        self._refusal = ""
        digest = int(hashlib.sha256(task.job.encode()).hexdigest(), 16)
        first = ports.FIRST + digest % (ports.END - ports.FIRST - _PORTS)
        self._ports = range(first, first + _PORTS)

    def _prove(self, line: socket.socket, is_caller: bool) -> bool:
        line.settimeout(_SECONDS_TO_PROVE)
        other = f"the task at {line.getpeername()[0]}"
        secret = self._key.secret, self._key.origin
        try:
            purpose = f"meeting {self._task.job}"
            return prove_key(line.fileno(), is_caller, *secret, purpose, other, _SECONDS_TO_PROVE)
        except CommunicationError as refusal:
            self._refusal = f" Meanwhile {refusal} Or it belongs to another job."
            return False

    def _heed_time(self, waiting_for: str) -> None:
        text = f"the task with {self._task.variables} waits for {waiting_for}"
        if time.monotonic() > self._deadline:
            raise CommunicationError(
                f"{text}, in vain. Start all tasks with the same variables but for the rank, or "
                f"raise PADDLE_COLLECTIVE_TIMEOUT.{self._refusal}"
            )
        if time.monotonic() > self._notice:
            self._notice += _SECONDS_BETWEEN_NOTICES
            print(f"paddle-collective run: {text}.{self._refusal}", file=sys.stderr)

    def visit(self) -> Any:
        untroubled, host = time.monotonic(), self._task.first_host
        while True:
            for port in self._ports:
                if answer := self._call(port):
                    return answer
            if not self._refusal:
                untroubled = time.monotonic()
            elif time.monotonic() - untroubled > _SECONDS_REFUSED:
                self._deadline = 0
            self._heed_time(f"rank 0 at {host}, ports {self._ports[0]} to {self._ports[-1]}")
            time.sleep(0.1)

    def _call(self, port: int) -> Any:
        with ExitStack() as stack:
            try:
                line = stack.enter_context(
                    socket.create_connection((self._task.first_host, port), 2)
                )
                if not self._prove(line, is_caller=True):
                    return None
            except OSError:  # it is not there yet, and in Kubernetes nor is its name
                return None
            _send(line, [self._task, self._port])
            line.settimeout(None)  # rank 0 answers by its own timeout, and its death closes this
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            answer = _receive(line) or f"rank 0 at {self._task.first_host} left before all had met."
        if isinstance(answer, str):
            raise CommunicationError(answer)
        return answer

    def host(self, held: ExitStack) -> Any:
        arrivals: queue.Queue[_Guest] = queue.Queue()
        guests = list[_Guest]()
        for listener in map(held.enter_context, self._listen()):
            threading.Thread(target=self._accept, args=[listener, arrivals], daemon=True).start()
        tasks = {0: self._task}
        try:
            while missing := [rank for rank in range(self._task.size) if rank not in tasks]:
                self._heed_time(f"rank {', '.join(map(str, missing[:8]))}")
                with suppress(queue.Empty):
                    guests.append(guest := arrivals.get(timeout=0.1))
                    held.enter_context(guest.line)
                    _require_fit(guest.task, self._task, tasks)
                    tasks[guest.task.rank] = guest.task
            answer: Any = self._endpoints(sorted(guests, key=lambda each: each.task.rank))
        except CommunicationError as error:
            answer = str(error)
        for guest in guests:
            _send(guest.line, answer)
        if isinstance(answer, str):
            with suppress(queue.Empty):  # those that come a little later
                while guest := arrivals.get(timeout=1):
                    _send(held.enter_context(guest.line), answer)
            raise CommunicationError(answer)
        return answer

    def _listen(self) -> list[socket.socket]:
        """On all interfaces only for a name, which this host may know by another address."""
        host = "127.0.0.1" if self._task.first_host == "localhost" else self._task.first_host
        try:
            places: dict[str, int] = {host: ipaddress.ip_address(host).version}
        except ValueError:
            places = {"0.0.0.0": 4} | ({"::": 6} if socket.has_dualstack_ipv6() else {})
        families = {4: socket.AF_INET, 6: socket.AF_INET6}
        for port in self._ports:
            try:
                return [
                    socket.create_server((each, port), family=families[kind], backlog=MAX_RANKS)
                    for each, kind in places.items()
                ]
            except OSError as error:
                fault = error.strerror
                self._call(port)  # if that is a second rank 0 of this job, both are told
        raise CommunicationError(
            f"the task with {self._task.variables} cannot listen at {self._task.first_host}: "
            f"{fault}. That must be a name or an address of the host of rank 0."
        )

    def _accept(self, listener: socket.socket, arrivals: "queue.Queue[_Guest]") -> None:
        room = threading.Semaphore(_MAX_UNPROVEN)

        def admit(line: socket.socket) -> None:
            with suppress(OSError):
                if self._prove(line, is_caller=False) and (told := _receive(line)):
                    arrivals.put(_Guest(line.dup(), Task(*told[0]), told[1]))
            line.close()
            room.release()

        with suppress(OSError):
            while room.acquire():
                threading.Thread(target=admit, args=[listener.accept()[0]], daemon=True).start()

    def _endpoints(self, guests: list[_Guest]) -> tuple[list[str], list[int]]:
        """Tasks on this host may have come by loopback, and get the address that others called."""
        ends = [(e.line.getsockname()[0], e.line.getpeername()[0]) for e in guests]
        called = [own for own, _ in ends if not ipaddress.ip_address(own).is_loopback]
        here = (called or [own for own, _ in ends])[0]
        hosts = [
            here if own == far or ipaddress.ip_address(far).is_loopback else far
            for own, far in ends
        ]
        return [here, *hosts], [self._port, *(each.port for each in guests)]


def _require_fit(task: Task, first: Task, known: dict[int, Task]) -> None:
    if other := first if task.size != first.size else known.get(task.rank):
        raise CommunicationError(
            f"the tasks' variables disagree: one has {other.variables}, and another "
            f"{task.variables}. Give all the same number of tasks, and each a rank of its own."
        )


def _send(line: socket.socket, value: object) -> None:
    with suppress(OSError):  # whoever has gone is missed when the ranks connect
        line.sendall(json.dumps(value).encode() + b"\n")


def _receive(line: socket.socket) -> Any:
    with suppress(OSError, ValueError), line.makefile("rb") as lines:
        return json.loads(lines.readline(_MAX_LINE))
    return None
