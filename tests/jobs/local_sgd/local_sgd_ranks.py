"""Things that users do around LocalSGD. Each function is one rank's part."""

import contextlib
import itertools

import models
import numpy as np
import paddle
from jobs.grad_all_reduce.rewriters_ranks import OPTIMIZERS
from training import Scenarios, Training, outcome

from paddle_collective.transpiler import LocalSGD, broadcast_parameters, join, synchronize

OUTER = {"k_steps": 4, "outer_lr": 0.7, "outer_momentum": 0.9}

all_of = Scenarios()
scenario = all_of.add


def started(model="plain", optimizer=OPTIMIZERS["momentum"], dtype="float64", **options):
    return Training(model, optimizer, dtype).transpile(rewriter=LocalSGD, **options).start()


def pretrained():
    return Training("plain", OPTIMIZERS["momentum"], "float64", seed=7).start().parameters()


def set_all(training, parameters):
    for name, value in parameters.items():
        training.set(name, value)


@scenario
def all_ranks_load_weights():
    results = []
    for backend in ("auto", "paddle"):
        training = started(backend=backend, **OUTER)
        set_all(training, pretrained())
        results.append(training.train().parameters())
    return pretrained(), results


@scenario
def one_rank_loads_weights():
    training = started(**OUTER)
    if training.rank == 1:
        set_all(training, pretrained())
    return outcome(training.train)


def set_in_mid_run(backend, ranks, at=6, where=...):
    """After some training, the rate drops to 0 and a weight's values become 10."""
    options = {"k_steps": 4, "outer_lr": 0.7, "outer_momentum": 0.9, "backend": backend}
    training = started(optimizer=OPTIMIZERS["sgd"], **options).train(range(at))
    training.set("learning_rate_0", 0 * training.get("learning_rate_0"))
    if training.rank in ranks:
        values = training.get("linear_0.w_0")
        values[where] = 10
        training.set("linear_0.w_0", values)
    return training


@scenario
def all_ranks_set_weights_in_mid_run():
    runs = [set_in_mid_run(backend, (0, 1)) for backend in ("auto", "paddle")]
    runs += [set_in_mid_run(backend, (0, 1), 8, (3, 5)) for backend in ("auto", "paddle")]
    return [(each.get("linear_0.w_0"), each.train(range(80)).get("linear_0.w_0")) for each in runs]


@scenario
def one_rank_sets_weights_in_mid_run():
    results = []
    for backend, where in ("auto", ...), ("auto", (3, 5)), ("paddle", ...):
        training = set_in_mid_run(backend, [1], 6, where)
        message = outcome(training.train)
        broadcast_parameters(training.plan, 1, scope=training.scope)
        results.append((message, training.train().get("linear_0.w_0")[3, 5]))
    return results


def set_by_a_program(training, name, values):
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        weight = paddle.create_parameter(values.shape, "float64", attr=paddle.ParamAttr(name))
        paddle.assign(paddle.static.data("new", values.shape, "float64"), weight)
    training.exe.run(program, feed={"new": values}, scope=training.scope)


@scenario
def one_value_is_set_under_a_plain_average():
    """On one rank, on both, and on one that then puts it back. A sample would miss that value."""
    results = []
    for backend, put in itertools.product(("auto", "paddle"), (Training.set, set_by_a_program)):
        for ranks, is_undone in ([1], False), ([0, 1], False), ([1], True):
            training = started(k_steps=4, backend=backend).train(range(4))
            before = training.get("linear_0.w_0")
            values = before.copy()
            values[3, 9] = 10
            for each in [values, before][: 1 + is_undone] if training.rank in ranks else ():
                put(training, "linear_0.w_0", each)
            results.append(outcome(training.train) or training.get("linear_0.w_0")[3, 9])
    return results


@scenario
def weights_are_set_inside_join():
    def loop(training, ranks):
        with join(training.plan, scope=training.scope):
            training.train(range(6))
            if training.rank in ranks:
                training.set("linear_0.w_0", np.full((8, 16), 5.0))

    loop(on_both := started(k_steps=4), [0, 1])
    return on_both.get("linear_0.w_0"), outcome(lambda: loop(started(k_steps=4), [0]))


