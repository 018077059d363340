"""Jobs under the nccl backend, with the CPU playing the GPU: see tests/cuda/outside/support.cc."""

import contextlib
import ctypes
import itertools
from functools import partial
from pathlib import Path

import fed
import models
import numpy as np
import paddle
from harness import TESTS
from jobs.checkpoints.checkpoints_ranks import DILOCO, SHARDED, load, save
from jobs.grad_all_reduce import legacy_ranks as legacy
from training import ALONE, Scenarios, ThreadedTraining, Training, outcome, own_rank

from paddle_collective.ops import gpu, loader
from paddle_collective.transpiler import (
    MultiThread,
    OneBit,
    OneBitAdam,
    PowerSGD,
    TopK,
    broadcast_parameters,
    synchronize,
)

IS_OLD = paddle.__version__ < "3"
CASES = {
    "plain": ("everything", {}),
    "accumulating": ("adam", {"accumulate_steps": 3}),
    "local": ("adam", DILOCO),
    "local int8": ("momentum", {**DILOCO, "compression": "int8"}),
    "fp16": ("momentum", {"compression": "fp16"}),
    "onebit": ("momentum", {"compression": OneBit(2), "accumulate_steps": 2}),
    "topk": ("l2_decay", {"compression": TopK(0.1, 2)}),
    "powersgd": ("momentum", {"compression": PowerSGD(2, 2)}),
    "frozen": ("everything", {"rewriter": OneBitAdam, "freeze_step": 4}),
    "sharded": ("everything", SHARDED),
    "sharded sums": ("momentum", {**SHARDED, "accumulate_steps": 3}),
    "threads": ("step_scheduler", {"rewriter": MultiThread, "threads": 2, "compression": "int8"}),
    "turns": ("adam", {"rewriter": MultiThread, "trans_mode": "all_gather"}),
}
# A case, the steps that end well, and how many of the next step's calls NCCL takes on rank 1.
ABORTS = [
    ("plain", 5, 0),
    ("onebit", 5, 1),
    ("frozen", 5, 0),
    ("frozen", 7, 0),  # in a refresh
    ("local", 4, 0),
    ("sharded", 5, 0),
    ("sharded sums", 5, 1),  # while the parameters are handed out
]
scenarios = Scenarios()


def build_simulator():
    compiling, linking = loader.paddle_arguments()
    here = TESTS / "cuda"
    sources = [
        loader.SOURCES / "cuda/all.cu",
        here / "nccl_stand_in.cc",
        here / "outside/support.cc",
    ]
    sources += (here / f"simulator/{name}.cc" for name in ("cublas", "grid", "streams"))
    arguments = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    arguments += ["-Wno-unknown-pragmas", f"-I{here / 'simulator'}", *compiling]
    arguments += (word for each in sources for word in ("-include", str(each)))
    arguments += ["-xc++", "/dev/null", *linking]
    return loader.build(loader.Recipe("simulator", ["c++"], arguments, "", ""))


def simulate():
    gpu.build_gpu_ops = build_simulator
    gpu.require_gpu = lambda: None
    gpu.place_of = lambda thread, threads: paddle.CPUPlace()


def all_of():
    simulate()
    return scenarios()


@contextlib.contextmanager
def _started(name, backend):
    optimizer, options = CASES[name]
    if "threads" in options:
        with (
            ThreadedTraining("mlp", optimizer)
            .transpile(backend=backend, **options)
            .started() as each
        ):
            yield each
    else:
        yield Training("mlp", optimizer).transpile(backend=backend, **options).start()


@scenarios.add
def handovers():
    """By case: the end on the CPU, and after the GPU has taken over twice, by checkpoints."""
    ends = {}
    for name in CASES:
        with _started(name, "auto") as training:
            ends[name] = [training.train(range(12)).parameters()]
        for backend, steps in (("nccl", range(4)), ("auto", range(4, 7)), ("nccl", range(7, 12))):
            with _started(name, backend) as training:
                load(training, name, missing_ok=True)
                save(training.train(steps), name)
                end = training.parameters()
        ends[name] += end, training.plan.explain()
    return ends


@scenarios.add
def drift_and_its_remedy():
    training = Training("batch_norm").transpile(backend="nccl").start()
    name = next(iter(training.parameters()))
    training.set(name, training.get(name) + own_rank())
    drift = outcome(lambda: training.train([0]))
    broadcast_parameters(training.plan, 1, scope=training.scope)
    synchronize(training.train(range(3)).plan, scope=training.scope)
    return drift, training.parameters()


@scenarios.add
def loss_scaling_and_sparse():
    def scaled():
        return paddle.static.amp.decorate(paddle.optimizer.Adam(0.01), init_loss_scaling=64.0)

    def overflowing(**options):
        training = Training(fed.model(), scaled).transpile(**options).start()
        for step in range(6):
            gradients = fed.gradients(step, training.rank)
            gradients[0][0, 0] = np.inf if own_rank() == 1 and step in (1, 3) else 0
            training.run(fed.feed_for(gradients))
        return training.parameters()

    if not IS_OLD:
        return None
    rewriters = SHARDED, {"rewriter": OneBitAdam, "freeze_step": 2}
    ends = [[overflowing(backend=each, **own) for each in ("auto", "nccl")] for own in rewriters]
    sparse = Training(legacy.recommender, legacy.lazy_adam)
    return ends, outcome(lambda: sparse.transpile(backend="nccl"), ValueError)


@scenarios.add
def files_of_paddles_own():
    """What happens at the next step after each is loaded into a sharded job."""
    errors = []
    for options in ({}, SHARDED):
        path = str(Path(f"saved-{own_rank()}-{len(errors)}").absolute())
        Training("plain", "adam").transpile(backend="nccl", **options).start().train([0]).save(path)
        training = Training("plain", "adam").transpile(backend="nccl", **SHARDED).start()
        training.load(path)
        errors.append(outcome(lambda each=training: each.train([0])))
    return errors


def abort_in_a_step(aborts):
    """For each: what that step and later calls raise, and the parameters before and after it."""
    simulate()
    found = []
    for name, steps, calls in aborts:
        with _started(name, "nccl") as clean, _started(name, "nccl") as training:
            before = training.train(range(steps)).parameters()
            clean.train(range(steps))
            if name == "local":
                unharmed = clean.step_alone(Training("mlp", CASES[name][0]).transpile(ALONE), steps)
            else:
                unharmed = clean.train([steps]).parameters()
            if own_rank() == 1:
                ctypes.CDLL(build_simulator()).pdc_fail_nccl_after(calls)
            actions = [partial(training.train, [steps])] * 2 + [partial(save, training, "aborted")]
            errors = [*map(outcome, actions)]
            found.append((errors, before, training.parameters(), unharmed))
    return found


def train_for_ever():
    simulate()
    training = Training().transpile(backend="nccl").start().train(range(130))
    print("training", flush=True)
    training.train(itertools.count(), lambda _: models.batch(0))
