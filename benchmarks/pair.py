"""The ranks of one engine, as a rule two, which sleep until they are asked to work."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from workloads import Workload


class Host(NamedTuple):
    address: str = "127.0.0.1"
    interface: str = "lo"
    prefix: tuple[str, ...] = ()  # runs a command there


def rank_environments(hosts: Sequence[Host]) -> list[dict[str, str]]:
    """What the launcher would give each rank."""
    with ExitStack() as held:
        probes = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in (*hosts, 0)]
        *ports, master = (probe.getsockname()[1] for probe in probes)
    endpoints = [f"{host.address}:{port}" for host, port in zip(hosts, ports, strict=True)]
    return [
        {
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": str(len(hosts)),
            "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
            "PADDLE_MASTER": f"{hosts[0].address}:{master}",
            "PADDLE_DISTRI_BACKEND": "gloo",
            "GLOO_SOCKET_IFNAME": host.interface,
            "OMP_NUM_THREADS": "1",
        }
        for rank, host in enumerate(hosts)
    ]


class Pair(ExitStack):
    def __init__(self, engine: str, hosts: Sequence[Host] = (Host(), Host())) -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._ranks = []
        for rank, (host, env) in enumerate(zip(hosts, rank_environments(hosts), strict=True)):
            process = subprocess.Popen(
                [*host.prefix, sys.executable, Path(__file__).with_name("rank.py"), engine],
                env=os.environ | env | {"BENCH_FOLDER": str(self._folder)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.enter_context((self._folder / f"log.{rank}").open("w")),
                text=True,
            )
            self.enter_context(process)
            self.callback(process.kill)
            self._ranks.append(process)

    def ask(self, *request: Any) -> list[Any]:
        for process in self._ranks:
            print(json.dumps(request), file=process.stdin, flush=True)
        answers = []
        for rank, process in enumerate(self._ranks):
            if not (line := process.stdout.readline()):
                sys.exit(
                    f"rank {rank} failed:\n{(self._folder / f'log.{rank}').read_text()[-3000:]}"
                )
            answers.append(json.loads(line))
        return answers

    def step_ms(self, workload: Workload, variant: str, steps: int, *copy: int) -> float:
        """The mean step of the slower rank."""
        return 1000 * max(self.ask("train", workload, variant, steps, *copy)) / steps


def interleave(
    trials: dict[Any, Callable[[], Any]], rounds: int, warm_up: bool = True
) -> dict[Any, list]:
    """Run each trial once a round, reversing the order each time."""
    results: dict[Any, list] = {name: [] for name in trials}
    for number in range(rounds + warm_up):
        for name in reversed(trials) if number % 2 else trials:
            results[name].append(trials[name]())
    return {name: values[warm_up:] for name, values in results.items()}


def interleave_copies(trial: Callable[[bool, int], float], rounds: int) -> list[list[float]]:
    """Each round's mean without something, and with it. `trial` gets which, and a copy's number.

    Equal programs differ by a few percent, and those that a process builds later are slower. So
    each side has several, built by turns, and neither has the first.
    """
    sides = (1, 4, 6, 7), (2, 3, 5, 8)
    trial(False, 0)
    trials = {copy: partial(trial, copy in sides[1], copy) for copy in range(1, 9)}
    times = interleave(trials, rounds)
    return [[*map(statistics.mean, zip(*map(times.get, side), strict=True))] for side in sides]


def median_of(combine: Callable[..., float], *series: list[float]) -> float:
    """Combine the figures of each round first, so that slow drift of the machine cancels."""
    return statistics.median(map(combine, *series))


def verdict(claim: str, met: bool) -> None:
    print(f"  {'met   ' if met else 'MISSED'} {claim}", flush=True)
