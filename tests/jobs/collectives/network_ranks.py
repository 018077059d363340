"""Ranks of test_network.py."""

import ctypes
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
from harness import written

from paddle_collective.ops import CommunicationError, Communicator


def sums(counts):
    with Communicator.from_env(timeout=30) as comm:
        own = [np.arange(count, dtype="float32") + comm.rank for count in counts]
        return [comm.all_reduce(each) for each in own]


def bytes_written(profiles):
    """By this rank in an allreduce of 64 KiB, with its own of those profiles."""
    os.environ["PADDLE_COLLECTIVE_PROFILE"] = profiles[int(os.environ["PADDLE_TRAINER_ID"])]
    with Communicator.from_env(timeout=30) as comm:
        values, before = np.ones(16 << 10, "float32"), written()
        comm.all_reduce(values)
        assert (values == comm.size).all()
        return written() - before


def congestion_controls():
    """Of the connections that have brought this rank data."""
    found = set()
    with Communicator.from_env(timeout=30) as comm:
        for count in (10_000, 1_000_000):  # with the opening, and after it
            comm.all_reduce(np.ones(count, "float32"))
        for name in os.listdir("/proc/self/fd"):
            with suppress(OSError), socket.fromfd(int(name), socket.AF_INET, 0) as each:
                info = each.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
                if struct.unpack_from("Q", info, 128)[0] > 10_000:  # tcpi_bytes_received
                    found.add(each.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 4))
    return found


def subnormal_sums():
    """With rank 0's thread set to take such floats for zero, as Paddle's may be."""
    values = [np.full(8, 1e-40, "float32") for _ in range(2)]
    with Communicator.from_env(timeout=30) as comm:
        libm, mode = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        libm.fegetenv(mode)
        before = mode[7]  # MXCSR
        mode[7] |= 0x8040 * (comm.rank == 0)
        libm.fesetenv(mode)
        comm.all_reduce(values[0])
        comm.all_reduce(values[1], async_op=True).wait()
        mode[7] = before
        libm.fesetenv(mode)
    return values


def _listeners():
    own = {os.path.realpath(each).rpartition(":")[2] for each in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    found = (row[1].split(":") for row in rows if row[3] == "0A" and f"[{row[9]}]" in own)
    return [(socket.inet_ntoa(bytes.fromhex(host)[::-1]), int(port, 16)) for host, port in found]


def call_own_listeners():
    """What calls to the transport's listeners come to, and a sum after them."""
    endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")
    with Communicator.from_env(timeout=30) as comm:
        values = np.ones(1 << 20, "float32")
        comm.all_reduce(values)  # for which far peers connect too
        errors = []
        for address in (each for each in _listeners() if f"{each[0]}:{each[1]}" not in endpoints):
            with socket.socket() as caller:
                caller.settimeout(0.3)
                errors.append(caller.connect_ex(address))
        return errors, comm.all_reduce(values)[0]


def refusal():
    try:
        Communicator.from_env(timeout=60).close()
    except CommunicationError as error:
        return str(error)