@scenario
def one_rank_goes_back_to_the_last_average():
    training = started(k_steps=4).train(range(4))
    averaged = training.parameters()
    training.train(range(2))
    if training.rank == 1:
        set_all(training, averaged)
    return outcome(training.train)


@scenario
def broadcasts_in_mid_training():
    results = []
    for backend in ("auto", "paddle"):
        training = started(optimizer=OPTIMIZERS["sgd"], backend=backend, k_steps=4, outer_lr=0.7)
        training.train(range(8))
        if training.rank == 1:
            set_all(training, pretrained())
        broadcast_parameters(training.plan, root=1, scope=training.scope)
        snapshot = training.get(LocalSGD().snapshot_name("linear_0.w_0"))
        found = training.train().parameters()
        results.append((snapshot, found, training.get(LocalSGD().snapshot_name("linear_0.w_0"))))
    return pretrained(), results


@scenario
def steps_between_averages_send_nothing():
    # Rank 1 makes no step here, so anything that rank 0 sent would never be answered.
    training = started(k_steps=5, timeout=20)
    start = training.parameters()
    return start, training.train(range(4 if training.rank == 0 else 0)).parameters()


def with_statistics():
    hidden = paddle.nn.Linear(8, 6)(paddle.static.data("x", [-1, 8], "float32"))
    logits = paddle.nn.Linear(6, models.CLASSES)(paddle.nn.BatchNorm1D(6)(hidden))
    return paddle.nn.functional.cross_entropy(logits, paddle.static.data("y", [-1], "int64"))


@scenario
def synchronizes():
    results = []
    for backend in ("auto", "paddle"):
        training = started(with_statistics, "adam", "float32", k_steps=5, backend=backend)
        before = training.train(range(7)).parameters()
        synchronize(training.plan, scope=training.scope)
        after, moment = training.parameters(), training.get("linear_0.w_0_moment1_0")
        results.append((before, after, moment, training.train(range(3)).get("linear_0.w_0")))
    return results


@scenario
def saves_and_loads_as_one_process_does(**_):
    alone = Training("plain", OPTIMIZERS["adam"], "float64", seed=3).start().train(range(2))
    training = started(optimizer=OPTIMIZERS["adam"], **OUTER)
    alone.save(f"alone{training.rank}")
    training.load(f"alone{training.rank}")
    loaded = training.parameters()
    training.train(range(4)).save(f"together{training.rank}")
    alone.load(f"together{training.rank}")
    return loaded, training.parameters(), alone.parameters()


@scenario
def one_rank_steps_its_scheduler():
    def scheduled():
        return paddle.optimizer.SGD(paddle.optimizer.lr.StepDecay(0.05, 1, 0.5))

    training = started(optimizer=scheduled, dtype="float32", k_steps=3)
    if training.rank == 0:
        training.main.lr_scheduler.step()
    return outcome(training.train)


@scenario
def catches_an_exception():
    training = started(k_steps=2)
    batch = training.share(models.batch(0))
    with contextlib.suppress(IndexError, ValueError):
        training.run({**batch, "y": batch["y"] + 100 * training.rank})
    return outcome(training.train)


@scenario
def averages_in_many_slices():
    def large():
        layers = paddle.nn.Linear(8, 1201), paddle.nn.Linear(1201, 1003), paddle.nn.Linear(1003, 5)
        logits = paddle.nn.Sequential(*layers)(paddle.static.data("x", [-1, 8], "float32"))
        return paddle.nn.functional.cross_entropy(logits, paddle.static.data("y", [-1], "int64"))

    training = started(large, "sgd", "float32", k_steps=2, backend="gloo").train([0])
    alone = Training(large, "sgd").start()
    set_all(alone, training.parameters())
    alone.run(training.share(models.batch(1)))
    found, own = training.train([1]).parameters(), alone.parameters()
    return [np.concatenate([each.ravel() for each in run.values()]) for run in (found, own)]
