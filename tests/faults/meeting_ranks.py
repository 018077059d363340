"""Ranks that only find each other, and do not import Paddle for that."""

import sys
import time
from pathlib import Path

import numpy as np

from paddle_collective.ops import CommunicationError, Communicator
from paddle_collective.ops.cluster import Cluster
from paddle_collective.tools.checks import peers


def on_one_host() -> tuple[list[int], str, bool]:
    with Communicator.from_env() as ranks:
        everyone = ranks.all_gather(np.array(ranks.rank)).tolist()
    return everyone, str(peers.check(30, has_paddle=False)), "paddle" in sys.modules


def await_all_ranks() -> None:
    """So that a short timeout cannot pass while a peer is still starting."""
    cluster = Cluster.describe()
    Path(f"ready.{cluster.rank}").touch()
    deadline = time.monotonic() + 60
    while len([*Path().glob("ready.*")]) < cluster.size and time.monotonic() < deadline:
        time.sleep(0.02)


def meet(timeout: float) -> list[int] | str:
    """All ranks, or what kept them apart."""
    await_all_ranks()
    try:
        with Communicator.from_env(timeout=timeout) as ranks:
            return ranks.all_gather(np.array(ranks.rank)).tolist()
    except CommunicationError as error:
        return str(error)


def meet_over_gloo(timeout: float) -> list[int] | str:
    from paddle_collective.ops.loader import load_shim

    load_shim()
    return meet(timeout)


def check_peers() -> str:
    await_all_ranks()
    return str(peers.check(120, has_paddle=False))
