"""Endpoints that are names, on hosts that each have a network namespace and a hosts file."""

import contextlib
import pickle
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from faults.seeds import can_make_hosts, network_of
from harness import WORKER, Job, fleetrun
from training import Training, assert_identical, error

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")

PORT = 6170


class Hosts:
    """Host N has 10.77.0.N, which the others reach, and 10.66.N.1 and fd66:N::1, which none do."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.folder, self._prefix = folder, prefix
        (folder / "nsswitch.conf").write_text("hosts: files\n")
        for host in (1, 2):
            self.knows(host)
            self.ip(
                host,
                "link add side type veth peer name nowhere",
                f"address add 10.66.{host}.1/16 dev side",
                f"address add fd66:{host}::1/16 dev side nodad",
                "link set side up",
                "link set nowhere up",
            )

    def ip(self, host: int, *lines: str) -> None:
        command = ["ip", "-n", f"{self._prefix}{host}", "-batch", "-"]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)

    def knows(self, host: int, *lines: str) -> None:
        (self.folder / f"hosts.{host}").write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))

    def inside(self, host: int) -> list[str]:
        """A command that runs another. `ip netns exec` keeps its mounts from everyone else."""
        files = {f"hosts.{host}": "/etc/hosts", "nsswitch.conf": "/etc/nsswitch.conf"}
        mounts = [
            shlex.join(["mount", "--bind", str(self.folder / ours), theirs])
            for ours, theirs in files.items()
        ]
        script = " && ".join([*mounts, 'RESOLV_MULTI=on exec "$@"'])
        return ["ip", "netns", "exec", f"{self._prefix}{host}", "sh", "-c", script, "sh"]

    @contextlib.contextmanager
    def job(
        self,
        name: str,
        numbers: Sequence[int] = (1, 2),
        function: str = "launched.train_and_listen",
        **arguments: object,
    ) -> Iterator[Job]:
        ranks = range(len(numbers))
        with Job(self.folder, function, numbers, absent=ranks, **arguments) as job:
            job.endpoints = [f"{name.format(numbers[rank])}:{PORT + rank}" for rank in ranks]
            for rank in ranks:
                job.start(rank, self.inside(numbers[rank]), {"GLOO_SOCKET_IFNAME": "eth0"})
            yield job


@pytest.fixture
def hosts(tmp_path: Path) -> Iterator[Hosts]:
    with network_of((1, 2)) as prefix:
        yield Hosts(tmp_path, prefix)


def assert_trained(ranks: list[dict]) -> None:
    assert_identical([rank["parameters"] for rank in ranks])
    assert error(ranks[0]["parameters"], Training().start().train().parameters()) < 1e-5
    assert [rank["everyone"] for rank in ranks] == [[*range(len(ranks))]] * len(ranks)


def as_debian(hosts: Hosts, name: str, second_address: str = "10.77.0.2") -> None:
    hosts.knows(1, f"127.0.1.1 {name.format(1)}", f"{second_address} {name.format(2)}")
    hosts.knows(2, f"127.0.1.1 {name.format(2)}", f"10.77.0.1 {name.format(1)}")


def test_hosts_that_know_themselves_as_loopback_train(hosts: Hosts) -> None:
    # The second is known by an address that its own calls do not come from.
    hosts.ip(2, "address add 10.77.0.102/24 dev eth0")
    as_debian(hosts, "node{}", "10.77.0.102")
    with hosts.job("node{}", (1, 1, 2, 2)) as job:
        ranks = job.results()
    assert_trained(ranks)
    assert ranks[0]["listening"] == {"127.0.1.1", "10.77.0.1"}
    assert ranks[2]["listening"] == {"127.0.1.1", "10.77.0.2", "10.77.0.102"}


def test_names_that_resolve_late_or_at_first_wrongly_train(hosts: Hosts) -> None:
    name = "worker-{}.job.default.svc.cluster.local"
    right = [f"10.77.0.{host} {name.format(host)}" for host in (1, 2)]
    hosts.knows(1, right[0], f"10.77.0.9 {name.format(2)}")  # where an earlier pod was
    with hosts.job(name) as job:
        job.await_log(0, "starting")
        job.await_log(1, f"cannot find the address of {name.format(2)}")
        time.sleep(1)
        for host in (1, 2):
            hosts.knows(host, *right)
        ranks = job.results()
    assert_trained(ranks)
    assert ranks[1]["listening"] == {"10.77.0.2"}


@pytest.mark.parametrize(
    "addresses",
    [
        ["fd66:{}::1", "10.66.{}.1", "10.77.0.{}"],
        pytest.param(["10.66.{}.1", "fd77::{}"], marks=pytest.mark.exhaustive),
        pytest.param(["fd77::{}", "10.77.0.{}"], marks=pytest.mark.exhaustive),
    ],
    ids=["the last works", "only IPv6 works", "both work"],
)
def test_names_with_several_addresses_train(hosts: Hosts, addresses: list[str]) -> None:
    lines = [f"{address.format(host)} node{host}" for address in addresses for host in (1, 2)]
    for host in (1, 2):
        hosts.ip(host, f"address add fd77::{host}/64 dev eth0 nodad")
        hosts.knows(host, *lines)
    with hosts.job("node{}") as job:
        ranks = job.results()
    assert_trained(ranks)
    assert ranks[1]["listening"] == {address.format(2) for address in addresses}


def test_the_name_of_another_host_is_refused_at_once(hosts: Hosts) -> None:
    hosts.knows(1, "10.77.0.2 node2")
    with hosts.job("node2", (1, 1), "meeting.meet", timeout=60) as job:
        for rank, message in enumerate(job.results(30)):
            assert f"{job.name(rank)} cannot listen on its endpoint" in message
            assert "10.77.0.2" in message
            assert "--host" in message


@pytest.mark.exhaustive
def test_fleetrun_trains_on_debians_names(hosts: Hosts) -> None:
    as_debian(hosts, "node{}.test")
    script = [WORKER, hosts.folder, "launched.train_and_listen", "{}"]

    def launch_on(host: int) -> None:
        python = hosts.folder / f"python.{host}"
        python.write_text(
            f'#!/bin/sh\nexec {shlex.join([*hosts.inside(host), sys.executable])} "$@"'
        )
        python.chmod(0o755)
        where = {"host": f"node{host}.test", "ips": "node1.test,node2.test", "port": PORT}
        fleetrun(
            1, hosts.folder, *script, python=python, env={"GLOO_SOCKET_IFNAME": "eth0"}, **where
        )

    with ThreadPoolExecutor() as pool:
        list(pool.map(launch_on, (1, 2)))
    assert_trained([pickle.loads((hosts.folder / f"result.{n}").read_bytes()) for n in (0, 1)])
