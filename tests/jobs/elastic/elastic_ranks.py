"""An elastic training script, and the same in one process on the whole batch."""

import ctypes
import gc
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import dygraph
import models
import numpy as np
import paddle
from faults.seeds import enter_host
from paddle import nn, optimizer
from paddle.optimizer import lr
from training import Training, bits, outcome, own_rank

from paddle_collective.ops import Communicator
from paddle_collective.ops._core import RunOutcome
from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    OneBit,
    TopK,
    broadcast_parameters,
    elastic,
    load_checkpoint,
    save_checkpoint,
    synchronize,
)
from paddle_collective.transpiler.rewrite.emitter import CODEC_STEPS_KEY
from paddle_collective.transpiler.runtime import plans
from paddle_collective.transpiler.runtime.elastic import copying, loop, recovery

ROWS = 13  # so that shares are unequal


def scheduled():
    return optimizer.Momentum(lr.CosineAnnealingDecay(0.01, 50))


def with_statistics():
    return models.classify(nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1D(5))(models.x()))


def adam():
    return optimizer.Adam(0.01)


# The model, the optimizer, and the rewriter with its options.
KINDS = {
    "plain": ("mlp", scheduled, GradAllReduce, {"bucket_bytes": 1024}),
    "unfused": ("plain", lambda: optimizer.Adagrad(0.01), GradAllReduce, {"bucket_bytes": 1024}),
    "accumulating": ("mlp", lambda: optimizer.SGD(0.01), GradAllReduce, {"accumulate_steps": 3}),
    "statistics": (with_statistics, adam, GradAllReduce, {}),
    "int8": ("mlp", scheduled, GradAllReduce, {"compression": "int8"}),
    "topk": ("mlp", adam, GradAllReduce, {"compression": TopK(0.1, warmup_steps=2)}),
    "topk momentum": (
        "mlp",
        scheduled,
        GradAllReduce,
        {"compression": TopK(0.05, warmup_steps=2), "bucket_bytes": 1024},
    ),
    "onebit momentum": (
        "mlp",
        scheduled,
        GradAllReduce,
        {"compression": OneBit(warmup_steps=2), "bucket_bytes": 1024},
    ),
    "powersgd": ("mlp", adam, GradAllReduce, {"compression": "powersgd"}),
    "local": ("mlp", scheduled, LocalSGD, {"k_steps": 4, "outer_lr": 0.7, "outer_momentum": 0.5}),
    "local int8": ("mlp", scheduled, LocalSGD, {"k_steps": 4, "compression": "int8"}),
}


class Static:
    def __init__(self, kind, min_ranks=None, **more):
        model, make_optimizer, rewriter, options = KINDS[kind]
        self.own = own = Training(model, make_optimizer, "float64")
        self.runs = options.get("accumulate_steps", 1)
        if min_ranks:
            self.plan = own.transpile(
                rewriter=rewriter, min_ranks=min_ranks, **options, **more
            ).plan
        self.where = {"scope": own.start().scope}
        self.weights = own.parameters

    def step(self, steps, rows=slice(None)):
        batches = [models.batch(each, ROWS) for each in steps]
        feed = {name: np.concatenate([each[name] for each in batches])[rows] for name in "xy"}
        [loss] = self.own.run(feed, [self.own.loss])
        if hasattr(self.own.main, "lr_scheduler"):
            self.own.main.lr_scheduler.step()
        return float(loss)


class Compiled:
    runs, where = 1, {}

    def __init__(self, min_ranks=None):
        dygraph.begin()
        self.model = dygraph.built(dygraph.mlp, own_rank())
        self.rate = lr.CosineAnnealingDecay(0.01, 50)
        given = dygraph.classifying(self.model), optimizer.SGD(self.rate, self.model.parameters())
        self.run = dygraph.eager_step(*given)
        if min_ranks:
            rewriter = GradAllReduce(min_ranks=min_ranks)
            self.run = rewriter.compile(*given, input_spec=dygraph.batch(0))
            self.plan = self.run.plan

    def step(self, steps, rows=slice(None)):
        loss = self.run(*(each[rows] for each in dygraph.batch(steps[0], ROWS)))
        self.rate.step()
        return float(loss)

    def weights(self):
        return dygraph.weights(self.model)


def oracle(kind, steps):
    model = Compiled() if kind == "compiled" else Static(kind)
    for first in range(0, steps, model.runs):
        model.step(range(first, first + model.runs))
    return model.weights()


