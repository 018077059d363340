"""A model whose gradients are its feeds, so that a test chooses them."""

import math

import numpy as np
import paddle
from models import weight_of

# No count is a multiple of 8 but the last, which has whole blocks.
SHAPES = ((37, 29), (301,), (5, 3, 3, 2), (1,), (64, 40))


def model(shapes=SHAPES):
    def build():
        dtype, loss = paddle.get_default_dtype(), None
        for number, shape in enumerate(shapes):
            start = paddle.nn.initializer.Normal(std=0.1)
            weight = weight_of(list(shape), dtype, default_initializer=start)
            # Paddle 3 has no sum in a legacy program.
            part = paddle.mean(weight * paddle.static.data(f"g{number}", list(shape), dtype))
            loss = part if loss is None else loss + part
        return loss

    return build


def feed_for(gradients):
    return {f"g{number}": each * each.size for number, each in enumerate(gradients)}


def gradients(step, replica, shapes=SHAPES):
    """Replicas differ in scale, and every seventh value is zero on all."""
    random, found = np.random.default_rng([step, replica]), []
    for shape in shapes:
        values = random.standard_normal(shape, "float32") * np.float32((1 + replica) / 64)
        values.flat[3::7] = 0
        found.append(values)
    return found


def as_computed(gradient):
    """What the backward pass makes of it, to the bit."""
    return gradient * np.float32(gradient.size) * np.float32(1 / math.prod(gradient.shape))


def weights(training, scope=None):
    return [training.get(f"weight_{number}", scope) for number in range(len(training.feeds))]
