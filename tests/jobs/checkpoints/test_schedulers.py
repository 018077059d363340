"""A scheduler resumes exactly, or the save names it."""

import itertools
import os
import random
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import paddle
import pytest
from jobs.checkpoints.checkpoints_ranks import load, save
from paddle.optimizer import lr
from training import ALONE, Training

from paddle_collective.transpiler import CheckpointError


class Counting(lr.LRScheduler):
    def __init__(self, rate=0.05):
        self.cuts, self.recent, self.seen = 0, deque(maxlen=2), {(0, "x"): np.float32(1)}
        super().__init__(rate)

    def get_lr(self):
        self.cuts += self.last_epoch % 4 == 3
        self.recent.append(float("inf") if self.last_epoch == 5 else self.last_epoch)
        self.seen[0, "x"] *= np.float32(0.9)
        self.made_late = np.arange(self.last_epoch)
        return self.base_lr / 5**self.cuts * self.seen[0, "x"] / (1 + min(self.recent))


class InTurn(lr.LRScheduler):
    def __init__(self):
        self.parts = [Counting(), lr.CosineAnnealingWarmRestarts(0.02, 2, 2)]
        super().__init__()

    def get_lr(self):
        part = self.parts[self.last_epoch % 2]
        part.step()
        return part()


class Drawn(lr.LRScheduler):
    def __init__(self):
        self.source = np.random.default_rng(0)
        super().__init__()

    def get_lr(self):
        return self.source.uniform(0, 0.1)


class DrawnAndSaved(Drawn):
    def state_dict(self):
        return super().state_dict() | {"source": self.source.bit_generator.state}

    def set_state_dict(self, state):
        super().set_state_dict({key: state[key] for key in ("last_epoch", "last_lr")})
        self.source.bit_generator.state = state["source"]


class Iterating(lr.LRScheduler):
    def __init__(self):
        self.source = (1 / (10 + n) for n in itertools.count())
        super().__init__()

    def get_lr(self):
        return next(self.source)


class IteratingAndSaved(Iterating):
    def set_state_dict(self, state):
        super().set_state_dict(state)
        self.source = (1 / (10 + n) for n in itertools.count(self.last_epoch + 1))


class DrawnAndRebuilt(DrawnAndSaved):
    def set_state_dict(self, state):
        self.source = np.random.default_rng()
        super().set_state_dict(state)


class Forgetful(Drawn):
    def state_dict(self):
        return super().state_dict()


class SavedButNotLoaded(DrawnAndSaved):
    def set_state_dict(self, state):
        self.last_epoch, self.last_lr = state["last_epoch"], state["last_lr"]


class DrawnLate(Drawn):
    def get_lr(self):
        return super().get_lr() if self.last_epoch > 8 else 0.1


class Locked(lr.LRScheduler):
    """Its state is in an object that cannot be pickled."""

    def __init__(self):
        self.source = random.Random(0), threading.Lock(), lambda: 0
        super().__init__()

    def get_lr(self):
        return self.source[0].random() / 10


class Slotted(lr.LRScheduler):
    __slots__ = ("__calls", "late")

    def __init__(self):
        self.__calls = 0
        super().__init__()

    def get_lr(self):
        self.__calls += 1
        if self.last_epoch > 8:
            self.late = getattr(self, "late", 0) + 1
        return 0.1 / (self.__calls + getattr(self, "late", 0))


class ComingAndGoing(lr.LRScheduler):
    def get_lr(self):
        if self.last_epoch == 0:
            self.early = 5
        if self.last_epoch == 3:
            del self.early
        if self.last_epoch > 8:
            self.late = getattr(self, "late", 0) + 1
        return 0.1 / (1 + getattr(self, "early", 0) + getattr(self, "late", 0))


