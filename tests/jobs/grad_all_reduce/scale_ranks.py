"""Ranks for test_scale.py."""

import os
from pathlib import Path

import models
from training import Training

from paddle_collective.transpiler import join


def wide_batch(step):
    return models.batch(step, 48)


def train(**options):
    return (
        Training("plain", "adam").transpile(**options).start().train(batch=wide_batch).parameters()
    )


def resources():
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    kibibytes, threads = (int(status[key].split()[0]) for key in ("VmRSS", "Threads"))
    return kibibytes, threads, len(os.listdir("/proc/self/fd"))


def soak(steps):
    """What the process holds after each tenth of the steps. The second half is inside join()."""
    training = Training("plain", "sgd").transpile(bucket_bytes=1).start()
    feed, held = training.share(models.batch(0)), []

    def half():
        for _ in range(5):
            for _ in range(steps // 10):
                training.run(feed)
            held.append(resources())

    half()
    with join(training.plan, scope=training.scope):
        half()
    return held
