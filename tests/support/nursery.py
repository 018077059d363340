"""Starts ranks as forks of a process that has only imported Paddle, which saves seconds on each.

A rank is a whole process, and ends as any script does. Launcher tests start theirs from scratch.
"""

import ctypes
import functools
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

_SET_CHILD_SUBREAPER = 36
_lock = threading.Lock()


class Forked:
    """What tests use of a `subprocess.Popen`."""

    def __init__(self, command, cwd, env, log, brood=0):
        """Those of one `brood` have the same hash seed and addresses."""
        python, *argv = map(str, command)
        at_import = {k: v for k, v in env.items() if k.startswith(("FLAGS_", "OMP_", "PYTHON"))}
        with _lock:
            parent = _parent(python, tuple(sorted(at_import.items())), brood)
            print(json.dumps([argv, str(cwd), env, str(log)]), file=parent.stdin, flush=True)
            self.pid, self.returncode = int(parent.stdout.readline()), None

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout=600):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _parent(python, settings, _brood):
    """It ends with its input, and so with this process."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # its orphans become our children
    env = os.environ | dict(settings)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([python, __file__], env=env, text=True, **pipes)


def _fork():
    """With all other threads stopped for good, by a signal whose handler never returns.

    Paddle has one, and starts it again in each child, that takes a lock now and then. A child that
    inherited that lock would hang at exit.
    """
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGUSR2, libc.pause)
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        while Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(") ")[2][0] != "S":
            time.sleep(0.001)
        libc.tgkill(os.getpid(), int(thread), signal.SIGUSR2)
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    return child


def _serve():
    """Returns in each rank, with what to run."""
    for line in sys.stdin:
        reading, writing = os.pipe()
        if (middle := _fork()) == 0:
            if (rank := _fork()) == 0:
                os.close(reading)
                os.close(writing)
                return json.loads(line)
            os.write(writing, str(rank).encode())
            os._exit(0)
        os.waitpid(middle, 0)
        print(os.read(reading, 20).decode(), flush=True)
        os.close(reading)
        os.close(writing)
    os._exit(0)


if __name__ == "__main__":
    import zlib  # noqa: F401, I001  Paddle 2.6.2 crashes if it comes first
    import paddle.utils.cpp_extension  # noqa: F401

    gc.freeze()  # or each collection in a rank would search, and so copy, all of Paddle's objects
    sys.argv, folder, environment, log_path = _serve()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(os.devnull) as nothing, open(log_path, "a") as output:
        for number, file in enumerate([nothing, output, output]):
            os.dup2(file.fileno(), number)
    runpy.run_path(sys.argv[0], run_name="__main__")
