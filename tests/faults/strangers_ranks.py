"""Ranks for test_strangers.py."""

import os

import numpy as np

from paddle_collective.ops import Communicator
from paddle_collective.ops.cluster import Cluster


def start_up(times: int, first_port: int) -> list[list[int]]:
    """Each time on new endpoints, so with a new control channel, shared memory and Gloo."""
    rank, results = Cluster.describe().rank, []
    for turn in range(times):
        os.environ["PAUSE_AFTER_LISTEN"] = "" if turn % 2 else "yes"
        port = first_port + 3 * turn
        endpoints = [f"127.0.0.{host}:{port + at}" for at, host in enumerate((1, 1, 2))]
        with Communicator(rank, endpoints, timeout=60) as ranks:
            results.append(ranks.all_gather(np.array(turn + rank)).tolist())
    return results
