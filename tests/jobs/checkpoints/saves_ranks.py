"""One rank's part in test_saves.py."""

import os
import time
from pathlib import Path
from unittest import mock

import models
import numpy as np
import paddle
from jobs.checkpoints.checkpoints_ranks import load, save
from training import Scenarios, Training, outcome, own_rank

from paddle_collective.transpiler import (
    CheckpointError,
    LocalSGD,
    broadcast_parameters,
    join,
)

all_of = Scenarios()
WEIGHT = "linear_0.w_0"


def started(optimizer="momentum", **options):
    return Training("plain", optimizer, "float64").transpile(**options).start()


def refusal(training, folder):
    """The error of a save, which must change and write nothing."""
    before = training.parameters()
    message = outcome(lambda: save(training, folder), CheckpointError)
    assert all(np.array_equal(before[name], now) for name, now in training.parameters().items())
    assert not os.path.exists(folder)
    return message


def goes_on_alone():
    """With one rank, the save is the first to load our library."""
    training = started().train([0])
    save(training, "saved")
    return training.train([1]).parameters(), started().train([0, 1]).parameters()


@all_of.add
def after_a_join_with_an_idle_rank():
    training, resumed = started(accumulate_steps=3), started(accumulate_steps=3)
    with join(training.plan, scope=training.scope):
        training.train(range(2 if own_rank() == 0 else 0))
    save(training, "idle")
    load(resumed, "idle")
    return [each.train(range(4, 11)).parameters() for each in (training, resumed)]


@all_of.add
def after_different_numbers_of_runs():
    messages = []
    for options in {"rewriter": LocalSGD, "k_steps": 20}, {"accumulate_steps": 20}:
        for backend in "auto", "paddle":
            training = started(backend=backend, **options).train(range(9 if own_rank() else 14))
            messages.append(refusal(training, "uneven"))
    return messages


@all_of.add
def with_replicas_that_differ():
    """In one value of a weight, in the optimizer's state, and in the scheduler."""
    messages = []
    for name in WEIGHT, f"{WEIGHT}_velocity_0":
        training = started().train(range(70))
        if own_rank() == 1:
            values = training.get(name)
            values[3, 5] += 0.01
            training.set(name, values)
        messages.append(refusal(training, "differ"))
        broadcast_parameters(training.plan, scope=training.scope)
        save(training, "mended")
    training = started("step_scheduler")
    if own_rank() == 1:
        training.main.lr_scheduler.step()
    return [*messages, refusal(training, "differ")]


@all_of.add
def with_replicas_that_round_differently():
    """Under Paddle's update. A fused one knows that the script has set the values."""
    training, resumed = started("adagrad").train(range(3)), started("adagrad")
    for name in (WEIGHT, f"{WEIGHT}_moment_0") if own_rank() == 1 else ():
        training.set(name, np.nextafter(training.get(name), 9))
    save(training, "rounded")
    load(resumed, "rounded")
    return [each.train(range(3, 6)).parameters() for each in (training, resumed)]


@all_of.add
def with_state_that_only_one_rank_has_moved():
    """As the counter of a moving average does on 2.6, on the rank that evaluates."""

    def counting():
        training = Training("plain", "sgd", "float64")
        with training.building():
            attribute = paddle.ParamAttr("count", paddle.nn.initializer.Constant(), trainable=False)
            count = paddle.create_parameter([1], "float64", attr=attribute)
            paddle.assign(count + 1, count)
        return training.transpile().start()

    training, resumed = counting().train(range(3)), counting()
    training.set("count", training.get("count") + own_rank())
    save(training, "counted")
    load(resumed, "counted")
    return resumed.get("count").item()


@all_of.add
def rolled_back_in_the_middle_of_an_update():
    ends = []
    for backend in "auto", "paddle":
        training = started(accumulate_steps=2, backend=backend).train(range(2))
        save(training, f"rolled back {backend}")
        expected = training.train(range(2, 6)).parameters()
        load(training.train([6]), f"rolled back {backend}")
        ends.append((expected, training.train(range(2, 6)).parameters()))
    return ends


@all_of.add
def rolled_back_to_before_the_first_run():
    def recurrent():
        outputs, _ = paddle.nn.LSTM(3, models.CLASSES)(paddle.static.data("sequence", [-1, 4, 3]))
        return models.classify(outputs[:, -1])

    training = Training(recurrent, "step_scheduler").transpile().start()
    save(training, "at the start")
    expected = training.train(range(3)).parameters()
    load(training, "at the start")
    return expected, training.train(range(3)).parameters()


@all_of.add
def on_a_client_that_remembers_missing_names():
    """As one of NFS does: until the folder above is opened. Others forget only after a time."""
    extras, stat, open_ = [], os.stat, os.open
    for folder, seconds in ("until opened", None), ("for a second", 1):
        missing = {}

        def remembering(path, *rest, seconds=seconds, missing=missing, **named):
            path = Path(path).absolute()
            now = time.monotonic()
            if any(
                each in missing and (seconds is None or now < missing[each] + seconds)
                for each in (path, *path.parents)
            ):
                raise FileNotFoundError(2, "remembered")
            if not os.access(path, os.F_OK):
                missing[path] = now
            return stat(path, *rest, **named)

        def opening(path, *rest, seconds=seconds, missing=missing, **named):
            for each in [each for each in missing if each.parent == path and seconds is None]:
                del missing[each]
            return open_(path, *rest, **named)

        training = started()
        with mock.patch.multiple(
            os, **{"stat": remembering, "open": opening} if own_rank() else {"stat": stat}
        ):
            assert load(training, folder, missing_ok=True) is None
            assert missing or own_rank() == 0
            save(training, folder, {"saved": True})
            extras.append(load(training, folder))
    return extras


@all_of.add
def one_rank_sets_weights_on_paddles_ops():
    training = started(backend="paddle").train(range(5))
    if own_rank() == 1:
        training.set(WEIGHT, 2 * training.get(WEIGHT))
    message = outcome(training.train)
    broadcast_parameters(training.plan, 1, scope=training.scope)
    return message, training.train().parameters()


@all_of.add
def catches_an_exception_on_paddles_ops():
    training = started(backend="paddle").train(range(2))
    batch = training.share(models.batch(0))
    assert outcome(lambda: training.run({**batch, "y": batch["y"] + 100}), (IndexError, ValueError))
    return outcome(training.train)


@all_of.add
def an_idle_rank_has_set_weights():
    training = started().train(range(5))
    if own_rank() == 0:
        training.set(WEIGHT, 2 * training.get(WEIGHT))

    def epoch():
        with join(training.plan, scope=training.scope):
            training.train(range(own_rank()))

    return outcome(epoch)
