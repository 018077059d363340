"""Every rewriter's algorithm in NumPy alone, on `models.plain`.

Paddle keeps the inner optimizers' settings in float32, so these have exact values there.
"""

import copy
import itertools

import numpy as np

NAMES = ("linear_0.w_0", "linear_0.b_0", "linear_1.w_0", "linear_1.b_0")
RATE, MOMENTUM, BETA_2, EPSILON = 2**-5, 0.875, 0.96875, 2**-12
DECAY, CLIP = 0.125, 0.25


def gradients(parameters, x, y):
    first, first_bias, second, second_bias = parameters
    hidden = np.maximum(x @ first + first_bias, 0)
    odds = np.exp(hidden @ second + second_bias)
    by_logit = (odds / odds.sum(axis=1, keepdims=True) - np.eye(odds.shape[1])[y]) / len(y)
    by_hidden = (by_logit @ second.T) * (hidden > 0)
    return [x.T @ by_hidden, by_hidden.sum(axis=0), hidden.T @ by_logit, by_logit.sum(axis=0)]


class Replica:
    """The parameters as one vector, with an optimizer."""

    def __init__(self, start, optimizer):
        self._shapes = [start[name].shape for name in NAMES]
        self.values = np.concatenate([start[name].ravel() for name in NAMES])
        self._optimizer, self._first, self._second, self._updates = optimizer, 0, 0, 0

    def parameters(self):
        ends = np.cumsum([np.prod(shape) for shape in self._shapes])[:-1]
        parts = zip(NAMES, np.split(self.values, ends), self._shapes, strict=True)
        return {name: part.reshape(shape) for name, part, shape in parts}

    def gradient(self, feed):
        found = gradients(self.parameters().values(), feed["x"], feed["y"])
        return np.concatenate([part.ravel() for part in found])

    def update(self, gradient):
        self._updates += 1
        if self._optimizer == "clipped":
            gradient = gradient * min(1, CLIP / np.linalg.norm(gradient))
        if self._optimizer == "adam":
            self._first = MOMENTUM * self._first + (1 - MOMENTUM) * gradient
            self._second = BETA_2 * self._second + (1 - BETA_2) * gradient**2
            spread = np.sqrt(self._second / (1 - BETA_2**self._updates)) + EPSILON
            gradient = self._first / (1 - MOMENTUM**self._updates) / spread
        elif self._optimizer == "momentum":
            gradient = self._first = MOMENTUM * self._first + gradient
        self.values = self.values - RATE * gradient


def shares(batch, replicas):
    return [
        {name: np.split(rows, replicas)[replica] for name, rows in batch.items()}
        for replica in range(replicas)
    ]


def share_gradients(start, optimizer, batches, replicas, *, sums=False, turns=False, runs=1):
    model, pending = Replica(start, optimizer), []
    for batch in batches:
        pending += [model.gradient(feed) for feed in shares(batch, replicas)]
        if len(pending) < runs * replicas:
            continue
        parts = pending if sums else [gradient / len(pending) for gradient in pending]
        for gradient in parts if turns else [sum(parts)]:
            model.update(gradient)
        pending = []
    return [model.parameters()] * replicas


def local_sgd(
    start, optimizer, batches, replicas, *, k_steps=1, begin_step=0, outer_lr=1, outer_momentum=0
):
    models = [Replica(start, optimizer) for _ in range(replicas)]
    snapshot, velocity = models[0].values, 0
    for step, batch in enumerate(batches, 1):
        for model, feed in zip(models, shares(batch, replicas), strict=True):
            model.update(model.gradient(feed))
        mean = np.mean([model.values for model in models], axis=0)
        if step <= begin_step:
            snapshot = mean
        elif (step - begin_step) % k_steps == 0:
            delta = snapshot - mean
            velocity = outer_momentum * velocity + delta
            snapshot = snapshot - outer_lr * (delta + outer_momentum * velocity)
        else:
            continue
        for model in models:
            model.values = snapshot
    return [model.parameters() for model in models]


def uneven_gradients(start, epochs, runs):
    """`epochs` has each rank's feeds. Gives the parameters after each, under Adam."""
    model, pending, steps = Replica(start, "adam"), [], 0
    for ranks in epochs:
        for feeds in itertools.zip_longest(*ranks):
            pending += [model.gradient(feed) for feed in feeds if feed]
            if (steps := steps + 1) % runs == 0:
                model.update(np.mean(pending, axis=0))
                pending = []
        yield model.parameters()


def uneven_local_sgd(start, epochs, k_steps, begin_step=0, outer_lr=1, outer_momentum=0):
    models = [Replica(start, "adam") for _ in epochs[0]]
    snapshot, velocity, steps, moved = models[0].values, 0, 0, set()
    for ranks in epochs:
        for feeds in itertools.zip_longest(*ranks):
            for model, feed in zip(models, feeds, strict=True):
                if feed:
                    model.update(model.gradient(feed))
                    moved.add(model)
            if (steps := steps + 1) > begin_step and (steps - begin_step) % k_steps:
                continue
            delta = snapshot - np.mean([model.values for model in moved], axis=0)
            if steps > begin_step:
                velocity = outer_momentum * velocity + delta
                delta = outer_lr * (delta + outer_momentum * velocity)
            snapshot, moved = snapshot - delta, set()
            for model in models:
                model.values = snapshot
        longest = models[np.argmax(list(map(len, ranks)))]
        if moved:
            longest.values = np.mean([model.values for model in moved], axis=0)
        models = [copy.copy(longest) for _ in models]
        moved = set(models) if moved else set()
        yield longest.parameters()
