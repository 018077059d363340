"""Seeded faults: what goes wrong, where and when. injected_ranks.py carries one out."""

import contextlib
import ctypes
import itertools
import os
import random
import shutil
import subprocess
from typing import NamedTuple

KINDS = ("kill", "exit", "stop", "exception", "cut")
PHASES = ("start-up", "step", "checkpoint")
REWRITERS = ("plain", "accumulating", "int8", "topk", "local", "onebit adam", "sharded", "threads")
STEPS, SAVE_EVERY, TIMEOUT = 24, 8, 3


class Fault(NamedTuple):
    kind: str
    phase: str
    backend: str
    rewriter: str
    hosts: tuple  # by rank
    victim: int
    step: int
    is_early: bool  # before the job has connected, or between two steps
    delay: float

    @classmethod
    def of(cls, seed):
        """Any 30 seeds in a row have every kind in every phase on both backends."""
        kind, phase = [*itertools.product(KINDS, PHASES)][seed % 15]
        backend, draw = ("shm", "gloo")[seed % 2], random.Random(seed)
        # With six ranks, not all have a connection to each other.
        layouts = {"shm": [(1, 1), (1, 1, 1)], "gloo": [(1, 2), (1, 2, 3), (1, 1, 2)]}[backend]
        hosts = draw.choice([*layouts * 3, (1,) * 6 if backend == "shm" else (1, 1, 2, 2, 3, 4)])
        alone = [rank for rank, host in enumerate(hosts) if hosts.count(host) == 1]
        victim = draw.choice(alone if kind == "cut" and alone else range(len(hosts)))
        when = draw.randrange(1, STEPS - 4), draw.random() < 0.3, draw.uniform(0, 0.004)
        return cls(kind, phase, backend, draw.choice(REWRITERS), hosts, victim, *when)

    def __str__(self):
        return f"{self.kind}-{self.phase}-{self.backend}-{self.rewriter}-{self.victim}"

    @property
    def is_unconnected(self):
        return self.phase == "start-up" and self.is_early

    @property
    def is_silent(self):
        """A rank that ends before it has connected looks like one that has yet to start."""
        return self.kind in ("stop", "cut") or self.is_unconnected


def can_make_hosts():
    return os.geteuid() == 0 and shutil.which("ip")


@contextlib.contextmanager
def network_of(hosts):
    """A network namespace for each host, with 10.77.0.HOST on `eth0`. Gives their names' start."""
    prefix = f"pdc-test-{os.getpid()}-"

    def ip(*lines, inside=None):
        command = ["ip", *["-n", f"{prefix}{inside}"] * (inside is not None), "-batch", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)

    numbers = sorted(set(hosts))
    try:
        ip(*(f"netns add {prefix}{number}" for number in [0, *numbers]))
        ip("link add switch type bridge", "link set switch up", inside=0)
        for host in numbers:
            cable = f"link add port{host} type veth peer name eth0 netns {prefix}{host}"
            ip(cable, f"link set port{host} master switch up", inside=0)
            address = f"address add 10.77.0.{host}/24 dev eth0"
            ip(address, "link set eth0 up", "link set lo up", inside=host)
        yield prefix
    finally:
        ip(*(f"netns delete {prefix}{number}" for number in [0, *numbers]))


def enter_host(namespace):
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


def set_cut(prefix, pairs, is_cut):
    """Between those hosts all frames then go astray, and neither hears of it."""
    astray = "lladdr 02:00:00:00:00:01 nud permanent" if is_cut else "nud none"
    for own, other in [*pairs, *(pair[::-1] for pair in pairs)]:
        command = f"ip -n {prefix}{own} neighbour replace 10.77.0.{other} dev eth0 {astray}"
        subprocess.run(command.split(), check=True)
