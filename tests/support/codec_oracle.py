"""Every codec, and the updates that go with them, in NumPy alone and for one tensor at a time.

A codec's `mean` takes an array with a row for each worker. All is in float32, as in the product,
because any other rounding would soon flip a code.
"""

import itertools

import ml_dtypes
import numpy as np
from oracle import BETA_2, CLIP, DECAY, EPSILON, MOMENTUM, RATE


def _fp16(block):
    scale = np.ldexp(np.float32(1), np.frexp(np.abs(block).max())[1] - 15)
    return (block / scale).astype("float16").astype("float32") * scale


def _int8(block):
    scale = max(np.abs(block).max() / np.float32(127), np.finfo("float32").tiny)
    return np.rint(block * (np.float32(1) / scale)) * scale


def _onebit(block):
    scale = np.float32(np.sqrt(np.mean(block.astype(float) ** 2)))
    return np.where(block >= 0, scale, -scale)


ROUNDINGS = {
    "fp16": _fp16,
    "bf16": lambda block: block.astype(ml_dtypes.bfloat16).astype("float32"),
    "int8": _int8,
    "onebit": _onebit,
}


def _weighted(weights, rows):
    return sum(np.float32(weight) * row for weight, row in zip(weights, rows, strict=True))


def is_vector(shape):
    return sum(size > 1 for size in shape) < 2


class Blocks:
    def __init__(self, name):
        self._round, self._keeps = ROUNDINGS[name], name in ("int8", "onebit")
        self._residuals = self._server_residual = np.float32(0)

    def _rounded(self, values):
        blocks = np.split(values.ravel(), range(256, values.size, 256))
        return np.concatenate([*map(self._round, blocks)]).reshape(values.shape)

    def mean(self, values, weights, kept=1):
        own = values + kept * self._residuals
        sent = np.stack([*map(self._rounded, own)])
        mean = _weighted(weights, sent) + kept * self._server_residual
        served = self._rounded(mean)
        if self._keeps:
            self._residuals, self._server_residual = own - sent, mean - served
        return served


class TopK:
    def __init__(self, ratio):
        self._ratio, self._residuals = ratio, np.float32(0)

    def mean(self, values, weights):
        if is_vector(values.shape[1:]):
            return _weighted(weights, values)
        own = (values + self._residuals).reshape(len(values), -1)
        count = max(1, int(self._ratio * own.shape[1] + 0.5))
        ranks = np.argsort(np.argsort(-np.abs(own), kind="stable"))
        self.chosen = (ranks < count).reshape(values.shape)
        own = own.reshape(values.shape)
        self._residuals = own * ~self.chosen
        return _weighted(weights, own * self.chosen)


def _noise(count):
    """The first right factor. Any will do, but it has to be the product's."""

    def mix(value):
        value = value * np.uint64(0x9E3779B97F4A7C15)
        return value ^ value >> np.uint64(32)

    mixed = mix(mix(np.ones(1, "uint64")) ^ np.arange(count, dtype="uint64"))
    return (mixed >> np.uint64(32)).astype("uint32").view("int32") / 2**31


class PowerSGD:
    def __init__(self, rank):
        self._rank, self._residuals, self._right = rank, 0, None

    def mean(self, values, weights):
        own = values.reshape(len(values), values.shape[1], -1).astype(float)
        _, rows, columns = own.shape
        if (rows + columns) * self._rank >= rows * columns:
            return _weighted(weights, values)
        if self._right is None:
            self._right = _noise(self._rank * columns).reshape(self._rank, columns).T
        own += self._residuals
        mean = _weighted(weights, own)
        left, _ = np.linalg.qr(mean @ self._right)
        self._right = mean.T @ left
        self._residuals = own - left @ left.T @ own
        return (left @ self._right.T).reshape(values.shape[1:]).astype("float32")


def codec(name, setting):
    return {"topk": TopK, "powersgd": PowerSGD}[name](setting) if setting else Blocks(name)


class Workers:
    """`groups` has the replicas that each worker speaks for."""

    def __init__(self, groups):
        self._groups = groups
        self.weights = [len(group) / sum(map(len, groups)) for group in groups]

    def of(self, by_replica):
        return np.stack([by_replica[group].mean(axis=0) for group in self._groups])