def train(kind="plain", min_ranks=2, steps=10**9, save_every=0, signals=(), pause=0.0):
    """The test may end it earlier, by a step's number in the file `last`.

    `signals` has a place, a step and a signal for each that a first member sends itself.
    """
    model = Compiled(min_ranks) if kind == "compiled" else Static(kind, min_ranks)
    plan, place = model.plan, own_rank()
    saved = load_checkpoint(plan, "saved", missing_ok=True, **model.where)
    state, losses, voids = saved or {"steps": 0, "sum": 0}, [], 0
    for step in elastic(plan, steps, start=state["steps"], state=state, **model.where):
        if Path("last").exists() and step >= int(Path("last").read_text()):
            break
        os.pwrite(_progress(place), b"%12d %3d" % (step, plan.size), 0)
        for at, when, number in signals:
            if (at, when) == (place, step) and not (mark := Path(f"sent {at} {when}")).exists():
                mark.touch()
                os.kill(os.getpid(), number)
        before = bits(model.weights()) if signals else None
        losses.append(model.step([step], slice(plan.rank, None, plan.size)))
        state.update(steps=step + 1, sum=state["sum"] + step)
        if plan.void:
            voids += 1
            assert model.runs > 1 or not signals or bits(model.weights()) == before
        if save_every and (step + 1) % save_every == 0:
            save_checkpoint(plan, "saved", state, **model.where)
        time.sleep(pause)
    found = {"weights": model.weights(), "state": state, "losses": losses, "voids": voids}
    if plan.spec.codec:
        found["codec steps"] = model.own.get(f"{plan.key}{CODEC_STEPS_KEY}").item()
    if steps == state["steps"]:
        synchronize(plan, **model.where)
    return found | {"synchronized": model.weights()}


def _progress(place, files={}):  # noqa: B006
    return files.get(place) or files.setdefault(
        place, os.open(f"at.{place}", os.O_CREAT | os.O_RDWR)
    )


def with_traps(namespaces=(), **arguments):
    """A file `trap.PHASE.PLACE` has a signal, which that rank sends itself when it comes there."""
    if namespaces:
        enter_host(namespaces[own_rank()])

    def trapped(phase, function):
        def run(*given):
            with suppress(FileNotFoundError):
                number = int((trap := Path(f"trap.{phase}.{own_rank()}")).read_text())
                trap.unlink()
                os.kill(os.getpid(), number)
            return function(*given)

        return run

    recovery.Recovery._catch_up = trapped("regroup", recovery.Recovery._catch_up)
    copying.broadcast_between_steps = trapped("hand-over", copying.broadcast_between_steps)
    os.fsync = trapped("save", os.fsync)
    return train(**arguments)


class _Heap(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def owing_through_a_join():
    """One step has a gradient of ones, which top-k takes 100 steps to deliver."""

    def model():
        zeros = nn.initializer.Constant(0)
        weight = paddle.static.create_parameter([10, 10], "float32", default_initializer=zeros)
        return (paddle.static.data("x", [None, 10, 10]) * weight).sum([1, 2]).mean()

    own = Training(model, lambda: optimizer.SGD(1.0))
    plan = own.transpile(min_ranks=1, compression=TopK(0.01, warmup_steps=0)).plan
    for step in elastic(plan, 130, scope=own.start().scope):
        own.run({"x": np.full((2, 10, 10), step == 0)})
        print("step", step, flush=True)
        time.sleep(0.3 * (plan.size < 3))
    return own.parameters()


def breaking_after_a_lost_save(saves_again):
    model = Static("plain", 1)
    for step in elastic(model.plan, 9, **model.where):
        model.step([step])
        if step == 3:
            if own_rank() == 1:
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGKILL)
            save_checkpoint(model.plan, "saved", **model.where)
            break
    if saves_again:
        save_checkpoint(model.plan, "saved", **model.where)


