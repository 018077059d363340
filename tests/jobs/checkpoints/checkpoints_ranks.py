"""Jobs for test_checkpoints.py. Each function is one rank's part; `stored` outlasts the job."""

import contextlib
import itertools
import os
import random
import resource
import signal
import time
from pathlib import Path

import fed
import models
import numpy as np
import paddle
from jobs.sharded_optimizer.sharding_ranks import large
from paddle import nn
from paddle.optimizer import lr
from training import ThreadedTraining, Training, outcome, own_rank

from paddle_collective.transpiler import (
    CheckpointError,
    LocalSGD,
    MultiThread,
    OneBit,
    OneBitAdam,
    PowerSGD,
    ShardedOptimizer,
    TopK,
    load_checkpoint,
    save_checkpoint,
)

SAVED_AT, LAST = 7, 12
DILOCO = {"rewriter": LocalSGD, "k_steps": 5, "outer_lr": 0.7, "outer_momentum": 0.9}
RUNS = {
    "plain": ("adam", {}),
    "accumulating": ("adam", {"accumulate_steps": 3}),
    "local": ("adam", DILOCO),
    "local on Paddle's ops": ("momentum", {**DILOCO, "backend": "paddle"}),
    "local int8": ("momentum", {**DILOCO, "compression": "int8"}),
    "fp16": ("momentum", {"compression": "fp16"}),
    "int8": ("adam", {"compression": "int8", "backend": "gloo"}),
    "onebit": ("momentum", {"compression": OneBit(2), "accumulate_steps": 2}),
    "topk": ("momentum", {"compression": TopK(0.1, 2)}),
    "powersgd": ("adam", {"compression": PowerSGD(2, 2)}),
    "frozen": ("adam", {"rewriter": OneBitAdam, "freeze_step": 4}),
    "still warming": ("adam", {"rewriter": OneBitAdam, "freeze_step": 9}),
    "sharded": ("adam", {"rewriter": ShardedOptimizer}),
    "sharded sums": ("momentum", {"rewriter": ShardedOptimizer, "accumulate_steps": 3}),
    "threads": ("momentum", {"rewriter": MultiThread, "threads": 2, "compression": OneBit(2)}),
}
DRAINED = {"int8": "int8", "topk": TopK(0.25, 0)}

SHARDED = {"rewriter": ShardedOptimizer}
SWAPPED = {**SHARDED, "offload_dir": "swap"}
# A model, and the options of its jobs on 2, 3 and 1 ranks. The first also runs to the end.
RELAYS = {
    "exact": ("plain", {}, {}, {}),
    "exact sums": ("plain", *[{"accumulate_steps": 2}] * 3),
    "shards": ("plain", SHARDED, SHARDED, SHARDED),
    "swapped sums": (large, *[{**SWAPPED, "accumulate_steps": 2}] * 3),
    "into shards and out": (large, {}, SWAPPED, {}),
    "out of shards and in": ("plain", SHARDED, {}, SHARDED),
}


def _noisy(dropout):
    def model():
        layers = nn.Linear(8, 40), nn.BatchNorm1D(40), nn.ReLU(), nn.Dropout(dropout)
        logits = nn.Sequential(*layers, nn.Linear(40, 5))(paddle.static.data("x", [-1, 8]))
        return nn.functional.cross_entropy(logits, paddle.static.data("y", [-1], "int64"))

    return model


@contextlib.contextmanager
def _started(name, seed):
    how, options = RUNS[name]
    kind = {"adam": paddle.optimizer.Adam, "momentum": paddle.optimizer.Momentum}[how]

    def optimizer():
        return kind(lr.CosineAnnealingWarmRestarts(0.02, 3, 2))

    if "threads" in options:  # their dropout never repeats
        training = ThreadedTraining(_noisy(0.0), optimizer, seed=seed).transpile(**options)
        with training.started():
            yield training
    else:
        yield Training(_noisy(0.3), optimizer, seed=seed).transpile(**options).start()


def save(training, directory, extra=None, **options):
    save_checkpoint(training.plan, directory, extra, scope=training.scope, **options)


def load(training, directory, **options):
    return load_checkpoint(training.plan, directory, scope=training.scope, **options)


def leg(name="exact", number=0, **where):
    model, *options = RELAYS[name]
    return Training(model, "adam", "float64").transpile(**options[number], **where).start()


def _fed(codec, **options):
    return Training(fed.model(), "sgd").transpile(compression=codec, **options).start()


