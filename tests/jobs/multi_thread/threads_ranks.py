"""Things that users do with threads as replicas. Each function is one rank's part."""

import time

import models
import numpy as np
import paddle
from jobs.local_sgd.local_sgd_ranks import with_statistics
from training import Scenarios, ThreadedTraining, Training, outcome, own_rank

from paddle_collective.transpiler import MultiThread, broadcast_parameters, synchronize

all_of = Scenarios()
scenario = all_of.add


def transpiled(*model, threads=2, **options):
    training = ThreadedTraining(*model)
    return training.transpile(rewriter=MultiThread, threads=threads, timeout=60, **options)


def one_process(start, *model):
    alone = Training(*model).start()
    for name, value in start.items():
        alone.set(name, value)
    return alone


@scenario
def follows_a_scheduler():
    with transpiled("mlp", "everything", "float64").started() as training:
        alone = one_process(training.parameters(), "mlp", "everything", "float64")
        return training.train().each_thread(), alone.train().parameters()


@scenario
def fetches():
    results = []
    for mode in ("fuse_all_reduce", "all_gather"):
        with transpiled("mlp", "sgd", "float64", trans_mode=mode).started() as training:
            alone = one_process(training.parameters(), "mlp", "sgd", "float64")
            found, expected = (
                each.run(each.share(models.batch(0)), [each.loss, each.minimized[1][0][1]])
                for each in (training, alone)
            )
            results.append((found, expected))
    return results


def failure_of_one_thread(training, spoil):
    feeds = training.shares(training.share(models.batch(0)))
    if training.rank == training.size - 1:
        spoil(feeds[1])
    began = time.monotonic()
    try:
        training.replicas.run(feeds)
    except Exception as error:
        return type(error).__name__, str(error), time.monotonic() - began


@scenario
def one_thread_raises():
    results = []
    training = transpiled()
    for steps, spoil in (
        (0, lambda feed: feed.update(y=feed["y"] + 100)),
        (2, lambda feed: feed.update(y=feed["y"] + 100)),
        (3, lambda feed: feed.update(x=feed["x"][:, :3])),
    ):
        with training.started():
            failure = failure_of_one_thread(training.train(range(steps)), spoil)
            results.append((failure, outcome(training.train)))
    with training.started():
        return results, training.train().each_thread()


@scenario
def one_thread_loads_weights():
    with transpiled().started() as training:
        if training.rank == 0:
            training.set("linear_0.b_0", np.ones(32, "float32"))
        message = outcome(training.train)
        broadcast_parameters(training.plan)
        loaded = training.each_thread()
        return message, loaded, training.train().each_thread()


@scenario
def synchronizes():
    with transpiled(with_statistics).started() as training:
        before = training.train(range(3)).each_thread()
        synchronize(training.plan)
        return before, training.each_thread()


@scenario
def uses_one_executor():
    with transpiled().started() as training:
        feed = training.shares(training.share(models.batch(0)))[0]
        in_a_step = outcome(lambda: Training.run(training, feed))
        training.train([0])
    return outcome(transpiled().start), in_a_step


@scenario
def threads_differ_between_ranks():
    return outcome(transpiled(threads=2 + own_rank()).started().__enter__)


@scenario
def runs_many_steps():
    def deep():
        layers = [paddle.nn.Linear(8, 8) for _ in range(12)]
        outputs = paddle.nn.Sequential(*layers)(paddle.static.data("x", [-1, 8], "float32"))
        return (outputs.tanh() - 0.5).square().mean()

    with transpiled(deep, "sgd", threads=3).started() as training:
        return training.train(range(120), lambda _: {"x": np.eye(12, 8) / 50}).each_thread()
