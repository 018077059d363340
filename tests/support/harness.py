"""Runs a function as the ranks of a job, in real processes on loopback.

"join.epochs" names `epochs` in join_ranks.py, which lies beside the tests that read its results.
"""

import itertools
import os
import pickle
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

from nursery import Forked
from worker import module_of

WORKER = Path(__file__).with_name("worker.py")
TESTS = WORKER.parent.parent
ROOT = TESTS.parent

# The ways in which a rank can have Paddle: its Python, and its environment. `make` installs them.
PADDLES = {
    "pir": (sys.executable, {}),
    "legacy": (sys.executable, {"FLAGS_enable_pir_api": "0"}),
    "2.6": (Path(sys.prefix, "paddle-2.6/bin/python"), {}),
    "gpu": (Path(sys.prefix, "paddle-gpu/bin/python"), {}),
}
HAS_FABRIC = Path("/usr/include/rdma/fabric.h").exists()  # .ci/run installs it
EVERY_IR = ("pir", "legacy", "2.6")

# Below the ephemeral range, and apart for each pytest worker.
_ports = itertools.count(12000 + 2000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]), 10)


def job_marks(group, is_exhaustive):
    """For the tests that read one job's results. One pytest worker runs them all."""
    import pytest  # ranks import this module too, also where there is no pytest

    return [pytest.mark.xdist_group(group), *[pytest.mark.exhaustive] * is_exhaustive]


def free_ports():
    """The first of ten free ports in a row."""
    for first in _ports:
        try:
            for port in range(first, first + 10):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first


def clean_env(**extra):
    env = {key: value for key, value in os.environ.items() if not key.startswith("PADDLE_")}
    return {**env, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **extra}


def preloaded(folder, source):
    """The environment in which that C++ stands before the C library."""
    library = folder / "preloaded.so"
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_PRELOAD": str(library)}


def fleetrun(
    ranks, folder, *script, python=sys.executable, env=None, host="127.0.0.1", ips=None, port=None
):
    """Run a script under the real launcher, and return each rank's log."""
    logs = Path(folder) / "log"
    command = [python, "-m", "paddle.distributed.launch", "--host", host]
    command += ["--ips", ips or host, "--start_port", port or free_ports()]
    command += ["--nproc_per_node", ranks, "--log_dir", logs, *script]
    with subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=clean_env(**env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=600)
        finally:
            launcher.terminate()
    assert launcher.returncode == 0, output[-6000:]
    return [log.read_text() for log in sorted(logs.glob("workerlog.*"))]


def launch(ranks, folder, function, env=None, **arguments):
    """Call "module.function" on every rank, under the launcher, and return the results."""
    fleetrun(ranks, folder, *_worker(folder, function, arguments), env=env)
    return [_result(folder, rank) for rank in range(ranks)]


def shared_memory(process="self"):
    """The inode and the name of all that a process has mapped for others to see."""
    try:
        lines = [line.split() for line in Path(f"/proc/{process}/maps").read_text().splitlines()]
    except OSError:  # it has ended
        return set()
    return {(each[4], each[5]) for each in lines if each[1] == "rw-s"}


def written():
    """This process's bytes so far, to sockets and files. TCP's own counts lag behind."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def assert_is_gone(memory):
    """No file has its name, and no process has it mapped."""
    assert not [name for _, name in memory if os.path.exists(name)]
    for process in filter(str.isdecimal, os.listdir("/proc")):
        assert not memory & shared_memory(process), process


def _worker(folder, function, arguments):
    return [str(WORKER), str(folder), function, repr(arguments)]


def _result(folder, rank):
    return pickle.loads((Path(folder) / f"result.{rank}").read_bytes())


class Job:
    """Ranks with no launcher above them, so that a test sees how each one ends by itself."""

    def __init__(
        self,
        folder,
        function,
        hosts,
        *,
        absent=(),
        env=None,
        paddle="pir",
        network="127.0.0",
        **arguments,
    ):
        """`hosts` has a number for each rank: 1 stands for 127.0.0.1, and so on."""
        self.folder = Path(folder)
        first = free_ports()
        self.endpoints = [f"{network}.{host}:{first + rank}" for rank, host in enumerate(hosts)]
        python, flags = PADDLES[paddle]
        self._command = [python, *_worker(folder, function, arguments)]
        self._env = {**flags, **(env or {})}
        module = module_of(function).read_text()
        # The transports between hosts import Paddle too.
        uses_paddle = len(set(hosts)) > 1 or re.search(
            "^(import paddle|from training)", module, re.M
        )
        self._is_forked = uses_paddle and paddle != "gpu" and "LD_PRELOAD" not in self._env
        self.processes = {}
        for rank in range(len(hosts)):
            if rank not in absent:
                self.start(rank)

    def start(self, rank, prefix=(), env=None):
        """`prefix` is a command that runs it."""
        env = clean_env(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_TRAINER_ENDPOINTS=",".join(self.endpoints),
            **self._env | (env or {}),
        )
        with open(self.folder / f"log.{rank}", "w") as log:
            if self._is_forked and not prefix:
                process = Forked(self._command, self.folder, env, log.name, brood=rank % 2)
            else:
                process = subprocess.Popen(
                    [*prefix, *self._command],
                    cwd=self.folder,
                    env=env,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                )
        self.processes[rank] = process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def name(self, rank):
        return f"rank {rank} ({self.endpoints[rank]})"

    def log(self, rank):
        return (self.folder / f"log.{rank}").read_text()

    def await_log(self, rank, text, seconds=120):
        deadline = time.monotonic() + seconds
        while True:
            ended = self.processes[rank].poll() is not None
            if text in self.log(rank):
                return
            assert not ended and time.monotonic() < deadline, f"no {text!r} in:\n{self.log(rank)}"
            time.sleep(0.02)

    def exit_code(self, rank, seconds=120):
        return self.processes[rank].wait(seconds)

    def results(self, seconds=300):
        for rank in self.processes:
            assert self.exit_code(rank, seconds) == 0, self.log(rank)
        return [_result(self.folder, rank) for rank in sorted(self.processes)]


def run(folder, function, hosts=(1, 1), *, patience=300, **arguments):
    with Job(folder, function, hosts, **arguments) as job:
        return job.results(patience)


def scenarios_of(folder, module, hosts=(1, 1), **arguments):
    """Run a module's `Scenarios` in one job. The result's `of` has each one's results, by rank."""
    with Job(folder, f"{module}.all_of", hosts, **arguments) as job:
        ranks = job.results()
    job.of = {name: [rank[name] for rank in ranks] for name in ranks[0]}
    return job
