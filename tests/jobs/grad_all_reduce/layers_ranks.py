"""Every layer of `paddle.nn` with parameters, and every model of `paddle.vision.models`."""

import functools
import inspect

import models
import numpy as np
import paddle
from paddle import nn
from training import ON_PAPER, Training, own_rank

from paddle_collective.transpiler import TranspileError

ROWS = 4
_shapes = {}  # of the feeds of the model that was built last


def data(*shape, dtype=None, name="x"):
    _shapes[name] = [ROWS, *shape]
    return paddle.static.data(name, _shapes[name], dtype or paddle.get_default_dtype())


def on(*shape):
    """After a first layer, so that the layer's gradient for its input is needed too."""
    return lambda layer: layer(nn.Linear(shape[-1], shape[-1])(data(*shape)))


def twice(*shape):
    return lambda layer: on(*shape)(lambda x: layer(x, x * 2))


def labelled(*shape):
    return lambda layer: on(8)(lambda x: layer(x, data(*shape, dtype="int64", name="labels")))


def attention():
    return {"d_model": 8, "nhead": 2, "dim_feedforward": 8, "dropout": 0.0}


def over_axes(name, *arguments, **options):
    """The layer in one, two and three dimensions."""
    return {
        name.format(axes): (
            lambda axes=axes: getattr(nn, name.format(axes))(*arguments, **options),
            on(2, *[4] * axes),
        )
        for axes in (1, 2, 3)
    }


LAYERS = {
    **over_axes("BatchNorm{}D", 2),
    **over_axes("InstanceNorm{}D", 2),
    **over_axes("Conv{}D", 2, 2, 3),
    **over_axes("Conv{}DTranspose", 2, 2, 3),
    **{
        name: (lambda name=name: getattr(nn, name)(3, 4, 2, "bidirect"), on(5, 3))
        for name in ("SimpleRNN", "GRU", "LSTM")
    },
    **{
        name: (lambda name=name: getattr(nn, name)(3, 4), on(3))
        for name in ("SimpleRNNCell", "GRUCell", "LSTMCell")
    },
    "AdaptiveLogSoftmaxWithLoss": (
        lambda: nn.AdaptiveLogSoftmaxWithLoss(8, 6, [2], div_value=2.0),
        labelled(),
    ),
    "BatchNorm": (lambda: nn.BatchNorm(2), on(2, 4, 4)),
    "Bilinear": (lambda: nn.Bilinear(3, 3, 2), twice(3)),
    "BiRNN": (lambda: nn.BiRNN(nn.GRUCell(3, 4), nn.GRUCell(3, 4)), on(5, 3)),
    "Embedding": (lambda: nn.Embedding(9, 3), lambda layer: layer(data(2, dtype="int64"))),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), on(4, 3, 3)),
    "HSigmoidLoss": (lambda: nn.HSigmoidLoss(8, 5), labelled(1)),
    "LayerNorm": (lambda: nn.LayerNorm(3), on(3)),
    "Linear": (lambda: nn.Linear(3, 2), on(3)),
    "MultiHeadAttention": (lambda: nn.MultiHeadAttention(8, 2), on(3, 8)),
    "PReLU": (nn.PReLU, on(3)),
    "RNN": (lambda: nn.RNN(nn.LSTMCell(3, 4)), on(5, 3)),
    "SpectralNorm": (
        lambda: nn.SpectralNorm([3, 3], dtype=paddle.get_default_dtype()),
        lambda layer: data(3) @ layer(nn.Linear(3, 3).weight),
    ),
    "SyncBatchNorm": (lambda: nn.SyncBatchNorm(2), on(2, 4, 4)),
    "Transformer": (
        lambda: nn.Transformer(**attention(), num_encoder_layers=1, num_decoder_layers=1),
        twice(3, 8),
    ),
    "TransformerDecoder": (
        lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(**attention()), 2),
        twice(3, 8),
    ),
    "TransformerDecoderLayer": (lambda: nn.TransformerDecoderLayer(**attention()), twice(3, 8)),
    "TransformerEncoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(**attention()), 2),
        on(3, 8),
    ),
    "TransformerEncoderLayer": (lambda: nn.TransformerEncoderLayer(**attention()), on(3, 8)),
    "weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(3, 2)), on(3)),
}


