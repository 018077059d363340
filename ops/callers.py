"""Counts the threads that might yet make a collective. The core asks when a wait gets long."""

import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager

_delegating: set[int] = set()


@contextmanager
def delegating() -> Iterator[None]:
    """Meanwhile this thread only waits for others, which make the calls."""
    _delegating.add(threading.get_ident())
    try:
        yield
    finally:
        _delegating.discard(threading.get_ident())


def count(noted: Collection[int]) -> int:
    """`noted` has the system's ids of those that have made one.

    Daemons load data and draw progress bars, so they count only once they are among those.
    """
    frames = sys._current_frames()

    def is_idle(ident: int | None) -> bool:
        if ident in _delegating or ident not in frames:
            return True
        frame = frames[ident]
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        return place == ("concurrent.futures.thread", "_worker")

    return sum(
        (not thread.daemon or thread.native_id in noted) and not is_idle(thread.ident)
        for thread in threading.enumerate()
    )
