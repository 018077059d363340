import os
import signal
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from paddle_collective.ops import CommunicationError, Communicator


def await_file(name):
    while not Path(name).exists():
        time.sleep(0.01)


def answering_the_dead():
    """Rank 0 sleeps with a send posted, and wakes to a request from a rank that has died since."""
    communicator = Communicator.from_env(backend="gloo")
    if communicator.rank == 1:
        await_file("stopped")
    work = communicator.all_reduce(np.ones(100_000), async_op=True)  # too long for the opening
    time.sleep(0.3)
    print("posted", flush=True)
    if communicator.rank == 1:
        for name in os.listdir("/proc/self/fd"):  # so that they end with a reset
            with suppress(OSError), socket.socket(fileno=os.dup(int(name))) as each:
                each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    os.kill(os.getpid(), signal.SIGKILL if communicator.rank else signal.SIGSTOP)
    try:
        work.wait()
    except CommunicationError as error:
        return str(error)


def waking_to_a_failed_job(grouped):
    """While rank 2 sleeps, rank 1 gives up, and rank 0 hears of it. Both end with no goodbye."""
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    world = Communicator.from_env(timeout=3 if rank == 1 else 60)
    communicator = world.new_group([0, 1, 2]) if grouped else world
    communicator.barrier()
    if rank == 2:
        print("sleeping", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        await_file("stopped")
    try:
        while True:  # rank 2 may pass one, since the others had come to it
            communicator.barrier()
    except CommunicationError as error:
        if rank == 2:
            return str(error)
    os._exit(0)
