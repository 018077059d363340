"""How far a job comes with a death every 30 s: elastic, and restarting from checkpoints."""

import itertools
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from pair import verdict
from workloads import WIDE

RANKS, DEATHS, SECONDS_BETWEEN = 3, 3, 30


class Job(ExitStack):
    """Under `paddle-collective run --restarts`. It begins once all ranks have warmed up."""

    def __init__(self, min_ranks: int, save_every: int) -> None:
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        command = [Path(sys.executable).with_name("paddle-collective"), "run", "-n", RANKS]
        command += ["--restarts", DEATHS, Path(__file__).resolve(), min_ranks, save_every]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._launcher = subprocess.Popen(list(map(str, command)), cwd=self._folder, **quiet)
        self.enter_context(self._launcher)
        self.callback(self._launcher.terminate)
        while self.steps() < 30:
            time.sleep(0.1)

    def steps(self) -> int:
        """That the model has made. After a restart, they go back to the checkpoint's."""
        if self._launcher.poll() is not None:
            sys.exit("the job has ended")
        return max((int(each.read_text() or 0) for each in self._folder.glob("steps.*")), default=0)

    def rate(self, seconds: float, victims: range = range(0)) -> float:
        """Each dies a third of the way through so many seconds."""
        first = self.steps()
        for victim in victims or [None]:
            time.sleep(seconds / 3)
            if victim is not None:
                os.kill(int((self._folder / f"process.{victim}").read_text()), signal.SIGKILL)
            time.sleep(seconds * 2 / 3)
        return (self.steps() - first) / seconds / max(len(victims), 1)

    def seconds_of_a_save(self) -> float:
        return median(map(float, (self._folder / "saves").read_text().split()))


def measure(_rounds: int) -> None:
    with Job(0, 5) as job:
        job.rate(2)
        save = job.seconds_of_a_save()
    with Job(0, 0) as job:
        undisturbed = job.rate(10)
    # Young's interval, which loses the least to saving and to repeating.
    interval = math.sqrt(2 * save * SECONDS_BETWEEN)
    print(f"\nthe wide model on {RANKS} ranks; a save takes {save:.2f} s; steps a second")
    print(f"  no death and no save {undisturbed:23.2f}")
    with Job(0, round(interval * undisturbed)) as job:
        restarting = job.rate(SECONDS_BETWEEN, range(DEATHS))
    print(f"  restarting, with a save every {interval:4.1f} s {restarting:7.2f}")
    with Job(1, 0) as job:
        elastic = job.rate(SECONDS_BETWEEN, range(DEATHS))
    print(f"  elastic {elastic:36.2f}")
    verdict(f"at least 1.3x the progress: {elastic / restarting:.2f}x", elastic >= 1.3 * restarting)


def _train(min_ranks: int, save_every: int) -> None:
    import paddle
    from paddle_steps import static_programs

    from paddle_collective import transpiler

    startup, main, loss = static_programs(WIDE, getattr(paddle.optimizer, WIDE.optimizer), True)
    plan = transpiler.GradAllReduce(min_ranks=min_ranks or None).transpile(startup, main)
    exe, place = paddle.static.Executor(paddle.CPUPlace()), plan.rank
    exe.run(startup)
    Path(f"process.{place}").write_text(str(os.getpid()))
    first = (transpiler.load_checkpoint(plan, "saved", missing_ok=True) or {"steps": 0})["steps"]
    batch = WIDE._replace(batch=RANKS * WIDE.batch).batch_for(0)
    steps = os.open(f"steps.{place}", os.O_CREAT | os.O_WRONLY)
    for step in transpiler.elastic(plan, 2**50) if min_ranks else itertools.count(first):
        os.pwrite(steps, b"%12d" % step, 0)
        exe.run(main, {name: each[plan.rank :: plan.size] for name, each in batch.items()}, [loss])
        if save_every and (step + 1) % save_every == 0:
            began = time.monotonic()
            transpiler.save_checkpoint(plan, "saved", {"steps": step + 1})
            with open("saves", "a") as saves:
                print(time.monotonic() - began, file=saves)


if __name__ == "__main__":
    _train(*map(int, sys.argv[1:]))