def first_job(stored):
    ends = {}
    for name in RUNS:
        with _started(name, seed=0) as training:
            save(training.train(range(SAVED_AT)), Path(stored, name), {"step": np.int64(SAVED_AT)})
            ends[name] = training.train(range(SAVED_AT, LAST)).parameters()
    for name in RELAYS:
        training = leg(name).train(range(5))
        save(training, Path(stored, name))
        ends[name] = training.train(range(5, 15)).parameters()
    for name, codec in DRAINED.items():
        training = _fed(codec, bucket_bytes=1)
        ends[f"start of {name}"] = fed.weights(training)
        for step in range(3):
            training.run(fed.feed_for(fed.gradients(step, training.rank)))
        save(training, Path(stored, f"fed {name}"))
    return ends


def second_job(stored):
    ends = {}
    for name in RUNS:
        with _started(name, seed=5) as training:
            extra = load(training, Path(stored, name))
            ends[name] = training.train(range(extra["step"], LAST)).parameters()
    training = leg("swapped sums").train(range(3))
    load(training, Path(stored, "swapped sums"))
    ends["swapped sums"] = training.train(range(5, 15)).parameters()
    return ends, _mistakes(Path(stored, "mistakes"))


def _mistakes(stored):
    """Each message, and whether the job still loads what it had saved."""
    training, messages = leg().train(range(2)), {}
    save(training, stored)
    saved = training.parameters()
    training.train(range(2, 4))

    def attempt(name, action):
        before = training.parameters()
        messages[name] = outcome(action, CheckpointError)
        assert all(np.array_equal(before[key], now) for key, now in training.parameters().items())

    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 if training.rank == 1 else soft, hard))
    attempt("no room", lambda: save(training, stored))
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    attempt("extra", lambda: save(training, stored, {"data": {1, 2}}))
    attempt("save apart", lambda: save(training, f"{stored}-{own_rank()}"))
    attempt("load apart", lambda: load(training, f"{stored}" + "-1" * own_rank(), missing_ok=True))
    left = sorted(os.listdir(stored))

    part = stored / "checkpoint-000001/replica-1.0.safetensors"
    if training.rank == 1:
        part.rename(f"{part}.away")
    attempt("one part", lambda: load(training, stored))
    if training.rank == 1:
        Path(f"{part}.away").rename(part)
    load(training, stored)
    loaded = training.parameters()
    alone = (lambda: save(training, stored)) if training.rank == 0 else training.train
    messages["alone"] = outcome(alone)
    return messages, left, (saved, loaded)


def resized_job(stored):
    ends = {}
    for name in RELAYS:
        training = leg(name, 1)
        load(training, Path(stored, name))
        save(training.train(range(5, 10)), Path(stored, f"{name}, later"))
        ends[name] = training.train(range(10, 15)).parameters()
    for name, codec in DRAINED.items():
        training = _fed(codec)
        load(training, Path(stored, f"fed {name}"))
        for _ in range(8):
            training.run(fed.feed_for([np.zeros(shape) for shape in fed.SHAPES]))
        ends[name] = fed.weights(training)
    with _started("local", seed=5) as training:
        load(training, Path(stored, "local"))
        ends["local"] = training.train(range(SAVED_AT, 10), models.batch).parameters()
    return ends


def _save_for_ever(training, stored):
    """Every value of checkpoint n is n."""
    for number in itertools.count(1):
        for name, values in training.parameters().items():
            training.set(name, np.full_like(values, number))
        save(training, stored, {"number": number}, keep=1)


def _large():
    return Training(fed.model([(300, 1000), (50, 1000)]), "momentum").transpile().start()


def killed_while_saving(stored, times):
    """What the directory holds after each kill -9 of a forked copy of this job of one rank."""
    training, moments, found = _large(), random.Random(0), []
    start = time.monotonic()
    save(training, stored, {"number": None})
    seconds = time.monotonic() - start
    for _ in range(times):
        if (child := os.fork()) == 0:
            try:
                _save_for_ever(training, stored)
            finally:
                os._exit(1)
        time.sleep(moments.uniform(0, 0.05 + 2 * min(seconds, 0.1)))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        names = os.listdir(stored)
        number = load(training, stored)["number"]
        found.append(
            (number, set(np.concatenate(fed.weights(training), None).tolist()[::97]), names)
        )
    return found


def save_until_killed(stored):
    training = _large()
    extra = load(training, stored, missing_ok=True)
    assert extra is None or all((each == extra["number"]).all() for each in fed.weights(training))
    print(f"saving after {extra}", flush=True)
    _save_for_ever(training, stored)
