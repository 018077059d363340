"""A script's model and optimizer in Paddle, transpiled and started."""

import contextlib

import numpy as np
import paddle
from oracle import BETA_2, CLIP, EPSILON, MOMENTUM, RATE
from paddle import nn
from paddle.optimizer import lr
from training import ThreadedTraining, Training

from paddle_collective import transpiler

from .drawing import FEATURES, OUTPUTS, TABLE_ROWS

# With short warm-ups, so that a script gets past them.
_CODECS = {
    "onebit": transpiler.OneBit(2),
    "topk": transpiler.TopK(0.25, 2),
    "powersgd": transpiler.PowerSGD(1, 2),
}


class OwnSchedule(lr.LRScheduler):
    """Its state is in no `state_dict()`."""

    def __init__(self):
        self.halvings = []
        super().__init__(RATE)

    def get_lr(self):
        if self.last_epoch % 7 == 3:
            self.halvings.append(self.last_epoch)
        return self.base_lr / 2 ** len(self.halvings)


class Network(nn.Layer):
    """It gives the loss, in either mode."""

    def __init__(self, script):
        super().__init__()
        self.inputs = [
            "x",
            "y",
            *["ids"] * bool(script.table),
            *["mask"] * (script.shares == "masked"),
        ]
        if script.table:
            is_sparse = script.table == "sparse"
            self.table = nn.Embedding(TABLE_ROWS, FEATURES, sparse=is_sparse, weight_attr="table")
        widths, self.linears = (FEATURES, *script.hidden, OUTPUTS), nn.LayerList()
        for layer in range(len(widths) - 1):
            is_frozen = script.freezes_first_bias and layer == 0
            bias = paddle.ParamAttr(f"b{layer}", trainable=not is_frozen)
            self.linears.append(nn.Linear(*widths[layer : layer + 2], f"w{layer}", bias))

    def forward(self, x, y, ids=None, mask=None):
        values = x if ids is None else x + self.table(ids)
        for layer, linear in enumerate(self.linears):
            values = linear(paddle.tanh(values) if layer else values)
        if mask is None:
            return nn.functional.mse_loss(values, y)
        return (nn.functional.mse_loss(values, y, "none") * mask).sum() / mask.sum()


def optimizer_of(script, parameters=None):
    schedules = {
        None: lambda: RATE,
        "steps": lambda: lr.StepDecay(RATE, 6, 0.5),
        "own": OwnSchedule,
    }
    rate, kinds = schedules[script.schedule](), paddle.optimizer
    return {
        "sgd": lambda: kinds.SGD(rate, parameters),
        "momentum": lambda: kinds.Momentum(rate, MOMENTUM, parameters),
        "adam": lambda: kinds.Adam(rate, MOMENTUM, BETA_2, EPSILON, parameters),
        "clipped": lambda: kinds.SGD(rate, parameters, grad_clip=nn.ClipGradByGlobalNorm(CLIP)),
    }[script.optimizer]()


def rewriter_of(script, other=None):
    """Its class and its options."""
    options = dict(script.options)
    if codec := options.get("compression"):
        options["compression"] = _CODECS.get(codec, codec)
    if other == "ShardedOptimizer":
        options.pop("bucket_bytes", None)
    return getattr(transpiler, other or script.rewriter), options


class Job:
    def __init__(self, script, rewriter=None, seed=0):
        self._script, self._stack, self.has_average = script, contextlib.ExitStack(), False
        self._is_threaded = "threads" in script.options
        kind = ThreadedTraining if self._is_threaded else Training
        self.training = kind(self._model, lambda: optimizer_of(script), "float64", seed)
        kind, options = rewriter_of(script, rewriter)
        self.training.transpile(rewriter=kind, **options)
        self.plan = self.training.plan

    def _model(self):
        network = Network(self._script)
        self._last_weight = network.linears[-1].weight
        shapes = {"x": [-1, FEATURES], "ids": [-1], "y": [-1, OUTPUTS], "mask": [-1, OUTPUTS]}
        dtypes = dict.fromkeys(shapes, "float64") | {"ids": "int64"}
        return network(**{n: paddle.static.data(n, shapes[n], dtypes[n]) for n in network.inputs})

    def start(self):
        if self._is_threaded:
            self._stack.enter_context(self.training.started())
            self.scopes = self.training.replicas.scopes
        else:
            self.scopes = [self.training.start().scope]
        self.where = {"scope": self.scopes[0]}
        return self

    def close(self):
        self._stack.close()

    def run(self, feed):
        self.training.run(feed)

    def broadcast(self, root):
        transpiler.broadcast_parameters(self.plan, root, **self.where)

    def add_average(self):
        """After `transpile()`, and after the startup program too."""
        weight, self.has_average = self._last_weight, True
        # A legacy program would otherwise give new values the names of the model's.
        names = paddle.utils.unique_name.guard("late_")
        with names, paddle.static.program_guard(self.training.main, paddle.static.Program()):
            average = paddle.create_parameter(
                weight.shape, "float64", attr=paddle.ParamAttr("mean", trainable=False)
            )
            paddle.assign((average + weight) * 0.5, average)
        self.set({"mean": np.zeros(weight.shape)})

    def set(self, weights):
        for scope in self.scopes:
            for name, values in weights.items():
                scope.var(name).get_tensor().set(values, paddle.CPUPlace())

    def weights(self, scope=None):
        found = self.training.parameters(scope)
        return {name: values for name, values in found.items() if name != "mean"}

    def step_scheduler(self):
        if self._script.schedule:
            self.training.main.lr_scheduler.step()
