"""One rank of a benchmark. It reads a request from each line of its input, and answers each."""

import functools
import importlib
import json
import os
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
from workloads import Workload

from paddle_collective.ops import Communicator
from paddle_collective.tools.__main__ import main
from paddle_collective.tools.timing import Timer

RANK = int(os.environ["PADDLE_TRAINER_ID"])
ENGINES = {
    "ours": ("paddle_steps", "static_step"),
    "DataParallel": ("paddle_steps", "dygraph_step"),
    "DDP": ("torch_steps", "step"),
}


def _workload(fields: list) -> Workload:
    return Workload(fields[0], tuple(fields[1]), fields[2])


@functools.cache
def _step(workload: Workload, variant: str, copy: int = 0):
    module, function = ENGINES[sys.argv[1]]
    return getattr(importlib.import_module(module), function)(workload, RANK, variant)


def train(workload: list, variant: str, steps: int, *copy: int) -> float:
    """Seconds for all the steps. Each `copy` is a program of its own."""
    step = _step(_workload(workload), variant, *copy)
    start = time.perf_counter()
    for _ in range(steps):
        step()
    return time.perf_counter() - start


def checks(workload: list, steps: int) -> list[float]:
    step = _step(_workload(workload), "together")
    return importlib.import_module("checks").time_in_rank(step, steps)


def set_variable(name: str, value: str) -> None:
    os.environ[name] = value


def learn(task: str, setting: str, seed: int, every: int) -> list:
    ranks = int(os.environ["PADDLE_TRAINERS_NUM"])
    return importlib.import_module("learning").learn(task, setting, seed, every, RANK, ranks)


def buckets(workload: list, variant: str) -> list[int]:
    """The number of gradients in each."""
    return list(map(len, _step(_workload(workload), variant).plan.buckets))


@functools.cache
def _communicator():
    return Communicator.from_env()


def all_reduce(nbytes: int, repeats: int) -> float:
    """Seconds for each, after one more that brings the ranks into step."""
    array = np.full(nbytes // 4, 0, "float32")
    _communicator().all_reduce(array)
    start = time.perf_counter()
    for _ in range(repeats):
        _communicator().all_reduce(array)
    return (time.perf_counter() - start) / repeats


def profile(path: str) -> None:
    main(["profile", "--output", path])


def collectives(points: list) -> list[float]:
    largest = max(nbytes for _, nbytes in points)
    return Timer(_communicator(), largest).seconds(list(map(tuple, points)))


@functools.cache
def _swapped(folder: str, count: int):
    return importlib.import_module("swapping").swapped_update(folder, count)


def swap(folder: str, count: int) -> float:
    """Seconds for one update of so many values, whose state is in a swap file."""
    return _swapped(folder, count)()


def memory() -> dict[str, int]:
    """Bytes resident now and at the peak, and bytes of our shared memory."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    shared = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "memfd:paddle-collective" in line:
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            shared += end - start
    resident, peak = (1024 * int(status[key].split()[0]) for key in ("VmRSS", "VmHWM"))
    return {"resident": resident, "peak": peak, "shared": shared}


def sent() -> int:
    """Bytes that this host's interface has sent, by the kernel's count."""
    interface = Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"])
    return int((interface / "statistics/tx_bytes").read_text())


@functools.cache
def _connection(address: str, port: int) -> socket.socket:
    if RANK == 0:
        with socket.create_server((address, port)) as server:
            return server.accept()[0]
    time.sleep(1)
    return socket.create_connection((address, port))


def exchange(address: str, port: int, nbytes: int) -> float:
    """Seconds to send and receive so many bytes at once, over a bare TCP connection."""
    connection = _connection(address, port)
    sender = threading.Thread(target=connection.sendall, args=[bytes(nbytes)])
    block = bytearray(1 << 20)
    start = time.perf_counter()
    sender.start()
    while nbytes > 0:
        received = connection.recv_into(block, min(nbytes, len(block)))
        if received == 0:
            raise ConnectionError("the other rank hung up")
        nbytes -= received
    sender.join()
    return time.perf_counter() - start


if __name__ == "__main__":
    # The libraries print too, so they get the log, and the answers keep the pipe.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for request in sys.stdin:
        name, *arguments = json.loads(request)
        print(json.dumps(globals()[name](*arguments)), file=answers)
