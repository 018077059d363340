"""One rank's part in training the examples' models to the end, with their own settings."""

import importlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import paddle

from paddle_collective import transpiler
from paddle_collective.ops.cluster import ALONE

sys.path.append(str(Path(__file__).parents[1] / "examples"))
digits_model, language_model = map(importlib.import_module, ("digits_model", "language_model"))

FREEZE_STEP = 100  # as long as the codecs' default warm-up


class Digits:
    EPOCHS, BATCH = 30, 32

    def __init__(self, adam: bool = False) -> None:
        self._adam = adam

    def build_training(self) -> None:
        labels = paddle.static.data("y", [None], "int64")
        loss = paddle.nn.functional.cross_entropy(digits_model.build_logits(), labels)
        (paddle.optimizer.Adam(0.01) if self._adam else paddle.optimizer.Momentum(0.1)).minimize(
            loss
        )

    def feeds(self, seed: int, rank: int, ranks: int) -> Iterator[dict]:
        for epoch in range(seed * self.EPOCHS, (seed + 1) * self.EPOCHS):
            yield from (each[rank] for each in digits_model.shares(epoch, self.BATCH, ranks))

    def build_test(self):
        return digits_model.build_logits()

    def score(self, run) -> float:
        """Held-out accuracy, in percent."""
        return 100 * np.mean(run({"x": digits_model.TEST_X}).argmax(axis=1) == digits_model.TEST_Y)


class Language:
    """On the reference manual that comes with Python, with every tenth topic held out."""

    STEPS, BATCH = 600, 8

    def __init__(self) -> None:
        texts = [text.encode() for text in dict.fromkeys(topics.values())]
        held_out = texts[::10]
        del texts[::10]
        self._train, self._held_out = (np.frombuffer(b"".join(t), "u1") for t in (texts, held_out))

    def build_training(self) -> None:
        self._schedule = language_model.minimize(language_model.build_loss(), self.STEPS)

    def feeds(self, seed: int, rank: int, ranks: int) -> Iterator[dict]:
        random = np.random.default_rng([seed, rank])
        for _ in range(self.STEPS):
            starts = random.integers(len(self._train) - language_model.CONTEXT, size=self.BATCH)
            yield language_model.feed(self._train, starts)
            self._schedule.step()

    def build_test(self):
        return language_model.build_loss()

    def score(self, run) -> float:
        """Held-out loss, in bits a byte."""
        last = len(self._held_out) - language_model.CONTEXT - 1
        starts = np.linspace(0, last, language_model.MAX_HELD_OUT_WINDOWS, dtype=int)
        return run(language_model.feed(self._held_out, starts)) / np.log(2)


TASKS = {"digits": Digits, "digits, Adam": lambda: Digits(adam=True), "language": Language}


def learn(name: str, setting: str, seed: int, every: int, rank: int, ranks: int) -> list:
    """Seconds of training and the score, after every so many steps and at the end."""
    paddle.enable_static()
    task, startup, main, test = TASKS[name](), *(paddle.static.Program() for _ in range(3))
    paddle.seed(seed)
    with paddle.static.program_guard(main, startup):
        task.build_training()
    with paddle.static.program_guard(test, paddle.static.Program()):
        output = task.build_test()
    if setting == "OneBitAdam":
        transpiler.OneBitAdam(freeze_step=FREEZE_STEP).transpile(startup, main)
    elif setting == "alone":
        transpiler.GradAllReduce().transpile(startup, main, 0, ALONE)
    else:
        compression = None if setting == "none" else setting
        transpiler.GradAllReduce(compression=compression).transpile(startup, main)

    exe, curve, seconds = paddle.static.Executor(paddle.CPUPlace()), [], 0.0

    def note() -> None:
        curve.append((seconds, float(task.score(lambda feed: exe.run(test, feed, [output])[0]))))

    with paddle.static.scope_guard(paddle.static.Scope()):
        exe.run(startup)
        for step, feed in enumerate(task.feeds(seed, rank, ranks), 1):
            start = time.perf_counter()
            exe.run(main, feed)
            seconds += time.perf_counter() - start
            if every and step % every == 0:
                note()
        if not every or step % every:
            note()
    return curve
