"""Free ports, from below those that the system hands out to outgoing connections."""

import secrets
import socket
from contextlib import ExitStack

FIRST, END = 20000, 32768
_TRIES = 200


def reserve(count: int, held: ExitStack) -> int:
    """The first of so many in a row. They stay bound, but closed to callers, until `held` ends."""
    for _ in range(_TRIES):
        first = FIRST + secrets.randbelow(END - FIRST - count)
        with ExitStack() as trial:
            try:
                for port in range(first, first + count):
                    trial.enter_context(socket.socket()).bind(("", port))
            except OSError as error:
                fault = error
            else:
                held.push(trial.pop_all())
                return first
    raise OSError(f"found no {count} free ports in a row from {FIRST} to {END}: {fault}.")
