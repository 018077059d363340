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


class Job:
    def __init__(self, script, rewriter=None, seed=0):
        self._script, self._stack, self.has_average = script, contextlib.ExitStack(), False
        self._is_threaded = "threads" in script.options
        kind = ThreadedTraining if self._is_threaded else Training
        self.training = kind(self._model, self._optimizer, "float64", seed)
        options = dict(script.options)
        if codec := options.get("compression"):
            options["compression"] = _CODECS.get(codec, codec)
        if rewriter == "ShardedOptimizer":
            options.pop("bucket_bytes", None)
        self.training.transpile(
            rewriter=getattr(transpiler, rewriter or script.rewriter), **options
        )
        self.plan = self.training.plan

    def _model(self):
        script, self._named = self._script, {}
        values = paddle.static.data("x", [-1, FEATURES], "float64")
        if script.table:
            table = nn.Embedding(
                TABLE_ROWS, FEATURES, sparse=script.table == "sparse", weight_attr="table"
            )
            values = values + table(paddle.static.data("ids", [-1], "int64"))
        widths = FEATURES, *script.hidden, OUTPUTS
        for layer in range(len(widths) - 1):
            is_frozen = script.freezes_first_bias and layer == 0
            bias = paddle.ParamAttr(f"b{layer}", trainable=not is_frozen)
            linear = nn.Linear(*widths[layer : layer + 2], f"w{layer}", bias)
            values = linear(paddle.tanh(values) if layer else values)
        self._last_weight = linear.weight
        target = paddle.static.data("y", [-1, OUTPUTS], "float64")
        if script.shares != "masked":
            return nn.functional.mse_loss(values, target)
        mask = paddle.static.data("mask", [-1, OUTPUTS], "float64")
        return (nn.functional.mse_loss(values, target, "none") * mask).sum() / mask.sum()

    def _optimizer(self):
        schedules = {
            None: lambda: RATE,
            "steps": lambda: lr.StepDecay(RATE, 6, 0.5),
            "own": OwnSchedule,
        }
        rate, kinds = schedules[self._script.schedule](), paddle.optimizer
        return {
            "sgd": lambda: kinds.SGD(rate),
            "momentum": lambda: kinds.Momentum(rate, MOMENTUM),
            "adam": lambda: kinds.Adam(rate, MOMENTUM, BETA_2, EPSILON),
            "clipped": lambda: kinds.SGD(rate, grad_clip=nn.ClipGradByGlobalNorm(CLIP)),
        }[self._script.optimizer]()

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
