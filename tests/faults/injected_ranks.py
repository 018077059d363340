"""One rank of a job that first trains cleanly, and then again with a fault."""

import contextlib
import functools
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import models
from faults.seeds import SAVE_EVERY, STEPS, TIMEOUT, Fault, enter_host
from harness import shared_memory
from training import ThreadedTraining, Training, own_rank

from paddle_collective.transpiler import (
    LocalSGD,
    MultiThread,
    OneBitAdam,
    ShardedOptimizer,
    TopK,
    save_checkpoint,
)

BAD_LABELS = models.batch(0)["y"] + 99
OPTIONS = {
    "plain": {"bucket_bytes": 1},
    "accumulating": {"accumulate_steps": 2},
    "int8": {"compression": "int8", "bucket_bytes": 1},
    "topk": {"compression": TopK(0.1, warmup_steps=2)},
    "local": {"rewriter": LocalSGD, "k_steps": 2},
    "onebit adam": {"rewriter": OneBitAdam, "freeze_step": 4},
    "sharded": {"rewriter": ShardedOptimizer, "offload_dir": "swap"},
    "threads": {"rewriter": MultiThread, "threads": 2},
}


def transpiled(rewriter, **options):
    # A shard is swapped only if it is large.
    model = functools.partial(models.mlp, 2**15) if rewriter == "sharded" else "plain"
    kind = ThreadedTraining if rewriter == "threads" else Training
    return kind(model, "adam").transpile(**OPTIONS[rewriter], **options)


def started(training):
    if isinstance(training, ThreadedTraining):
        return training.started()
    return contextlib.nullcontext(training.start())


def note(name, value):
    Path(f"unfinished.{name}").write_bytes(pickle.dumps(value))
    Path(f"unfinished.{name}").rename(name)


def strike(fault):
    note("struck", time.monotonic())
    if fault.kind == "cut":
        link = "lo" if fault.backend == "shm" else "eth0"
        subprocess.run(["ip", "link", "set", link, "down"], check=True)
    elif fault.kind in ("kill", "stop"):
        os.kill(os.getpid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
    elif fault.kind == "exit":
        sys.exit(0)
    else:
        raise ZeroDivisionError("the script's own fault")


def strike_amid(fault, work):
    """A signal or a cut comes at any moment of the work. A script can only fail in its own call."""
    if fault.kind in ("exit", "exception"):
        with contextlib.suppress(Exception):
            work(spoiled=True)
        strike(fault)
    timer = threading.Timer(fault.delay, strike, [fault])
    timer.start()
    work(spoiled=False)
    timer.join()


def strike_in_next_save(fault):
    fsync, calls = os.fsync, itertools.count()

    def synchronise(file):
        if next(calls) == 0:
            strike(fault)
        fsync(file)

    os.fsync = synchronise


def await_all_ready(ranks):
    """Building takes longer on a busy machine than the timeout allows."""
    Path(f"ready.{own_rank()}").touch()
    while len([*Path().glob("ready.*")]) < ranks:
        time.sleep(0.005)


def rank(seed, namespaces):
    fault = Fault.of(seed)
    if namespaces:
        enter_host(f"{namespaces}{fault.hosts[own_rank()]}")
    clean, unaveraged = [], []
    if not fault.is_unconnected:
        with started(transpiled(fault.rewriter, timeout=60)) as training:
            clean = [training.parameters()]
            for step in range(STEPS):
                if fault.rewriter == "local":
                    unaveraged.append(training.step_alone(Training("plain", "adam"), step))
                clean.append(training.train([step]).parameters())
    note(f"unaveraged.{own_rank()}", unaveraged)
    note(f"clean.{own_rank()}", clean)

    training, history = transpiled(fault.rewriter, timeout=TIMEOUT), []
    await_all_ready(len(fault.hosts))
    try:
        train(fault, fault.phase if own_rank() == fault.victim else None, training, history)
    except RuntimeError as error:
        last = training.parameters() if history else None
        note(f"failed.{own_rank()}", (time.monotonic(), str(error), history, last))
        raise
    return history


def train(fault, phase, training, history):
    def step(number, spoiled=False):
        # A label beyond the classes fails in the forward pass.
        training.train([number], lambda n: models.batch(n) | ({"y": BAD_LABELS} if spoiled else {}))
        history.append(training.parameters())

    if phase == "start-up":
        strike(fault)
    with started(training):
        note(f"memory.{own_rank()}", shared_memory())
        history.append(training.parameters())
        for number in range(STEPS):
            if phase == "step" and number == fault.step and fault.is_early:
                strike(fault)
            if phase == "step" and number == fault.step and not fault.is_early:
                strike_amid(fault, functools.partial(step, number))
            else:
                step(number)
            if (number + 1) % SAVE_EVERY == 0:
                if phase == "checkpoint" and number // SAVE_EVERY == fault.step // SAVE_EVERY:
                    strike_in_next_save(fault)
                extra = {"steps": number + 1}
                save_checkpoint(training.plan, "saved", extra, scope=training.scope)
