"""The models and data of the fleet scripts here, in plain Paddle. Their oracles use them too."""

import pickle
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.static import data

STEPS = 12
OVERFLOWING_STEP = 5


def is_old():
    return paddle.__version__.startswith("2.")


def share(batch, rank, ranks):
    return {name: np.split(rows, ranks)[rank] for name, rows in batch.items()}


def weights(program):
    scope = paddle.static.global_scope()
    names = (each.name for each in program.global_block().all_parameters())
    return {name: np.array(scope.find_var(name).get_tensor()) for name in names if ".w_" in name}


def report(rank, **results):
    Path(f"result.{rank}").write_bytes(pickle.dumps(results))


def images(step):
    random = np.random.default_rng(step)
    image = random.normal(size=(16, 2, 6, 6)).astype("float32")
    return {"image": image, "label": image[:, 0, 0, :3].argmax(1).reshape(-1, 1)}


def classifier():
    """The scores, the loss and the accuracy. Each call gives the parameters the same names."""
    with paddle.utils.unique_name.guard():
        layers = nn.Conv2D(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
        scores = nn.Sequential(*layers)(data("image", [-1, 2, 6, 6], "float32"))
    label = data("label", [-1, 1], "int64")
    return scores, functional.cross_entropy(scores, label), paddle.metric.accuracy(scores, label)


def load_pretrained(program):
    for number, (name, value) in enumerate(sorted(weights(program).items())):
        loaded = np.random.default_rng(number).normal(0, 0.1, value.shape).astype("float32")
        paddle.static.global_scope().find_var(name).get_tensor().set(loaded, paddle.CPUPlace())


def classifier_optimizer():
    return paddle.optimizer.Momentum(paddle.optimizer.lr.StepDecay(0.1, 5, 0.5), weight_decay=0.01)


def clicks(step):
    random = np.random.default_rng(step)
    ids = random.integers(40, size=(32, 3))
    return {"ids": ids, "click": (ids[:, :1] % 2 + random.random((32, 1)) > 0.8).astype("int64")}


def recommender():
    """The probability of a click, the loss, and the AUC's two counters."""
    rows = nn.Embedding(500, 4, sparse=True)(data("ids", [-1, 3], "int64"))
    scores, click = nn.Linear(12, 2)(rows.flatten(1)), data("click", [-1, 1], "int64")
    chances = functional.softmax(scores)
    results = paddle.static.auc(chances, click)
    counters = results[2][2:4] if is_old() else results[1:]
    return chances, functional.cross_entropy(scores, click), counters


def recommender_optimizer():
    return paddle.optimizer.Adam(0.05, lazy_mode=True)


def sentences(step, overflow):
    """With `overflow`, the last row of one step has an infinite weight."""
    random = np.random.default_rng(step)
    tokens, weight = random.integers(11, size=(8, 5)), np.ones((8, 1), "float32")
    weight[-1] = np.inf if overflow and step == OVERFLOWING_STEP else 1
    return {"tokens": tokens[:, :-1], "next": tokens[:, 1:], "weight": weight}


def transformer():
    """The loss, and what each layer gives the next."""
    hidden = [nn.Embedding(11, 8)(data("tokens", [-1, 4], "int64"))]
    for _ in range(3):
        hidden.append(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)(hidden[-1]))
    scores, wanted = nn.Linear(8, 11)(hidden[-1]), data("next", [-1, 4], "int64")
    losses = functional.cross_entropy(scores, wanted, reduction="none").reshape([-1, 4])
    return (losses * data("weight", [-1, 1], "float32")).mean(), hidden[1:]


def transformer_optimizer():
    return paddle.optimizer.Adam(0.01, epsilon=1e-3, grad_clip=nn.ClipGradByGlobalNorm(0.5))