def classes_with_parameters():
    """Those whose own code, or a base's, makes a parameter or holds a layer that does."""
    marks = ("create_parameter(", "Linear(", "Cell(", "LayerList(", "self.cell", "Encoder(")
    classes = {getattr(nn, name) for name in nn.__all__}
    layers = (each for each in classes if inspect.isclass(each) and issubclass(each, nn.Layer))

    def source(kind):
        own = (base for base in kind.__mro__[:-1] if base is not nn.Layer)
        return "".join(inspect.getsource(base.__init__) for base in own if "__init__" in vars(base))

    return {each.__name__ for each in layers if any(mark in source(each) for mark in marks)}


def loss_of(outputs):
    tensors = [each for each in paddle.utils.flatten(outputs) if each is not None]
    return sum(paddle.mean(paddle.square(each - 0.5)) for each in tensors)


def layer_model(name):
    make, apply = LAYERS[name]
    return lambda: loss_of(apply(make()))


def vision_model(name):
    shape = {"LeNet": (1, 28, 28), "inception_v3": (3, 299, 299)}.get(name, (3, 224, 224))
    return lambda: loss_of(getattr(paddle.vision.models, name)()(data(*shape)))


def vision_models():
    """Each class is there as one or more functions, but for LeNet."""
    return ["LeNet", *(name for name in paddle.vision.models.__all__ if name[0].islower())]


def feed_for(training):
    random = np.random.default_rng(own_rank())
    return {name: random.uniform(0, 4, _shapes[name]) for name in training.feeds}


def decompose(is_on):
    if is_on:
        paddle.base.core._set_prim_all_enabled(True)


def train_layers(decomposed):
    """For each that Paddle trains: one process's step on each rank's rows, and the job's."""
    decompose(decomposed)
    results = {}
    for name in LAYERS:
        try:
            alone = Training(layer_model(name), "sgd").start()
            before = alone.parameters()
            alone.run(feed_for(alone))
        except Exception as error:
            results[name] = f"{type(error).__name__}: {str(error)[-200:]}"
            continue
        training = Training(layer_model(name), "sgd").transpile().start()
        training.run(feed_for(training))
        frozen = {p.name for p in training.main.global_block().all_parameters() if p.stop_gradient}
        results[name] = before, alone.parameters(), training.parameters(), frozen
    return results, classes_with_parameters()


def transpile_vision_models(decomposed, names=None):
    """For each: whether the buckets hold just the parameters that have gradients."""
    decompose(decomposed)
    results = {}
    for name in names or vision_models():
        training = Training(vision_model(name), "momentum")
        try:
            buckets = training.transpile(ON_PAPER).plan.buckets
        except TranspileError as error:
            results[name] = str(error)
            continue
        expected = {parameter.name for parameter, _ in training.minimized[1]}
        results[name] = {name for bucket in buckets for name in bucket} == expected
        print(name, results[name], flush=True)
    return results


def weight_norm():
    hidden = nn.utils.weight_norm(nn.Linear(8, 16))(models.x())
    return models.classify(nn.utils.weight_norm(nn.Linear(16, models.CLASSES))(hidden.tanh()))


def train_whole_runs(decomposed):
    """Twenty steps of a job, and of one process."""
    decompose(decomposed)
    results = {}
    for model in (weight_norm, models.mlp):
        made = functools.partial(Training, model, "everything", "float64")
        alone = made().start().train().parameters()
        for runs in (1, 2):
            job = made().transpile(bucket_bytes=1, accumulate_steps=runs).start()
            results[model.__name__, runs] = job.train(runs=runs).parameters(), alone
    return results


def all_of(decomposed=False, whole_runs=True):
    return {
        "layers": train_layers(decomposed),
        "whole runs": train_whole_runs(decomposed) if whole_runs else {},
    }
