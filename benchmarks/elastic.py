"""What an elastic job pays while nothing fails, and for a death, a silence and a newcomer."""

import ctypes
import operator
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from binding import compiled
from pair import Host, Pair, interleave, median_of, rank_environments, verdict
from workloads import DEEP, WIDE

ONE_BUCKET = "bucket_bytes=1000000000"  # so that the plain job too updates after its last
RANKS, CHANGES = 3, 5
JOBS = 6  # of each side: equal ones differ by up to a tenth
MEMBERS = (32, 256)


class Job(ExitStack):
    """Of the wide model. Rank 0 is never hit, and says when each of its steps has ended."""

    def __init__(self) -> None:
        super().__init__()
        self._environments, self.ranks = rank_environments([Host()] * RANKS), {}
        self._log = Path(self.enter_context(tempfile.TemporaryDirectory()), "steps")
        self._log.touch()
        for rank in range(RANKS):
            self.start(rank)

    def start(self, rank: int) -> None:
        env, quiet = os.environ | self._environments[rank], subprocess.DEVNULL
        command = [sys.executable, __file__, self._log if rank == 0 else os.devnull]
        self.ranks[rank] = self.enter_context(subprocess.Popen(command, env=env, stderr=quiet))
        self.callback(self.ranks[rank].kill)

    def await_size(self, size: int) -> tuple[float, float, float]:
        """The ends of the last step before that size and of the first in it, and a usual step."""
        began = time.monotonic()
        while True:
            lines = (line.split() for line in self._log.read_text().split("\n")[:-1])
            steps = [(float(end), int(ranks)) for end, ranks in lines]
            ends = [end for end, ranks in steps if ranks == size and end > began]
            if len(ends) > 10:
                before = max((end for end, _ in steps if end < ends[0]), default=0)
                return before, ends[0], median(map(operator.sub, ends[1:], ends))
            if time.monotonic() > began + 120:
                sys.exit(f"the job has not gone on with {size} ranks")
            time.sleep(0.2)

    def seconds_after(self, number: int) -> float:
        sent = time.monotonic()
        self.ranks[RANKS - 1].send_signal(number)
        seconds = self.await_size(RANKS - 1)[1] - sent
        self.ranks[RANKS - 1].kill()
        self.ranks[RANKS - 1].wait()
        return seconds

    def seconds_for_newcomer(self) -> float:
        self.start(RANKS - 1)
        before, first, usual = self.await_size(RANKS)
        return first - before - usual


def _regroup_threads() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    binding, seconds = compiled("regroup.cc"), (ctypes.c_double * 6)()
    binding.regroup.restype = ctypes.c_bool
    print("\nmembers as threads: seconds from each death until all have met again")
    for members in MEMBERS:
        with socket.create_server(("127.0.0.1", 0)) as held:
            if not binding.regroup(members, held.getsockname()[1], len(seconds), seconds):
                sys.exit("the members did not meet")
        print(f"  {members:6}", *(f"{each:6.2f}" for each in seconds))
    verdict(f"{members} regroup in under 1 s: {max(seconds):.2f} s", max(seconds) < 1)


def measure(rounds: int) -> None:
    print("\nms a step on two ranks: plain, elastic, and their ratio")
    for name, workload, count in (("deep", DEEP, 40), ("wide", WIDE, 6)):
        plain, elastic = [], []
        for _ in range(JOBS):
            with ExitStack() as stack:
                trials = {
                    each: partial(stack.enter_context(Pair("ours")).step_ms, workload, each, count)
                    for each in (ONE_BUCKET, f"min_ranks=1, {ONE_BUCKET}")
                }
                for times, more in zip(
                    (plain, elastic), interleave(trials, rounds).values(), strict=True
                ):
                    times.extend(more)
        ratio = median_of(operator.truediv, elastic, plain)
        print(f"  {name:6}{median(plain):8.2f}{median(elastic):8.2f}{ratio:8.3f}")
        verdict("at most 1.03x", ratio <= 1.03)
    with Job() as job:
        job.await_size(RANKS)
        pairs = [
            (job.seconds_after(signal.SIGKILL), job.seconds_for_newcomer()) for _ in range(CHANGES)
        ]
        silence = job.seconds_after(signal.SIGSTOP)
    death, newcomer = map(max, zip(*pairs, strict=True))
    print(f"the wide model on {RANKS} ranks; the longest of {CHANGES} changes")
    verdict(f"a step ends within 1 s of a death: {death:.2f} s", death <= 1)
    verdict(f"and within 12 s of a silence: {silence:.2f} s", silence <= 12)
    verdict(f"a newcomer holds the others up for at most 1 s: {newcomer:.2f} s", newcomer <= 1)
    _regroup_threads()


if __name__ == "__main__":
    from paddle_steps import static_step

    step = static_step(WIDE, int(os.environ["PADDLE_TRAINER_ID"]), "min_ranks=1")
    with open(sys.argv[1], "a", buffering=1) as log:
        while True:
            if not (plan := step()[-1]).void:
                print(time.monotonic(), plan.size, file=log)
