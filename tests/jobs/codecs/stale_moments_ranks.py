"""OneBitAdam on gradients that are no longer those of its warm-up. Each is one rank's part."""

from typing import NamedTuple

import fed
import models
import numpy as np
import paddle
from jobs.checkpoints.checkpoints_ranks import load, save
from jobs.codecs.compression_ranks import Case
from jobs.gpu import gpu_ranks as gpu
from paddle import nn
from training import Scenarios, Training

from paddle_collective.transpiler import OneBitAdam

ROWS, LATE_ROW = 64, 5
ROW_TARGETS = np.random.default_rng(0).normal(0, 0.5, (ROWS, 8))
TEACHER = np.random.default_rng(1).normal(0, 0.3, (8, 4))
FED = Case("onebit", "adamw", "OneBitAdam", decays=True)
FED_STEPS = 16

scenarios = Scenarios()


def all_of(backend):
    if backend == "nccl":
        gpu.simulate()
    return scenarios(backend=backend)


def _squared_error(found):
    return nn.functional.mse_loss(found, paddle.static.data("y", [-1, found.shape[1]]))


def table():
    start = nn.initializer.Assign(np.zeros((ROWS, 8), "float32"))
    ids = paddle.static.data("ids", [-1], "int64")
    return _squared_error(nn.Embedding(ROWS, 8, weight_attr=start)(ids))


def network():
    starts = np.random.default_rng(2).normal(0, 0.3, (2, 8, 32)).astype("float32")
    first = nn.Linear(8, 32, weight_attr=nn.initializer.Assign(starts[0]))
    second = nn.Linear(32, 4, weight_attr=nn.initializer.Assign(starts[1, :4].T))
    return _squared_error(second(nn.functional.relu(first(models.x()))))


def linear():
    start = nn.initializer.Assign(np.zeros((8, 4), "float32"))
    return _squared_error(nn.Linear(8, 4, weight_attr=start)(models.x()))


def lookups(chances):
    def batch(step):
        random, odds = np.random.default_rng(step), chances(step)
        ids = random.choice(ROWS, 16, p=odds / odds.sum())
        return {"ids": ids, "y": ROW_TARGETS[ids] + random.normal(0, 0.2, (16, 8))}

    return batch


def inputs(size):
    def batch(step):
        random = np.random.default_rng(step)
        x = random.normal(size=(32, 8))
        return {"x": x * size(step), "y": np.tanh(x @ TEACHER) + random.normal(0, 0.2, (32, 4))}

    return batch


class Change(NamedTuple):
    model: object
    batch: object
    rate: float = 0.01
    beta2: float = 0.999


CHANGES = {
    "a late row": Change(
        table, lookups(lambda step: np.where(np.arange(ROWS) == LATE_ROW, step >= 50, 1))
    ),
    "rare rows": Change(table, lookups(lambda _: 1 / np.arange(1, ROWS + 1))),
    "inputs jump": Change(network, inputs(lambda step: 30 if step >= 50 else 1)),
    "least squares": Change(linear, inputs(lambda step: 30 if step >= 50 else 1), rate=0.02),
    "inputs grow": Change(network, inputs(lambda step: 30 ** (step / 300))),
    "inputs drop": Change(network, inputs(lambda step: 1 if step >= 15 else 30), beta2=0.95),
}


def learn(name, **options):
    """The last 50 losses and the parameters. Without options, of Paddle's Adam in one process."""
    model, batch, rate, beta2 = CHANGES[name]
    training = Training(model, lambda: paddle.optimizer.Adam(rate, beta2=beta2))
    if options:
        training.transpile(rewriter=OneBitAdam, freeze_step=20, **options)
    training.start()
    losses = [training.run(training.share(batch(step)), [training.loss]) for step in range(300)]
    return np.mean(losses[-50:]), training.parameters()


@scenarios.add
def changes(backend):
    names = CHANGES if backend == "auto" else ("a late row", "inputs jump")
    return {name: (learn(name, backend=backend), learn(name)) for name in names}


def changing_gradients(step, replica):
    """One tensor's jump, another's shrink, and the values that had none get one."""
    gradients = fed.gradients(step, replica)
    if step >= 7:
        gradients[0] *= 1024
        gradients[1] /= 64
        gradients[4].flat[3::7] = 1 / 64
    return gradients


def _fed(backend, steps, resumes=False):
    training = FED._replace(backend=backend).training().start()
    start = fed.weights(training)
    if resumes:
        load(training, "stale", missing_ok=True)
    for step in steps:
        training.run(fed.feed_for(changing_gradients(step, training.rank)))
    if resumes:
        save(training, "stale")
    return start, fed.weights(training)


@scenarios.add
def fed_gradients(backend):
    """The start, the end, and the end of a job that is resumed after every step."""
    resumed = [_fed(backend, [step], resumes=True) for step in range(FED_STEPS)]
    return *_fed(backend, range(FED_STEPS)), resumed[-1][1]
