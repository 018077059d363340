"""Programs with static collectives in them. Each function is one rank's part."""

import os

import models
import numpy as np
import paddle
from training import Scenarios, Training, outcome, own_rank

from paddle_collective.transpiler import LocalSGD, static

DTYPES = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool")
OPS = ("sum", "prod", "min", "max")

all_of = Scenarios()
scenario = all_of.add


def values(rank, dtype, rows):
    return np.random.default_rng(rank).integers(0, 4, size=(rows, 3)).astype(dtype)


class Plain:
    """A program with no optimizer."""

    def __init__(self, build, dtypes=("float32",)):
        self.main, self.startup = paddle.static.Program(), paddle.static.Program()
        self.exe, self.scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
        self.dtypes = dtypes
        with paddle.static.program_guard(self.main, self.startup):
            self.results = build(*(paddle.static.data(each, [-1, 3], each) for each in dtypes))

    def start(self):
        self.exe.run(self.startup, scope=self.scope)
        return self

    def run(self, rows):
        feed = {dtype: values(own_rank(), dtype, rows) for dtype in self.dtypes}
        found = self.exe.run(self.main, feed, list(self.results.values()), scope=self.scope)
        return dict(zip(self.results, found, strict=True))


@scenario
def every_collective():
    def build(*feeds):
        results = {}
        for dtype, x in zip(DTYPES, feeds, strict=True):
            for op in (*OPS, "mean") if "float" in dtype else OPS:
                results[dtype, "all_reduce", op] = static.all_reduce(x, op)
                results[dtype, "reduce_scatter", op] = static.reduce_scatter(x, op)
            results[dtype, "broadcast", None] = static.broadcast(x, root=1)
            results[dtype, "all_gather", None] = static.all_gather(x)
            results[dtype, "all_to_all", None] = static.all_to_all(x)
        return results

    program = Plain(build, DTYPES).start()
    shapes = {key[1]: tuple(value.shape) for key, value in program.results.items()}
    return shapes, {rows: program.run(rows) for rows in (6, 6000)}


def _with_mean_loss(found):
    def model():
        loss = models.plain()
        found.append(static.all_reduce(loss, "mean"))
        return loss

    return model


def _losses(training, found):
    feeds = (training.share(models.batch(step)) for step in range(20))
    return [list(map(float, training.run(feed, found))) for feed in feeds]


@scenario
def a_metric_in_training():
    """Averaged three times: before minimize(), after it, and after transpile()."""
    found = []
    training = Training(_with_mean_loss(found), "momentum", "float64")
    with training.building():
        found.append(static.all_reduce(training.loss, "mean"))
    training.transpile(bucket_bytes=1)
    with training.building():
        found.append(static.all_reduce(training.loss, "mean"))
    return training.start().parameters(), _losses(training, found), training.parameters()


@scenario
def a_metric_between_updates_and_meetings():
    losses = []
    for options in ({"accumulate_steps": 2}, {"rewriter": LocalSGD, "k_steps": 3}):
        found = []
        training = Training(_with_mean_loss(found), "momentum", "float64").transpile(**options)
        losses += _losses(training.start(), [training.loss, *found])
    return losses


@scenario
def an_evaluation_program_on_the_same_startup():
    training, evaluation = Training("plain").transpile(), paddle.static.Program()
    with paddle.static.program_guard(evaluation, training.startup):
        total = static.all_reduce(paddle.static.data("right", [], "int64"))
    training.start().train([0])
    feed = {"right": np.array(own_rank() + 1)}
    [found] = training.exe.run(evaluation, feed, [total], scope=training.scope)
    training.train([1])
    return found


@scenario
def saving_leaves_the_handle_out():
    found = []
    training = Training(_with_mean_loss(found)).start()
    path = f"saved.{os.environ['PADDLE_TRAINER_ID']}"
    training.save(path)
    Training("plain").start().load(path)
    training.start().load(path)
    return training.run(models.batch(own_rank()), [training.loss, *found])


@scenario
def mistakes():
    def gathering():
        return Plain(lambda x: {"": static.all_gather(x)})

    splitting = Plain(lambda x: {"": static.all_to_all(x)})
    return {
        "no startup": outcome(lambda: gathering().run(6), Exception),
        "counts": outcome(lambda: gathering().start().run(6 + own_rank())),
        "rows": outcome(lambda: splitting.start().run(7 if own_rank() == 1 else 6)),
    }


@scenario
def differentiating():
    def model(detach):
        loss = models.plain()
        return loss * static.all_reduce(loss.detach() if detach else loss, "max")

    refused = outcome(lambda: Training(lambda: model(False)), Exception)
    training = Training(lambda: model(True), "sgd", "float64").transpile().start()
    before = training.parameters()
    return refused, before, training.train([0]).parameters()
