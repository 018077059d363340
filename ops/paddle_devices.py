"""The communicators that Paddle has for its devices."""

import math
import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from ._core import rendezvous
from .cluster import Cluster

_LIBRARIES = {"cpu": "gloo", "gpu": "nccl", "xpu": "bkcl"}


class _Ring(NamedTuple):
    cluster: Cluster
    endpoints: list[str]
    store: Any  # rank 0's serves the others for as long as it lives


_ring: list[_Ring] = []  # one at most: Paddle's ops stay with the first that they use


def library_for_device() -> str:
    """What Paddle communicates with on the device that `paddle.set_device()` selects."""
    return _LIBRARIES.get(paddle.device.get_device().partition(":")[0], "xccl")


def resolve_backend(backend: str, needs_own_ops: bool) -> str:
    """On a device, "auto" takes Paddle's own ops wherever they will do: ours have not run there."""
    library = library_for_device()
    if backend != "auto" or library == "gloo":
        return backend
    return "nccl" if library == "nccl" and needs_own_ops else "paddle"


def connect_device(
    library: str,
    ring: int | None,
    cluster: Cluster,
    timeout: float,
    fingerprint: str,
    entries: Sequence[str],
) -> list[str]:
    """Compare plans with all other ranks, and make the ring that Paddle's collective ops look for.

    With no `ring`, ops of the startup program will make it, and this makes the store that they use.
    Returns an endpoint for each rank that those ops may listen on: the job's own are in use.
    """
    if _ring and _ring[0].cluster.endpoints != cluster.endpoints:
        raise ValueError(
            'this process already uses backend="paddle" in a job with other endpoints. '
            "Use a process for each job."
        )
    job = cluster.rank, cluster.endpoints, cluster.job_id
    # Bound while ranks wait for each other, so that no other rank of this host is given them.
    with socket.socket() as for_ops, socket.socket() as for_store:
        ports = f"{_reserve_port(for_ops)} {_reserve_port(for_store)}"
        lines = rendezvous(*job, timeout, fingerprint, entries, ports)
    if not _ring:
        ranks = [line.split() for line in lines.splitlines()]
        address, _, port = ranks[0]
        if ring is None:
            store = _make_global_store(f"{address}:{port}", cluster)
        else:
            is_first, seconds = cluster.rank == 0, math.ceil(timeout)
            store = core.TCPStore(address, int(port), is_first, cluster.size, seconds)
            _make_ring(library, ring, store, cluster)
        _ring.append(_Ring(cluster, [f"{address}:{port}" for address, port, _ in ranks], store))
    return _ring[0].endpoints


def _reserve_port(holder: socket.socket) -> int:
    """One that is free on every interface, as Paddle will need it. Nothing listens on it yet."""
    holder.bind(("", 0))
    return int(holder.getsockname()[1])


def _make_ring(library: str, ring: int, store: Any, cluster: Cluster) -> None:
    rank, size = cluster.rank, cluster.size
    rings, place = core.CommContextManager, paddle.framework._current_expected_place_()
    if library == "xccl":
        rings.create_xccl_comm_context(store, str(ring), place, rank, size, "")
    else:
        rings.set_device_id(int(paddle.device.get_device().partition(":")[2]))
        getattr(rings, f"create_{library}_comm_context")(store, str(ring), rank, size, "")


def _make_global_store(master: str, cluster: Cluster) -> Any:
    """`c_comm_init` takes the process's one store, which Paddle makes from the environment."""
    job = {
        "PADDLE_MASTER": master,
        "PADDLE_TRAINER_ID": str(cluster.rank),
        "PADDLE_TRAINERS_NUM": str(cluster.size),
    }
    # Paddle wants a master whenever it is asked for the store, even once that exists.
    os.environ.setdefault("PADDLE_MASTER", master)
    before = {name: os.environ[name] for name in job if name in os.environ}
    os.environ.update(job)
    try:
        return core.create_or_get_global_tcp_store()
    finally:
        for name in job:
            del os.environ[name]
        os.environ.update(before)
