"""How the control channel's start-up grows with the ranks."""

import ctypes
import resource
import socket
import sys
from functools import partial
from statistics import median

from binding import compiled
from pair import interleave, verdict

RANKS = (32, 64, 128, 256, 512)


def measure(rounds: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    binding = compiled("rendezvous.cc")
    binding.rendezvous.restype = ctypes.c_double

    def trial(ranks: int) -> float:
        with socket.create_server(("127.0.0.1", 0)) as held:
            seconds = binding.rendezvous(ranks, held.getsockname()[1])
        return seconds if seconds > 0 else sys.exit("the ranks did not meet")

    times = interleave({ranks: partial(trial, ranks) for ranks in RANKS}, rounds)
    print(f"\n{'ranks':>7}{'median, ms':>12}{'worst, ms':>12}{'ms a rank':>12}")
    each = {ranks: 1000 * median(seconds) / ranks for ranks, seconds in times.items()}
    for ranks, seconds in times.items():
        print(f"{ranks:7}{each[ranks] * ranks:12.1f}{1000 * max(seconds):12.1f}{each[ranks]:12.2f}")
    verdict("256 ranks meet and pass a barrier in under 10 s", max(times[256]) < 10)
    growth = each[256] / each[32]
    verdict(f"a rank costs no more among 256 than among 32: {growth:.2f}x", growth <= 1)