class Tallying(lr.LRScheduler):
    def __init__(self):
        self.tallies = [defaultdict(int), Counter(), OrderedDict.fromkeys(range(9), 0)]
        self.nested = defaultdict(lambda: defaultdict(float))
        super().__init__()

    def get_lr(self):
        tallies = [*self.tallies, self.nested[self.last_epoch // 5]]
        for tally in tallies:
            tally[self.last_epoch // 3] += 1
        return 0.1 / sum(tally[self.last_epoch // 3] for tally in tallies)


class Settings(dict):
    __getattr__ = dict.__getitem__  # which makes deepcopy() fail


class OwnMethod(lr.LambdaDecay):
    def __init__(self):
        self.settings, self.log, self.module = Settings(decay=0.9), sys.stderr, np
        super().__init__(0.05, self.factor)

    def factor(self, epoch):
        return self.settings.decay**epoch


class Switching(lr.LRScheduler):
    def __init__(self, at=9):
        self.at, self.parts = at, [lr.StepDecay(0.1, 2), lr.StepDecay(0.05, 3)]
        self.source = self.parts[0]
        super().__init__()

    def get_lr(self):
        if self.last_epoch == self.at:
            self.source = self.parts[1]
        self.source.step()
        return self.source()


PADDLES_OWN = {
    "CosineAnnealingDecay": (0.05, 9),
    "CosineAnnealingWarmRestarts": (0.05, 2, 2),
    "CyclicLR": (0.01, 0.05, 3),
    "ExponentialDecay": (0.05, 0.9),
    "InverseTimeDecay": (0.05, 0.1),
    "LambdaDecay": (0.05, lambda epoch: 0.9**epoch),
    "LinearLR": (0.05, 12),
    "LinearWarmup": (0.05, 9, 0, 0.05),
    "MultiStepDecay": (0.05, [2, 9]),
    "MultiplicativeDecay": (0.05, lambda epoch: 0.9),
    "NaturalExpDecay": (0.05, 0.1),
    "NoamDecay": (64, 4),
    "OneCycleLR": (0.05, 30),
    "PiecewiseDecay": ([3, 9], [0.05, 0.02, 0.01]),
    "PolynomialDecay": (0.05, 12),
    "ReduceOnPlateau": (0.05, "min", 0.5, 2),
    "StepDecay": (0.05, 2),
}


def started(make):
    return Training("plain", lambda: paddle.optimizer.SGD(make())).transpile(ALONE).start()


def rates(training, count=12):
    scheduler = training.main.lr_scheduler
    loss = [1.0] if isinstance(scheduler, lr.ReduceOnPlateau) else []
    return [(scheduler(), scheduler.step(*loss))[0] for _ in range(count)]


@pytest.mark.parametrize("name", sorted(set(lr.__all__) - {"LRScheduler"}))
def test_each_of_paddles_schedulers_resumes_to_the_same_rates(tmp_path, name):
    training, resumed = (started(lambda: getattr(lr, name)(*PADDLES_OWN[name])) for _ in range(2))
    rates(training, 7)
    save(training, tmp_path)
    expected = rates(training)
    for each in resumed, training:
        load(each, tmp_path)
        assert rates(each) == expected


@pytest.mark.parametrize(
    "make",
    [
        Counting,
        InTurn,
        DrawnAndSaved,
        DrawnAndRebuilt,
        DrawnLate,
        IteratingAndSaved,
        Slotted,
        ComingAndGoing,
        Tallying,
        OwnMethod,
        Switching,
        lambda: lr.LinearWarmup(lr.OneCycleLR(0.05, 30), 2, 0, 0.05),
        lambda: lr.LinearWarmup(Counting(), 2, 0, 0.05),
        lambda: lr.LinearWarmup(lr.CosineAnnealingWarmRestarts(0.02, 2, 2), 2, 0, 0.02),
        lambda: lr.LambdaDecay(0.05, lambda epoch: 0.9**epoch),
    ],
)
@pytest.mark.parametrize("steps", [0, 7])
def test_a_scheduler_goes_on_as_it_would_have_in_a_new_job_or_the_same(tmp_path, make, steps):
    training, resumed = started(make).train(range(steps)), started(make)
    save(training, tmp_path)
    expected = rates(training)
    for each in resumed, training:
        load(each, tmp_path)
        assert rates(each) == expected


def test_a_setting_is_the_new_jobs_unless_the_old_one_changed_it(tmp_path):
    training = started(lambda: lr.StepDecay(0.5, 2, 0.5))
    training.main.lr_scheduler.base_lr = 0.25
    save(training.train(range(4)), tmp_path)
    resumed = started(lambda: lr.StepDecay(0.5, 100, 0.5))
    load(resumed, tmp_path)
    assert rates(resumed)[:3] == [0.0625, 0.25, 0.25]


@pytest.mark.parametrize("make", [Drawn, Iterating, Forgetful, SavedButNotLoaded, Locked])
def test_state_that_cannot_be_stored_is_named_and_nothing_is_written(tmp_path, make):
    with pytest.raises(CheckpointError, match=f"{make.__name__} has state in `source`.*state_dict"):
        save(started(make).train([0]), tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_switch_between_held_schedulers_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="Switching has state in `parts`"):
        save(started(lambda: Switching(at=1)).train(range(2)), tmp_path)
