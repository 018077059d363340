"""What a script should compute on every rank, in NumPy alone. It knows no codec."""

import copy

import numpy as np
from oracle import BETA_2, CLIP, EPSILON, MOMENTUM, RATE


def rate_after(schedule, runs):
    halvings = {None: 0, "steps": runs // 6, "own": sum(run % 7 == 3 for run in range(runs + 1))}
    return RATE / 2 ** halvings[schedule]


def _map(function, *dicts):
    return {name: function(*(each[name] for each in dicts)) for name in dicts[0]}


def _mean(dicts):
    return _map(lambda *values: np.mean(values, axis=0), *dicts)


class Replica:
    def __init__(self, script, weights):
        self._script, self.weights, self._updates = script, dict(weights), 0
        self._first = self._second = _map(np.zeros_like, weights)
        self.average = None  # of the last layer's weight

    def gradient(self, feed):
        weights, last = self.weights, len(self._script.hidden)
        inputs = [feed["x"] + (weights["table"][feed["ids"]] if self._script.table else 0)]
        for layer in range(last):
            inputs.append(np.tanh(inputs[-1] @ weights[f"w{layer}"] + weights[f"b{layer}"]))
        outputs = inputs[-1] @ weights[f"w{last}"] + weights[f"b{last}"]
        found, by_output = {}, 2 * (outputs - feed["y"]) * feed["mask"] / feed["mask"].sum()
        for layer in range(last, -1, -1):
            found[f"w{layer}"], found[f"b{layer}"] = inputs[layer].T @ by_output, by_output.sum(0)
            by_output = (
                by_output @ weights[f"w{layer}"].T * (1 - inputs[layer] ** 2 if layer else 1)
            )
        if self._script.table:
            found["table"] = np.zeros_like(weights["table"])
            np.add.at(found["table"], feed["ids"], by_output)
        if self._script.freezes_first_bias:
            del found["b0"]
        return found

    def update(self, step, rate):
        self._updates += 1
        if self._script.optimizer == "clipped":
            norm = np.sqrt(sum((each**2).sum() for each in step.values()))
            step = _map(lambda each: each * CLIP / max(norm, CLIP), step)
        elif self._script.optimizer == "momentum":
            step = self._first = _map(lambda new, old: MOMENTUM * old + new, step, self._first)
        elif self._script.optimizer == "adam":
            self._first = _map(lambda new, old: new + MOMENTUM * (old - new), step, self._first)
            self._second = _map(
                lambda new, old: new**2 + BETA_2 * (old - new**2), step, self._second
            )
            step = _map(self._adam_step, self._first, self._second)
        self.weights = self.weights | _map(lambda each, old: old - rate * each, step, self.weights)

    def _adam_step(self, first, second):
        spread = np.sqrt(second / (1 - BETA_2**self._updates)) + EPSILON
        return first / (1 - MOMENTUM**self._updates) / spread

    def follow_average(self):
        if self.average is not None:
            self.average = (self.average + self.weights[f"w{len(self._script.hidden)}"]) / 2


class Reference:
    def __init__(self, script, weights, ranks):
        self.script, self.runs = script, 0
        self.replicas = [Replica(script, weights) for _ in range(ranks)]

    @property
    def is_finite(self):
        return all(np.isfinite(v).all() for each in self.replicas for v in each.weights.values())

    def set(self, weights, ranks):
        for rank in ranks:
            self.replicas[rank].weights = self.replicas[rank].weights | weights

    def _rate(self):
        return rate_after(self.script.schedule, self.runs)


class SharedGradients(Reference):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._period, self._pending = self.script.options.get("accumulate_steps", 1), []

    @property
    def is_finite(self):
        pending = (values for _, each in self._pending for values in each.values())
        return super().is_finite and all(np.isfinite(each).all() for each in pending)

    @property
    def next_run_sends(self):
        return (self.runs + 1) % self._period == 0

    @property
    def has_sums(self):
        return self.runs % self._period > 0

    def run(self, feeds):
        """A rank that has run out has None."""
        pairs = zip(self.replicas, feeds, strict=True)
        given = [(feed["mask"].sum(), replica.gradient(feed)) for replica, feed in pairs if feed]
        self._pending += [(count, gradient) for count, gradient in given if count]
        if self.next_run_sends:
            # With no token at all, one process divides by zero too.
            counts, gradients = zip(*self._pending or [(1, given[0][1])], strict=True)
            mean = _map(lambda *values: np.average(values, 0, counts), *gradients)
            for replica in self.replicas:
                replica.update(mean, self._rate())
                replica.follow_average()
            self._pending = []
        self.runs += 1

    def run_into_drift(self, feeds):
        self._pending = []

    def begin_join(self):
        pass

    def end_join(self, longest):
        pass

    def broadcast(self, root):
        self.replicas = [copy.copy(self.replicas[root]) for _ in self.replicas]

    def synchronize(self):
        pass


class LocalSteps(Reference):
    has_sums = False

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._snapshot = dict(self.replicas[0].weights)
        if self.script.freezes_first_bias:
            del self._snapshot["b0"]
        self._velocities = [_map(np.zeros_like, self._snapshot) for _ in self.replicas]
        self._moved = set()

    def _meets_after(self, runs):
        past = runs - self.script.options["begin_step"]
        return past <= 0 or past % self.script.options["k_steps"] == 0

    @property
    def next_run_sends(self):
        return self._meets_after(self.runs + 1)

    def set(self, weights, ranks):
        super().set(weights, ranks)
        trained = {name: values for name, values in weights.items() if name in self._snapshot}
        self._snapshot = self._snapshot | trained
        for rank in ranks:
            self._velocities[rank] = self._velocities[rank] | _map(np.zeros_like, trained)

    def run_into_drift(self, feeds):
        for replica, feed in zip(self.replicas, feeds, strict=True):
            if feed:
                replica.update(replica.gradient(feed), self._rate())
        self.runs += 1

    def run(self, feeds):
        self.run_into_drift(feeds)
        self._moved |= {rank for rank, feed in enumerate(feeds) if feed}
        if self._meets_after(self.runs):
            self._meet()
        for replica, feed in zip(self.replicas, feeds, strict=True):
            if feed:
                replica.follow_average()

    def _mean_of(self, ranks):
        return _mean(
            [{n: self.replicas[rank].weights[n] for n in self._snapshot} for rank in ranks]
        )

    def _meet(self):
        options = self.script.options
        rate, momentum = options["outer_lr"], options["outer_momentum"]
        change = _map(np.subtract, self._snapshot, self._mean_of(self._moved))
        if self.runs > options["begin_step"]:
            velocity = _map(lambda old, new: momentum * old + new, self._velocities[0], change)
            self._velocities = [velocity for _ in self.replicas]
            change = _map(lambda new, fast: rate * (new + momentum * fast), change, velocity)
        self._snapshot, self._moved = _map(np.subtract, self._snapshot, change), set()
        Reference.set(self, self._snapshot, range(len(self.replicas)))

    def begin_join(self):
        self._moved = set() if self._meets_after(self.runs) else set(range(len(self.replicas)))

    def end_join(self, longest):
        if self._moved:
            Reference.set(self, self._mean_of(self._moved), [longest])
        self._take_from(longest)
        self.begin_join()

    def _take_from(self, root):
        averages = [each.average for each in self.replicas]  # which stay a rank's own
        self.replicas = [copy.copy(self.replicas[root]) for _ in averages]
        for replica, average in zip(self.replicas, averages, strict=True):
            replica.average = average
        self._velocities = [self._velocities[root] for _ in averages]

    def broadcast(self, root):
        self._take_from(root)
        self._snapshot = {name: self.replicas[0].weights[name] for name in self._snapshot}
        self.begin_join()

    def synchronize(self):
        everyone = range(len(self.replicas))
        Reference.set(self, self._mean_of(everyone), everyone)
