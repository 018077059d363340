"""A script's model in dygraph mode: compiled, or in a patched DataParallel."""

import contextlib
from typing import ClassVar

import paddle
from training import own_rank

from paddle_collective import transpiler

from . import drawing
from .programs import Network, optimizer_of, rewriter_of


class _DygraphJob:
    has_average, scopes = False, ()
    where: ClassVar = {}

    def __init__(self, script, rewriter=None, seed=0):
        self._script, self._rewriter = script, rewriter
        paddle.disable_static()
        paddle.set_default_dtype("float64")
        paddle.seed(seed + 100 * own_rank() + 1)
        with paddle.utils.unique_name.guard():
            self._network = Network(script)
        self._parameters = {each.name: each for each in self._network.parameters()}
        self._optimizer = optimizer_of(script, self._network.parameters())

    def close(self):
        paddle.set_default_dtype("float32")
        paddle.enable_static()

    def _tensors(self, feed):
        return {name: paddle.to_tensor(feed[name]) for name in self._network.inputs}

    def set(self, weights):
        for name, values in weights.items():
            self._parameters[name].set_value(values)

    def weights(self):
        return {name: each.numpy() for name, each in self._parameters.items()}

    def step_scheduler(self):
        if self._script.schedule:
            self._optimizer._learning_rate.step()


class CompiledJob(_DygraphJob):
    def start(self):
        kind, options = rewriter_of(self._script, self._rewriter)
        example = [self._tensors(drawing.batch(self._script, 0, own_rank()))]
        self._step = kind(**options).compile(self._loss, self._optimizer, input_spec=example)
        self.plan = self._step.plan
        return self

    def _loss(self, tensors):
        return self._network(**tensors)

    def run(self, feed):
        self._step(self._tensors(feed))

    def broadcast(self, root):
        transpiler.broadcast_parameters(self.plan, root)


class WrappedJob(_DygraphJob):
    def start(self):
        transpiler.patch_fleet()
        paddle.distributed.init_parallel_env()
        self._period, self._runs, self._pending = self._script.options["accumulate_steps"], 0, 0
        megabytes = self._script.options["bucket_bytes"] / 2**20
        self._model = paddle.DataParallel(self._network, comm_buffer_size=megabytes)
        return self

    def run(self, feed):
        is_due = (self._runs + 1) % self._period == 0
        self._pending += 1
        try:
            with contextlib.nullcontext() if is_due else self._model.no_sync():
                loss = self._model(**self._tensors(feed))
                # Of the runs that count: after a drift, that is only the last.
                (loss / (self._pending if is_due else self._period)).backward()
            if is_due:
                self._optimizer.step()
            self._runs += 1
        finally:
            if is_due:
                self._optimizer.clear_grad()
                self._pending = 0

    def broadcast(self, root):
        for each in self._parameters.values():
            paddle.distributed.broadcast(each, root)
