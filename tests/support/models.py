"""Small models. Each returns a loss that is a mean over the batch."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.static import data

CLASSES = 5
VOCABULARY = 11


def batch(step, size=12):
    """Feeds for all the models. Twelve rows can be shared by 1, 2, 3 or 4 ranks."""
    random = np.random.default_rng(step)
    return {
        "x": random.normal(size=(size, 8)),
        "image": random.normal(size=(size, 2, 6, 6)),
        "sequence": random.normal(size=(size, 4, 3)),
        "tokens": random.integers(VOCABULARY, size=(size, 4)),
        "next_tokens": random.integers(VOCABULARY, size=(size, 4)),
        "flag": np.full((size, 1), step % 3 - 0.5),
        "y": random.integers(CLASSES, size=size),
    }


def x():
    return data("x", [-1, 8], paddle.get_default_dtype())


def weight_of(shape, dtype, **options):
    # Paddle's own name for it would not restart with each Training.
    name = paddle.utils.unique_name.generate("weight")
    return paddle.create_parameter(shape, dtype, attr=paddle.ParamAttr(name), **options)


def classify(logits):
    return functional.cross_entropy(logits, data("y", [-1], "int64"))


def mlp(hidden=32):
    layers = [nn.Linear(8, hidden), nn.Tanh(), nn.Linear(hidden, 16), nn.Tanh()]
    return classify(nn.Sequential(*layers, nn.Linear(16, CLASSES))(x()))


def plain():
    """The model of oracle.py. Its ops exist in every IR of every version."""
    layers = nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, CLASSES)
    return classify(nn.Sequential(*layers)(x()))


def cnn(normalise=False):
    layers = [nn.Conv2D(2, 4, 3, padding=1), *[nn.BatchNorm2D(4)] * normalise, nn.Tanh()]
    layers += [nn.AvgPool2D(2), nn.Conv2D(4, 3, 2), nn.Flatten(), nn.Linear(12, CLASSES)]
    return classify(
        nn.Sequential(*layers)(data("image", [-1, 2, 6, 6], paddle.get_default_dtype()))
    )


def batch_norm():
    return cnn(normalise=True)


def lstm():
    states, _ = nn.LSTM(3, 6, num_layers=2)(
        data("sequence", [-1, 4, 3], paddle.get_default_dtype())
    )
    return classify(nn.Linear(6, CLASSES)(states[:, -1]))


def transformer():
    embedding = nn.Embedding(VOCABULARY, 8)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu")
    hidden = layer(embedding(data("tokens", [-1, 4], "int64")))
    logits = paddle.matmul(hidden, embedding.weight, transpose_y=True)
    return functional.cross_entropy(logits, data("next_tokens", [-1, 4], "int64"))


def cond(by_data=False):
    hidden = nn.Linear(8, 8)(x())
    left, right = nn.Linear(8, CLASSES), nn.Linear(8, CLASSES)
    choice = hidden if by_data else data("flag", [-1, 1], paddle.get_default_dtype())
    return classify(
        paddle.static.nn.cond(choice.mean() > 0, lambda: left(hidden), lambda: right(hidden.tanh()))
    )


def cond_by_data():
    return cond(by_data=True)


def while_loop():
    layer = nn.Linear(8, 8)
    _, hidden = paddle.static.nn.while_loop(
        lambda turn, _: turn < 3,
        lambda turn, hidden: [turn + 1, layer(hidden).tanh()],
        [paddle.zeros([1], "int64"), nn.Linear(8, 8)(x())],
    )
    return classify(nn.Linear(8, CLASSES)(hidden))


def odd_parameters():
    """A weight used twice, and an unused, a frozen and an empty parameter."""
    dtype = paddle.get_default_dtype()
    twice = nn.Linear(8, 8)
    nn.Linear(3, 3)
    frozen = nn.Linear(8, 8, weight_attr=paddle.ParamAttr(trainable=False))
    empty = weight_of([0], dtype, default_initializer=nn.initializer.Constant(0))
    hidden = frozen(twice(twice(x()).tanh()))
    return classify(nn.Linear(8, CLASSES)(hidden)) + empty.sum()


def derived_weights():
    """Weights whose gradients end in ops that are not gradient ops."""
    dtype = paddle.get_default_dtype()
    scaled, first, second = (weight_of([8, 8], dtype) for _ in range(3))
    hidden = paddle.matmul(nn.Linear(8, 8)(x()), scaled * 0.5).tanh()
    hidden = paddle.matmul(hidden, paddle.add_n([first, second]))
    head = weight_of([CLASSES, 8], dtype)
    return classify(paddle.matmul(hidden, head.transpose([1, 0])))


def mixed_dtypes():
    """Paddle has no half-precision matmul on CPU, so each weight is cast for its use."""
    hidden = x()
    for dtype in ("float16", "float64", "bfloat16", "float32", "float16"):
        start = nn.initializer.Constant(0.125)
        weight = weight_of([8, 8], dtype, default_initializer=start)
        hidden = (hidden + paddle.matmul(hidden, weight.astype("float32"))).tanh()
    return classify(hidden)
