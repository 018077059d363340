"""Dygraph models, and the same training in one process on the whole batch as their oracle."""

import copy
import os

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional

FEATURES, CLASSES = 8, 4


def begin():
    paddle.disable_static()
    paddle.set_default_dtype("float64")


def place():
    """This rank, and the number of ranks."""
    endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"]
    return int(os.environ["PADDLE_TRAINER_ID"]), endpoints.count(",") + 1


def mlp(width=16):
    return nn.Sequential(nn.Linear(FEATURES, width), nn.Tanh(), nn.Linear(width, CLASSES))


def built(make, seed=0):
    """With the same names each time, as in a new process."""
    paddle.seed(seed)
    with paddle.utils.unique_name.guard():
        return make()


def twins(make=mlp):
    """One that starts differently on each rank, and rank 0's for the oracle."""
    return built(make, place()[0]), built(make)


def batch(step, rows=None):
    """Unless `rows` is given, ranks get unequal shares of it."""
    random, rows = np.random.default_rng(step), rows or 7 + step % 3
    x = random.normal(size=(rows, FEATURES)).astype(paddle.get_default_dtype())
    return paddle.to_tensor(x), paddle.to_tensor(random.integers(CLASSES, size=rows))


def share(tensors):
    rank, size = place()
    return [each[rank::size] for each in tensors]


def classifying(model):
    return lambda x, y: functional.cross_entropy(model(x), y)


def eager_step(loss_fn, optimizer):
    """What a compiled step stands for."""

    def step(*arguments):
        result = loss_fn(*arguments)
        (result[0] if isinstance(result, tuple) else result).backward()
        optimizer.step()
        optimizer.clear_grad()
        return result

    return step


def weights(owner):
    """Of a Layer or an optimizer, by position."""
    tensors = (each for each in owner.state_dict().values() if isinstance(each, paddle.Tensor))
    return {at: copy.copy(each.numpy()) for at, each in enumerate(tensors)}
