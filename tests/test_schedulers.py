"""A scheduler resumes exactly, or the save names it."""

import itertools
import os
from collections import deque

import numpy as np
import paddle
import pytest
from paddle.optimizer import lr
from training import ALONE, Training
from workers.checkpoints import load, save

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


def started(make):
    return Training("plain", lambda: paddle.optimizer.SGD(make())).transpile(ALONE).start()


def rates(training):
    scheduler = training.main.lr_scheduler
    return [(scheduler(), scheduler.step())[0] for _ in range(12)]


@pytest.mark.parametrize(
    "make",
    [
        Counting,
        InTurn,
        DrawnAndSaved,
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


@pytest.mark.parametrize("make", [Drawn, Iterating])
def test_state_that_cannot_be_stored_is_named_and_nothing_is_written(tmp_path, make):
    with pytest.raises(CheckpointError, match=f"{make.__name__} has state in `source`.*state_dict"):
        save(started(make).train([0]), tmp_path)
    assert os.listdir(tmp_path) == []
