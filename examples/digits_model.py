"""scikit-learn's handwritten digits and a small classifier, in plain Paddle for one process."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

_images, _labels = load_digits(return_X_y=True)
TRAIN_X, TEST_X, TRAIN_Y, TEST_Y = train_test_split(
    (_images / 16).astype("float32"), _labels, test_size=0.2, stratify=_labels, random_state=0
)


def classifier() -> Any:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def build_logits() -> Any:
    # The same names each time, so that two programs share the parameters.
    with paddle.utils.unique_name.guard():
        return classifier()(paddle.static.data("x", [None, 64], "float32"))


def build_training() -> Any:
    """Fill Paddle's default programs, and return the loss."""
    paddle.enable_static()
    paddle.seed(0)
    loss = nn.functional.cross_entropy(build_logits(), paddle.static.data("y", [None], "int64"))
    paddle.optimizer.Momentum(0.1).minimize(loss)
    return loss


def shares(epoch: int, batch: int, replicas: int) -> Iterator[list[dict[str, np.ndarray]]]:
    """A feed for every replica, step by step.

    All ranks shuffle alike. The last batch is short, and is left out if a replica would get none.
    """
    if not 0 < batch * replicas <= len(TRAIN_X):
        raise SystemExit(f"--batch must be from 1 to {len(TRAIN_X) // replicas}")
    order = np.random.default_rng(epoch).permutation(len(TRAIN_X))
    for first in range(0, len(order) - replicas + 1, batch * replicas):
        step = np.array_split(order[first : first + batch * replicas], replicas)
        yield [{"x": TRAIN_X[rows], "y": TRAIN_Y[rows]} for rows in step]


def print_accuracy(scope: Any = None) -> None:
    """Evaluate in a program that was not transpiled, which one rank can run alone."""
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        logits = build_logits()
    exe = paddle.static.Executor()
    [scores] = exe.run(program, feed={"x": TEST_X}, fetch_list=[logits], scope=scope)
    print_score(scores)


def print_score(scores: np.ndarray) -> None:
    print(f"held-out accuracy: {np.mean(scores.argmax(axis=1) == TEST_Y):.1%}")
