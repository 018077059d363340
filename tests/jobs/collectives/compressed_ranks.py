"""Ranks for test_compressed.py. They record each call, and the test replays it in NumPy."""

import numpy as np

from paddle_collective.ops import CommunicationError, Communicator

COUNTS = (0, 1, 7, 96, 97, 1021, 100_003)
CALLS = 6


def _call(comm, values, errors, later=False):
    before = [each.copy() for each in (values, *errors)]
    done = comm.compressed_all_reduce(values, *errors, async_op=later)
    assert (done.wait() if later else done) is values
    return before, [each.copy() for each in (values, *errors)]


def record():
    with Communicator.from_env() as comm:
        random, calls = np.random.default_rng(comm.rank), {}
        for count in COUNTS:
            errors = comm.onebit_errors(count)
            calls[count] = []
            for number in range(CALLS):
                values = random.normal(0, 1 + comm.rank, count).astype("float32")
                values[::5] = -0.0
                calls[count].append(_call(comm, values, errors, later=number % 2 == 1))
        for fault in (np.inf, np.nan):
            values = np.ones(COUNTS[-1], "float32")
            values[-1] = fault if comm.rank == comm.size - 1 else 1
            calls[str(fault)] = _call(comm, values, errors)
        try:
            # These two counts have the same padding.
            count = 2 + (comm.rank == 0)
            _call(comm, np.ones(count, "float32"), comm.onebit_errors(count))
        except CommunicationError as error:
            calls["mismatch"] = str(error)
    return calls
