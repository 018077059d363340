"""One rank's part in the tests of join()."""

import models
import numpy as np
import oracle
import paddle
from jobs.grad_all_reduce import legacy_ranks as legacy
from training import Scenarios, Training, outcome, own_rank

from paddle_collective.transpiler import GradAllReduce, LocalSGD, join, save_checkpoint

all_of = Scenarios()

# By epoch, how many batches each of three ranks has.
EPOCHS = {
    "one short": [(10, 9, 10)],
    "the first runs out": [(2, 7, 5), (4, 4, 4), (3, 1, 6)],
    "two have none": [(0, 0, 5), (3, 0, 2)],
    "none has any": [(0, 0, 0), (2, 2, 2)],
}
REWRITERS = {
    "plain": {"bucket_bytes": 1},
    "accumulating": {"accumulate_steps": 3},
    "local": {"rewriter": LocalSGD, "k_steps": 3, "begin_step": 1},
    "diloco": {"rewriter": LocalSGD, "k_steps": 4, "outer_lr": 0.5, "outer_momentum": 0.5},
}


def feed(rank, epoch, step):
    return models.batch(1000 * rank + 100 * epoch + step, 4)


def adam():
    return paddle.optimizer.Adam(oracle.RATE, oracle.MOMENTUM, oracle.BETA_2, oracle.EPSILON)


def everything(training):
    names = training.plan.spec.state.broadcast
    return {name: training.get(name) for name in names}


@all_of.add
def uneven_epochs():
    results = {}
    for rewriter, options in REWRITERS.items():
        training = Training("plain", adam, "float64").transpile(**options)
        for name, epochs in EPOCHS.items():
            start, ends = training.start().parameters(), []
            for epoch, counts in enumerate(epochs):
                with join(training.plan, scope=training.scope):
                    for step in range(counts[training.rank]):
                        training.run(feed(training.rank, epoch, step))
                ends.append((training.parameters(), everything(training)))
            results[rewriter, name] = start, ends
    return results


@all_of.add
def scheduler():
    training = Training("plain", "step_scheduler").transpile().start()
    for _ in range(2):
        with join(training.plan, scope=training.scope):
            training.train(range(3 + 2 * own_rank()))
    return training.main.lr_scheduler.last_epoch, training.parameters()


@all_of.add
def sparse_rows():
    """Beside one process that is given, for each update, the runs that there were."""
    counts, results = (1, 5, 4), []
    for runs in (1, 2):
        model = legacy.recommender, legacy.lazy_adam, "float64"
        training = Training(*model).transpile(accumulate_steps=runs).start()
        alone = Training(*model).start()
        for name, value in training.parameters().items():
            alone.set(name, value)
        with join(training.plan, scope=training.scope):
            for step in range(counts[own_rank()]):
                training.run(legacy.clicks(10 * step + own_rank()))
        for first in range(0, max(counts) - runs + 1, runs):
            steps = range(first, first + runs)
            taken = [10 * step + rank for rank in range(3) for step in steps if step < counts[rank]]
            feeds = list(map(legacy.clicks, taken))
            alone.run({name: np.concatenate([each[name] for each in feeds]) for name in feeds[0]})
        found, expected = training.parameters(), alone.parameters()
        results.append(max(np.abs(found[name] - expected[name]).max() for name in found))
    return results


def failure_of(body, rewriter=GradAllReduce):
    training = Training("plain").transpile(rewriter=rewriter).start()

    def loop():
        with join(training.plan, scope=training.scope):
            body(training)

    return outcome(loop, Exception)


@all_of.add
def drift_after_the_first_has_left():
    def body(training):
        if training.rank == 2:
            training.set("linear_0.b_0", np.ones(16, "float32"))
        training.train(range(3 if training.rank else 0))

    return failure_of(body)


@all_of.add
def exception_in_the_loop():
    def body(training):
        training.train(range(1 + training.rank))
        if training.rank == 2:
            raise KeyError("no such sample")

    return failure_of(body)


@all_of.add
def save_after_one_has_left():
    def body(training):
        if training.rank:
            save_checkpoint(training.plan, "saved", scope=training.scope)

    return failure_of(body)


@all_of.add
def nested():
    def body(training):
        with join(training.plan, scope=training.scope):
            pass

    return failure_of(body)
