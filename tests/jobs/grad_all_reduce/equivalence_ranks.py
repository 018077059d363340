"""The runs that test_equivalence.py holds against one process."""

from typing import NamedTuple

import models
import numpy as np
import paddle
from optimizers import OPTIMIZERS
from training import Training


class Case(NamedTuple):
    model: str
    optimizer: str
    dtype: str = "float64"
    accumulate_steps: int = 1
    lopsided: bool = False

    def __str__(self):
        return (
            "-".join(map(str, self[:3]))
            + f"-x{self.accumulate_steps}"
            + "-lopsided" * self.lopsided
        )

    def build(self):
        return Training(self.model, self.optimizer, self.dtype)

    def batch(self, step):
        batch = models.batch(step, 12 * self.accumulate_steps)
        if self.lopsided:
            # The rows of the last rank, at least, are 100 times larger than rank 0's.
            batch["x"][np.arange(len(batch["x"])) % 12 >= 6] *= 100
        return batch


WHOLE_BATCH = [
    *(
        Case(model, optimizer, dtype)
        for model in ("mlp", "cnn", "lstm", "transformer", "cond")
        for optimizer in ("sgd", "momentum")
        for dtype in ("float32", "float64")
    ),
    *(
        Case("mlp", name, "float32" if name == "norm_clip" else "float64")
        for name in OPTIMIZERS
        if name not in ("sgd", "momentum")
    ),
    Case("while_loop", "momentum"),
    Case("odd_parameters", "momentum"),
    Case("derived_weights", "momentum"),
    Case("mlp", "global_clip", lopsided=True),
    Case("mlp", "global_clip", accumulate_steps=4, lopsided=True),
    *(
        Case("mlp", name, accumulate_steps=3)
        for name in ("everything", "adamax", "asgd", "merged_adam")
    ),
    Case("lstm", "momentum", "float32", accumulate_steps=2),
]
OWN_GRADIENTS = [
    Case(model, optimizer, dtype)
    for model in ("batch_norm", "cond_by_data")
    for optimizer in ("sgd", "momentum")
    for dtype in ("float32", "float64")
]


def train_all(backend):
    results = {}
    for number, case in enumerate(WHOLE_BATCH + OWN_GRADIENTS):
        # Each case has many small buckets on one backend, and the default ones on the other.
        training = case.build().transpile(
            backend=backend,
            accumulate_steps=case.accumulate_steps,
            bucket_bytes=200 if number % 2 == (backend == "gloo") else None,
        )
        training.start().train(batch=case.batch, runs=case.accumulate_steps)
        results[str(case)] = training.parameters()
    return results


def mixed_gradients(transpile, **options):
    """The gradients of one step of a model with all four dtypes, and its SGD updates by hand."""
    training = Training("mixed_dtypes", optimizer=None)
    with training.building():
        pairs = paddle.static.append_backward(training.loss)
        for parameter, gradient in pairs:
            wide = parameter.astype("float64") - 0.5 * gradient.astype("float64")
            paddle.assign(wide.astype(parameter.dtype), parameter)
    if transpile:
        training.transpile(params_grads=pairs, **options)
    return training.start(), [gradient for _, gradient in pairs]


def average_mixed():
    alone, own = mixed_gradients(transpile=False)
    together, mean = mixed_gradients(transpile=True)
    feed = together.share(models.batch(0))
    return {
        "own": alone.run(feed, own),
        "mean": together.run(feed, mean),
        "parameters": together.train().parameters(),
    }


def with_options(options):
    return [Training().transpile(**each).start().train().parameters() for each in options]
