"""Stays in a rank's place before the launcher, and starts an elastic job's rank again by itself.

The launcher would end all ranks of its host as soon as one has failed.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

_ASKED_TO_END = (0, 128 + signal.SIGINT, 128 + signal.SIGTERM)


def keep(restarts: int) -> Callable[[str], object]:
    """Returns in each rank that it starts, with what tells it of "joined" and later stages."""
    is_elastic, children, signals = False, list[int](), list[int]()

    def pass_on(number: int, _: object) -> None:
        signals.append(number)
        for each in children:
            with suppress(ProcessLookupError):
                os.kill(each, number)

    signal.signal(signal.SIGTERM, pass_on)
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    for _ in range(restarts + 1):
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.setpgid(0, 0)
            return lambda stage: os.write(writing, stage.encode())
        children[:] = [child]
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        status, events = 128 - status if status < 0 else status, b""
        children.clear()
        with suppress(BlockingIOError):
            events = os.read(reading, 1 << 16)
        is_elastic = (is_elastic or b"elastic" in events) and b"finished" not in events
        if not is_elastic or b"joined" not in events or signals or status in _ASKED_TO_END:
            break
    sys.exit(0 if is_elastic else status)
