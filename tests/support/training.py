"""A model with programs and a scope of its own, and the measure by which runs are compared."""

import contextlib
import os

import models
import numpy as np
import paddle
from optimizers import OPTIMIZERS

from paddle_collective.transpiler import GradAllReduce, Replicas

STEPS = 20
# Two ranks that exist only on paper, for tests that read a plan and run nothing.
ON_PAPER = {"rank": 0, "endpoints": "127.0.0.1:6170,127.0.0.1:6171"}
ALONE = {"rank": 0, "endpoints": "127.0.0.1:6170"}  # one rank, which opens no socket


def own_rank():
    return int(os.environ["PADDLE_TRAINER_ID"])


def _feeds_of(program):
    if isinstance(program, paddle.base.framework.Program):
        feeds = (var for var in program.list_vars() if var.is_data)
        return {var.name: paddle.base.data_feeder.convert_dtype(var.dtype) for var in feeds}
    return {
        op.str_attr("name"): op.result(0).dtype.name.lower()
        for op in program.global_block().ops
        if op.name() == "pd_op.data" and not op.result(0).persistable
    }


class Training:
    def __init__(self, model="mlp", optimizer="momentum", dtype="float32", seed=0):
        """`model` and `optimizer` are names or functions. With no optimizer there is no update."""
        self.main, self.startup = paddle.static.Program(), paddle.static.Program()
        self.scope = paddle.static.Scope()
        self.exe = paddle.static.Executor(paddle.CPUPlace())
        self.seed, self.rank, self.size = seed, 0, 1
        paddle.set_default_dtype(dtype)
        with self.building(), paddle.utils.unique_name.guard():
            self.loss = (getattr(models, model) if isinstance(model, str) else model)()
            if optimizer:
                self.optimizer = OPTIMIZERS.get(optimizer, optimizer)()
                self.minimized = self.optimizer.minimize(self.loss)
        paddle.set_default_dtype("float32")
        self.feeds = _feeds_of(self.main)

    def building(self):
        return paddle.static.program_guard(self.main, self.startup)

    def transpile(
        self, where=None, params_grads=None, rewriter=GradAllReduce, weight=None, **options
    ):
        self.plan = rewriter(**options).transpile(
            self.startup, self.main, **where or {}, params_grads=params_grads, weight=weight
        )
        self.rank, self.size = self.plan.rank, self.plan.size
        return self

    def start(self):
        # Ranks seed differently, so every test shows that all start from rank 0's values.
        paddle.seed(self.seed + 100 * self.rank + 1)
        self.exe.run(self.startup, scope=self.scope)
        return self

    def share(self, batch):
        return {name: np.split(rows, self.size)[self.rank] for name, rows in batch.items()}

    def typed(self, feed):
        return {name: feed[name].astype(dtype) for name, dtype in self.feeds.items()}

    def run(self, feed, fetch=()):
        # A scheduler's rate is written to the global scope, whatever `scope=` says.
        with paddle.static.scope_guard(self.scope):
            return self.exe.run(self.main, feed=self.typed(feed), fetch_list=list(fetch))

    def train(self, steps=range(STEPS), batch=models.batch, runs=1):
        """Each step cuts its batch into `runs` parts, of which this rank takes its share."""
        for step in steps:
            for part in range(runs):
                self.run(self.share({k: np.split(v, runs)[part] for k, v in batch(step).items()}))
            if hasattr(self.main, "lr_scheduler"):
                self.main.lr_scheduler.step()
        return self

    def step_alone(self, twin, step):
        """The parameters of LocalSGD's next step before it averages, by an untranspiled twin."""
        twin.start()
        for name in self.plan.spec.state.broadcast:
            twin.set(name, self.get(name))
        twin.run(self.share(models.batch(step)))
        return twin.parameters()

    def get(self, name, scope=None):
        return np.array((scope or self.scope).find_var(name).get_tensor())

    def set(self, name, value):
        self.scope.find_var(name).get_tensor().set(value, paddle.CPUPlace())

    def parameters(self, scope=None):
        names = (value.name for value in self.main.global_block().all_parameters())
        return {
            name: self.get(name, scope)
            for name in names
            if not name.startswith(("learning", "drop"))
        }

    def save(self, path):
        with paddle.static.scope_guard(self.scope):
            paddle.static.save(self.main, path)

    def load(self, path):
        with paddle.static.scope_guard(self.scope):
            paddle.static.load(self.main, path)

    def text(self):
        return str(self.startup), str(self.main)


class ThreadedTraining(Training):
    """The same through `Replicas`. `scope` is the first thread's."""

    @contextlib.contextmanager
    def started(self):
        paddle.seed(self.seed + 100 * self.rank + 1)
        with Replicas(self.plan) as self.replicas:
            self.scope = self.replicas.scopes[0]
            yield self

    def shares(self, feed):
        threads = len(self.replicas.scopes)
        return [
            self.typed({name: np.array_split(rows, threads)[thread] for name, rows in feed.items()})
            for thread in range(threads)
        ]

    def run(self, feed, fetch=()):
        return self.replicas.run(self.shares(feed), fetch)

    def each_thread(self):
        return [self.parameters(scope) for scope in self.replicas.scopes]


class Scenarios(list):
    """Functions that are each one rank's part of something. Calling the list runs them all."""

    def add(self, function):
        self.append(function)
        return function

    def __call__(self, **arguments):
        return {function.__name__: function(**arguments) for function in self}


def error(found, expected):
    """The largest difference in any parameter, over the largest parameter."""
    assert found.keys() == expected.keys()
    difference = np.concatenate([np.ravel(found[name] - expected[name]) for name in expected])
    return np.abs(difference).max() / max(np.abs(v).max(initial=0) for v in expected.values())


def bits(parameters):
    return {name: value.tobytes() for name, value in parameters.items()}


def assert_identical(replicas):
    assert all(bits(replica) == bits(replicas[0]) for replica in replicas[1:])


def outcome(action, kind=RuntimeError):
    """The text of the error that the action raises, or None."""
    try:
        action()
    except kind as raised:
        return str(raised)
    return None
