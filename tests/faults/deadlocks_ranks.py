"""Ranks that wait for each other in different collectives, and ranks that only seem to."""

import threading
import time

import numpy as np
from paddle.distributed import fleet
from training import Training, outcome, own_rank

from paddle_collective.ops import Communicator
from paddle_collective.transpiler import patch_fleet

LONG = 7  # seconds: longer than a deadlock takes to find


def timed(action):
    start = time.monotonic()
    return outcome(action), time.monotonic() - start


def against_a_step(call, backend="auto"):
    patch_fleet()
    fleet.init(is_collective=True)
    # As a DataLoader has.
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    training = Training().transpile(backend=backend, timeout=60).start().train(range(3))
    ranks = Communicator.from_env(backend=backend, timeout=60)
    calls = {
        "all_reduce": lambda: ranks.all_reduce(np.ones(3)),
        "barrier_worker": fleet.barrier_worker,
        "recv": lambda: ranks.recv(np.ones(3), 1),
    }
    found = timed(calls[call] if training.rank == 0 else lambda: training.train([3]))
    time.sleep(1)  # so that no rank is released by another's exit
    return found


def in_a_ring():
    ranks, rank = Communicator.from_env(timeout=60), own_rank()
    pairs = [ranks.new_group([first, (first + 1) % 3]) for first in range(3)]
    return timed(pairs[rank].barrier)


def with_a_second_thread(is_daemon):
    """Rank 0's main thread waits in a step. Its other thread is late with the allreduce."""
    training = Training().transpile(timeout=60).start().train(range(3))
    ranks, sums = Communicator.from_env(timeout=60), []

    def add_up(pause):
        # Nothing but an earlier call tells a daemon from one that only loads data.
        for seconds in [0] * is_daemon + [pause]:
            time.sleep(seconds)
            sums.append(ranks.all_reduce(np.ones(1)).item())

    thread = threading.Thread(target=add_up, args=[LONG * (own_rank() == 0)], daemon=is_daemon)
    thread.start()
    if own_rank() == 1:
        thread.join()
    training.train([3])
    thread.join()
    return sums[-1]


def behind_a_slow_rank():
    """Rank 0 waits for rank 1, which waits in another group for rank 2."""
    ranks = Communicator.from_env(timeout=60)
    first, second = ranks.new_group([0, 1]), ranks.new_group([1, 2])
    time.sleep(LONG * (own_rank() == 2))
    return [group.all_reduce(np.ones(1)).item() for group in (second, first) if group]