def regrouping(kind, times):
    """After every round. Gives what the process holds after the first 60, and at the end."""
    model, usage, views = Static(kind, 1), [], []
    prepare_run, regroup = loop.prepare_run, recovery.Recovery.regroup
    loop.prepare_run = lambda handle, mode, _: prepare_run(handle, mode, True)
    recovery.Recovery.regroup = lambda *given: views.append(None) or regroup(*given)
    for step in elastic(model.plan, 10**9, **model.where):
        model.step([step], slice(model.plan.rank, None, model.plan.size))
        if len(views) == 60 + times * len(usage):
            gc.collect()
            status = dict(re.findall(r"(\w+):\s+(\d+)", Path("/proc/self/status").read_text()))
            held = {name: int(status[name]) for name in ("VmRSS", "Threads")}
            libc = ctypes.CDLL(None)
            libc.mallinfo2.restype = _Heap
            held["heap"] = libc.mallinfo2().counts[7] >> 10  # in use
            usage.append(held | {"files": len(os.listdir("/proc/self/fd"))})
        if len(views) > 60 + times and not model.plan.void:
            return usage


def missing_a_round(**arguments):
    """Rank 1 stands after its third as if it had lacked the last bytes, which the others have."""
    take_outcome, rounds, before = loop.take_outcome, [], {}

    def outcome_of_run(handle):
        [plan], found = plans.live_plans(), take_outcome(handle)
        scope = paddle.static.global_scope()
        tensors = {n: scope.find_var(n).get_tensor() for n in plan.spec.state.broadcast}
        tensors |= {n: scope.find_var(n).get_tensor() for n in plan.spec.state.watched}
        rounds.extend([found] * (found is RunOutcome.ROUND))
        if own_rank() == 1 and found is RunOutcome.ROUND and len(rounds) == 3:
            for name, tensor in tensors.items():
                tensor.set(before[name], paddle.CPUPlace())
            return RunOutcome.VOID
        before.update((name, np.array(tensor)) for name, tensor in tensors.items())
        return found

    with mock.patch.object(loop, "take_outcome", outcome_of_run):
        return train(**arguments)


def missing_every_round():
    with mock.patch.object(loop, "take_outcome", lambda _: RunOutcome.VOID):
        return outcome(lambda: train(steps=3))


def failing_before_the_last_save():
    """Also with a rate that the script sets, and a list in `state` that it holds."""
    dygraph.begin()
    updater = optimizer.SGD(1 / 3, (model := dygraph.mlp()).parameters())
    step = GradAllReduce(min_ranks=1).compile(
        dygraph.classifying(model), updater, input_spec=dygraph.batch(0)
    )
    seen = []
    for number in elastic(step.plan, 6, state=(state := {"seen": seen})):
        if (own_rank(), number) == (2, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        step(*dygraph.batch(number))
        updater.set_lr(updater.get_lr() / 2)
        seen.append(number)
        if (own_rank(), number) == (0, 5):
            os.kill(os.getpid(), signal.SIGKILL)
        if number == 5:
            save_checkpoint(step.plan, "saved", state)
    return updater.get_lr(), load_checkpoint(step.plan, "saved")


def breaking_in_a_void_step():
    model = Static("plain", 1)
    steps = elastic(model.plan, 9, **model.where)
    for step in steps:
        if (own_rank(), step) == (1, 3):
            os.kill(os.getpid(), signal.SIGKILL)
        model.step([step])
        if step == 3:
            break


def misuse():
    model = Static("plain", 1)
    plan, where = model.plan, model.where
    found = {
        "run before": outcome(lambda: model.step([0])),
        "save before": outcome(lambda: save_checkpoint(plan, "saved", **where)),
        "communicator": outcome(Communicator.from_env),
        "state": outcome(lambda: elastic(plan, 2, state={"a": object()}, **where), TypeError),
    }
    for step in elastic(plan, 2, **where):
        model.step([step])
        found["twice"] = outcome(lambda: model.step([0]))
        found["load inside"] = outcome(lambda: load_checkpoint(plan, "saved", **where))
    found["run after"] = outcome(lambda: model.step([0]))
    found["second loop"] = outcome(lambda: elastic(plan, 2, **where))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return found


def set_on_one_rank(broadcasts):
    model = Static("plain", 1)
    name = next(iter(model.weights()))
    if own_rank() == 1:
        model.own.set(name, np.full_like(model.own.get(name), 7))
    if broadcasts:
        broadcast_parameters(model.plan, 1, **model.where)
    return outcome(lambda: list(elastic(model.plan, 0, **model.where))) or model.own.get(name)


def with_another_model():
    if Path("odd").exists() and own_rank() == 2:
        KINDS["plain"] = KINDS["statistics"]
    return train(pause=0.01)