class Parameter:
    """With the optimizer's state. `optimizer` is "sgd", "momentum", "adam" or "adamw"."""

    def __init__(self, values, optimizer, decay):
        self.values, self._optimizer, self._decay = values, optimizer, decay
        self._first = self._second = np.zeros_like(values)
        self._own_velocities, self._schedule, self._steps = None, None, 0

    def _decayed(self, gradient):
        return gradient if self._optimizer == "adamw" else gradient + self._decay * self.values

    def _descend(self, direction):
        kept = 1 - RATE * self._decay * (self._optimizer == "adamw")
        self.values = (kept * self.values - RATE * direction).astype("float32")

    def update(self, gradient):
        self._steps += 1
        direction = gradient = self._decayed(gradient)
        if self._optimizer == "momentum":
            direction = self._first = MOMENTUM * self._first + gradient
        elif self._optimizer != "sgd":
            self._first = MOMENTUM * self._first + (1 - MOMENTUM) * gradient
            self._second = BETA_2 * self._second + (1 - BETA_2) * gradient**2
            self._spread = np.sqrt(self._second / (1 - BETA_2**self._steps))
            direction = self._first / (1 - MOMENTUM**self._steps) / (self._spread + EPSILON)
        self._descend(direction)

    def update_with_momentum_first(self, by_replica, codec, workers):
        gradients, weights = workers.of(by_replica), workers.weights
        if isinstance(codec, TopK) and not is_vector(self.values.shape):
            last = self._first if self._own_velocities is None else self._own_velocities
            velocities = MOMENTUM * last + self._decayed(gradients)
            self._descend(codec.mean(velocities, weights))
            self._own_velocities = velocities * ~codec.chosen
        else:
            self._first = codec.mean(MOMENTUM * self._first + self._decayed(gradients), weights)
            self._descend(self._first)

    def update_as_frozen_adam(self, gradients, codec, workers):
        if self._schedule is None:
            self._schedule = refresh_schedule(self._steps)
        self._steps += 1
        gradients = self._decayed(gradients)
        at_limit = np.abs(self._first) >= 2 * self._divisor()
        is_stale = at_limit.ravel()[::256].mean() > 0.5
        if span := 10 if is_stale else self._schedule.get(self._steps):
            mean = gradients.mean(axis=0)
            self._refresh(mean, span, is_stale)
            gradients = np.stack([mean] * len(gradients))
        divisor = self._divisor()
        bound = np.float32(16 * np.sqrt(len(gradients))) * divisor
        own = MOMENTUM * self._first + (1 - MOMENTUM) * np.clip(gradients, -bound, bound)
        mean = codec.mean(workers.of(own / divisor), workers.weights, kept=(1 + MOMENTUM) / 2)
        step = np.clip(mean, -2, 2)
        self._first = step * divisor
        self._descend(step / (1 - MOMENTUM**self._steps))

    def _divisor(self):
        floor = 0.1 * float(np.sqrt(np.mean(self._spread**2)))
        return np.maximum(self._spread, floor) + EPSILON

    def _refresh(self, mean, span, is_stale):
        weight = min(1, (1 - BETA_2**span) / (1 - BETA_2**self._steps))
        own, second = min(weight, 0.25), self._spread**2
        ratio = min(1, float(np.sum(mean**2) / np.sum(second)))
        sample = mean if is_stale else np.minimum(np.abs(mean), 10 * self._divisor())
        self._spread = np.sqrt((1 - weight + (weight - own) * ratio) * second + own * sample**2)


def refresh_schedule(freeze_step, last_step=1000):
    """The steps in which OneBitAdam refreshes every tensor, each with its gap to the one before."""
    steps = [freeze_step]
    while steps[-1] < last_step:
        steps.append(steps[-1] + min(steps[-1], 83))
    return {later: later - earlier for earlier, later in itertools.pairwise(steps)}


def _clipped(gradients, axes):
    """By the norm of them all. The first so many axes count replicas."""
    squares = sum((each**2).sum(axis=tuple(range(axes, each.ndim))) for each in gradients)
    factor = CLIP / np.maximum(np.sqrt(squares), CLIP)
    return [(each.T * factor).T.astype("float32") for each in gradients]


def share_gradients(start, steps, groups, case):
    """Each step lists for each parameter the replicas' gradients. Returns the last parameters."""
    workers, codecs = Workers(groups), [codec(case.codec, case.setting) for _ in start]
    parameters = [Parameter(each, case.optimizer, DECAY * case.decays) for each in start]
    own_update = None
    if case.rewriter == "OneBitAdam":
        own_update = Parameter.update_as_frozen_adam
    elif case.optimizer == "momentum" and case.codec in ("onebit", "topk"):
        own_update = Parameter.update_with_momentum_first
    for step, gradients in enumerate(steps, 1):
        if step > case.warmup_steps and own_update:
            given = _clipped(gradients, 1) if case.clips else gradients
            for parameter, own, its_codec in zip(parameters, given, codecs, strict=True):
                own_update(parameter, own, its_codec, workers)
            continue
        means = [
            its.mean(workers.of(own), workers.weights) if step > case.warmup_steps else own.mean(0)
            for own, its in zip(gradients, codecs, strict=True)
        ]
        means = _clipped(means, 0) if case.clips else means
        for parameter, mean in zip(parameters, means, strict=True):
            parameter.update(mean)
    return [parameter.values for parameter in parameters]


def local_sgd(start, steps, groups, case, k_steps, outer_lr, outer_momentum):
    """With plain SGD inside. The last step must be a meeting."""
    workers, ends = Workers(groups), []
    for number, first in enumerate(start):
        its_codec, velocity, own, snapshot = codec(case.codec, case.setting), 0, first, first
        for step, gradients in enumerate(steps, 1):
            own = own - RATE * gradients[number]
            if step % k_steps:
                continue
            if step > case.warmup_steps:
                delta = its_codec.mean(workers.of(snapshot - own), workers.weights)
            else:
                delta = (snapshot - own).mean(axis=0)
            velocity = outer_momentum * velocity + delta
            own = snapshot = snapshot - outer_lr * (delta + outer_momentum * velocity)
        ends.append(snapshot)
    return ends


def assert_near(start, found, wanted):
    """Each argument lists the parameters."""
    for first, values, expected in zip(start, found, wanted, strict=True):
        # Rounding may flip a code that is all but tied.
        tolerance = 2e-5 * np.abs(expected - first).max() + 1e-7
        assert np.sum(~(np.abs(values - expected) <= tolerance)) <= values.size // 300
