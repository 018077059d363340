"""Compiled steps on each rank's share, beside the same script in dygraph on the whole batch."""

import functools
import logging
import multiprocessing
import random
import types
from unittest import mock

import numpy as np
import paddle
from dygraph import (
    CLASSES,
    FEATURES,
    batch,
    begin,
    built,
    classifying,
    eager_step,
    mlp,
    place,
    share,
    twins,
    weights,
)
from paddle import nn, optimizer
from paddle.nn import functional
from paddle.optimizer import lr
from paddle.static import InputSpec
from training import Scenarios, bits, error, outcome

from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    MultiThread,
    OneBit,
    OneBitAdam,
    PowerSGD,
    ShardedOptimizer,
    TopK,
    TranspileError,
    broadcast_parameters,
    join,
    load_checkpoint,
    save_checkpoint,
    synchronize,
)
from paddle_collective.transpiler.capture import step as capturing

scenarios = Scenarios()
SMOOTHING = 0.0


def all_of():
    begin()
    return scenarios()


def adam(parameters):
    return optimizer.Adam(0.01, parameters=parameters)


def sgd(parameters):
    return optimizer.SGD(0.1, parameters=parameters)


def beside_one_process(script, make=mlp, rewriter=GradAllReduce, **options):
    """`script(model, compile, cut)` trains. Returns how far its two forms end apart."""
    own, oracle = twins(make)
    with paddle.utils.unique_name.guard():
        script(own, functools.partial(rewriter().compile, **options), share)
    with paddle.utils.unique_name.guard():
        script(oracle, eager_step, list)
    return error(weights(own), weights(oracle))


def training(make_optimizer=adam, loss_of=classifying, steps=5, between=None, data=batch):
    def script(model, compile_, cut):
        updater = make_optimizer(model.parameters())
        step = compile_(loss_of(model), updater)
        for number in range(steps):
            step(*cut(data(number)))
            if between:
                between(number, model, updater)

    return script


def refusal(loss_fn, updater, steps=3, rewriter=GradAllReduce):
    def train():
        step = rewriter().compile(loss_fn, updater)
        for number in range(steps):
            step(*batch(number))

    return outcome(train, TranspileError)


@scenarios.add
def optimizers():
    def groups(kind, **settings):
        def make(own):
            first = {"params": own[:2], "learning_rate": 0.5, "weight_decay": 0.1, **settings}
            clip = nn.ClipGradByGlobalNorm(0.2)
            return kind(0.05, parameters=[{"params": own[2:]}, first], grad_clip=clip)

        return make

    def plain(kind, **settings):
        return lambda own: kind(0.02, parameters=own, **settings)

    names = "SGD Momentum Adadelta Adagrad Adam Adamax AdamW Lamb NAdam RAdam RMSProp Rprop ASGD"
    makers = {name: plain(getattr(optimizer, name)) for name in names.split()}
    makers |= {
        "Adam in groups": groups(optimizer.Adam, beta1=0.5),
        "AdamW in groups": groups(optimizer.AdamW, beta2=0.9),
        "Momentum in groups": groups(optimizer.Momentum, momentum=0.5),
        "by name": plain(optimizer.AdamW, apply_decay_param_fun=lambda name: ".w" in name),
        "clipped by value": plain(optimizer.SGD, grad_clip=nn.ClipGradByValue(0.01)),
        "L1": plain(optimizer.SGD, weight_decay=paddle.regularizer.L1Decay(0.1)),
    }

    def missed(make):
        try:
            return beside_one_process(training(make, steps=3))
        except TranspileError as refused:
            return str(refused)

    return {name: missed(make) for name, make in makers.items()}


@scenarios.add
def changes_between_steps():
    def at(when, change):
        return lambda number, *objects: change(*objects) if number == when else None

    def frozen_at_first():
        model = mlp()
        model[0].weight.stop_gradient = True
        return model

    def scheduled(parameters):
        return optimizer.Momentum(lr.StepDecay(0.1, 2, 0.5), parameters=parameters)

    def set_weights(model, _):
        model.set_state_dict(built(mlp, 9).state_dict())
        model[0].bias.set_value(np.ones(16))

    def evaluate(_, model, __):
        model.eval()
        model(batch(0)[0])
        model.train()

    def swap_layer(model, _):
        model[1] = nn.Sigmoid()

    def add_hook(model, _):
        model[0].register_forward_post_hook(lambda _, __, output: output * 0.5)

    def thaw(model, _):
        model[0].weight.stop_gradient = False

    def with_dropout_of_all():
        return nn.Sequential(mlp(), Skipping(nn.Linear(CLASSES, CLASSES), nn.Dropout(1.0)))

    changes = {
        "set_lr": at(1, lambda _, updater: updater.set_lr(0.2)),
        "set_lr_scheduler": at(
            1, lambda _, updater: updater.set_lr_scheduler(lr.StepDecay(0.3, 9))
        ),
        "weights": at(1, set_weights),
        "evaluating": evaluate,
        "freezing": at(1, lambda model, _: setattr(model[0].weight, "trainable", False)),
        "a layer": at(1, swap_layer),
        "a hook": at(1, add_hook),
        "beta": at(1, lambda _, updater: setattr(updater, "_beta1", 0.5)),
    }
    found = {name: beside_one_process(training(between=each)) for name, each in changes.items()}
    found["thawing"] = beside_one_process(training(between=at(1, thaw)), frozen_at_first)
    found["eval"] = beside_one_process(
        training(sgd, between=at(1, lambda model, _: model.eval())), with_dropout_of_all
    )
    found["scheduler"] = beside_one_process(
        training(scheduled, between=lambda _, __, updater: updater._learning_rate.step())
    )
    return found


class Skipping(nn.Sequential):
    def forward(self, x):
        return x + self[1](self[0](x))


class Slotted:
    __slots__ = ("factor",)


class Trainer:
    factor = 1.0

    def __init__(self, model):
        self.model, self.steps = model, 0

    @property
    def scale(self):
        return self.factor

    def loss(self, x, y):
        return functional.cross_entropy(self.model(x) * self.scale, y)


def smoothed(scores, y):
    return functional.cross_entropy(scores * (1 - SMOOTHING), y)


@scenarios.add
def python_values():
    """Each is changed after the second step."""

    def by(read, write):
        def script(model, compile_, cut):
            write(1.0)
            loss_fn = lambda x, y: functional.cross_entropy(model(x) * read(), y)  # noqa: E731
            step = compile_(loss_fn, sgd(model.parameters()))
            for number in range(4):
                step(*cut(batch(number)))
                write(1.0 if number < 1 else 3.0)

        return beside_one_process(script)

    def entry(holder, key):
        return by(lambda: holder[key], functools.partial(holder.__setitem__, key))

    def attribute(owner):
        return by(lambda: owner.factor, functools.partial(setattr, owner, "factor"))

    def set_cell(value):
        nonlocal cell
        cell = value

    def in_a_global(model, compile_, cut):
        def loss_fn(x, y):
            return smoothed(model(x), y)

        step = compile_(loss_fn, sgd(model.parameters()))
        for number in range(4):
            globals()["SMOOTHING"] = 0.5 * (number > 1)
            step(*cut(batch(number)))

    def in_a_class(model, compile_, cut):
        trainer = Trainer(model)
        step = compile_(trainer.loss, sgd(model.parameters()))
        for trainer.steps in range(6):
            Trainer.factor = 1.0 + (trainer.steps > 1)
            vars(trainer).update({"factor": 4.0} if trainer.steps > 3 else {})
            step(*cut(batch(trainer.steps)))

    def as_an_argument(model, compile_, cut):
        def loss_fn(data, factor):
            return functional.cross_entropy(model(data["x"]) * factor, data["y"])

        step = compile_(loss_fn, sgd(model.parameters()))
        for number in range(4):
            step(dict(zip("xy", cut(batch(number)), strict=True)), 1 + number % 2)

    named, listed = types.SimpleNamespace(), types.SimpleNamespace()
    shared = multiprocessing.Value("d")
    cell, tensor, array = 1.0, paddle.ones([]), np.ones(1)
    return {
        "closure": by(lambda: cell, set_cell),
        "dict": entry({}, "factor"),
        "list": entry([0], 0),
        "array": by(lambda: float(array[0]), array.fill),
        "namespace": attribute(types.SimpleNamespace()),
        "module": attribute(types.ModuleType("settings")),
        "slots": attribute(Slotted()),
        "computed name": by(
            lambda: getattr(named, "".join("ab")), lambda v: vars(named).update(ab=v)
        ),
        "vars": by(lambda: sum(vars(listed).values()), lambda v: vars(listed).update(cd=v)),
        "shared": by(lambda: shared.value, functools.partial(setattr, shared, "value")),
        "Layer": attribute(nn.Layer()),
        "tensor in place": by(lambda: tensor * 2, lambda value: tensor.set_value(np.array(value))),
        "tensor's item": by(lambda: tensor.item() * 2, tensor.fill_),
        "new tensor": by(lambda: cell.exp() / 2, lambda value: set_cell(paddle.full([], value))),
        "global": beside_one_process(in_a_global),
        "class": beside_one_process(in_a_class),
        "argument": beside_one_process(as_an_argument),
    }


class Reversing(paddle.autograd.PyLayer):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return -gradient


@scenarios.add
def what_the_first_batch_does_not_show():
    def growing(number):
        x, y = batch(number)
        return x * (0.01 + number), y

    def following(model):
        teacher = model[2].bias.detach().clone()

        def loss_fn(x, y):
            with paddle.no_grad():
                teacher.scale_(0.5).add_(0.5 * model[2].bias)
                teacher.lerp_(model[2].bias, 0.25)
                paddle.tanh_(teacher)
                teacher.set_value(teacher * 0.9)
            return functional.cross_entropy(model(x) + teacher, y)

        return loss_fn

    def copying(model):
        teacher = built(mlp)

        def loss_fn(x, y):
            with paddle.no_grad():
                teacher[2].bias[:] = model[2].bias
            return functional.cross_entropy(model(x) + teacher(x), y)

        return loss_fn

    def clipping_a_parameter(model):
        def loss_fn(x, y):
            with paddle.no_grad():
                model[2].bias.clip_(-0.01, 0.01)
            return functional.cross_entropy(model(x), y)

        return loss_fn

    def clipping_activations(model):
        def loss_fn(x, y):
            x.clip_(-2.0, 2.0)
            hidden = model[0](x)
            hidden.clip_(-0.5, 0.5)
            return functional.cross_entropy(model[2](hidden), y)

        return loss_fn

    def asking_for_the_type(model):
        def loss_fn(x, y):
            return functional.cross_entropy(
                model(x.clip(-1, 1) if isinstance(x, paddle.Tensor) else x), y
            )

        return loss_fn

    def reversing(model):
        def loss_fn(x, y):
            return functional.cross_entropy(model[2](Reversing.apply(model[0](x))), y)

        return loss_fn

    cases = following, clipping_a_parameter, clipping_activations, asking_for_the_type
    cases += copying, reversing
    return {e.__name__: beside_one_process(training(sgd, e, data=growing)) for e in cases}


@scenarios.add
def what_needs_no_new_capture():
    said = []
    capturing.say_once.cache_clear()
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("paddle_collective").addHandler(handler)
    trainer = Trainer(built(mlp))
    trainer.factor = paddle.ones([])
    step = GradAllReduce().compile(trainer.loss, sgd(trainer.model.parameters()))
    with mock.patch.object(capturing, "Capture", wraps=capturing.Capture) as captures:
        for trainer.steps in range(5):
            trainer.factor = paddle.full([], 1.0 + trainer.steps)
            step(*share(batch(trainer.steps)))
    before = list(said)
    trainer.factor = 2.0
    step(*share(batch(0)))
    return captures.call_count, before, list(said)


class Recurrent(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 6), nn.Linear(10, CLASSES)
        self.lstm = nn.LSTM(6, 5, num_layers=2, direction="bidirect")

    def forward(self, ids):
        return self.head(self.lstm(self.table(ids))[0])


@scenarios.add
def lengths_that_change_and_differ():
    """Rank 0's stay the same for longer, so only rank 1 captures anew at first."""

    def sequences(step, rank):
        ids = np.random.default_rng([step, rank]).integers(
            11, size=(3 + rank, 4 + step * rank % 3 + step // 4)
        )
        return paddle.to_tensor(ids), paddle.to_tensor(ids % CLASSES)

    own, oracle = twins(Recurrent)
    step = GradAllReduce().compile(classifying(own), adam(own.parameters()))

    def on_all_tokens(*parts):
        scores = paddle.concat([oracle(ids).flatten(0, 1) for ids, _ in parts])
        return functional.cross_entropy(scores, paddle.concat([y.flatten() for _, y in parts]))

    whole = eager_step(on_all_tokens, adam(oracle.parameters()))
    for number in range(6):
        step(*sequences(number, place()[0]))
        whole(*(sequences(number, rank) for rank in range(place()[1])))
    return error(weights(own), weights(oracle))


@scenarios.add
def two_steps_of_a_gan():
    def script(both, compile_, cut):
        generator, critic = both
        is_real = functional.log_sigmoid

        def critic_loss(x, noise):
            return -(is_real(critic(x)).mean() + is_real(-critic(generator(noise).detach())).mean())

        steps = (
            compile_(critic_loss, adam(critic.parameters())),
            compile_(
                lambda _, z: -is_real(critic(generator(z))).mean(), adam(generator.parameters())
            ),
        )
        for number in range(5):
            for step in steps:
                step(*cut([batch(number, 8)[0], batch(50 + number, 8)[0]]))
                both.clear_gradients()

    def make():
        return nn.LayerList([nn.Sequential(mlp(), nn.Linear(CLASSES, FEATURES)), mlp()])

    return beside_one_process(script, make)


class Busy(nn.Layer):
    """It branches on a tensor, keeps a buffer, and leaves tensors in its attributes."""

    def __init__(self):
        super().__init__()
        self.inner, self.other, self.calls = mlp(), nn.Linear(FEATURES, CLASSES), None
        self.register_buffer("scale", paddle.ones([CLASSES]))
        self.offset, self.is_first = paddle.arange(CLASSES, dtype="float64"), True

    def forward(self, x):
        scores = self.inner(x) * self.scale + self.offset
        if self.scale.sum() > 3.5:
            scores += self.other(x)
        else:
            scores = scores - self.other(x)
        if self.is_first:
            scores, self.is_first = scores * 2, False
        self.scale = self.scale * 0.9
        self.calls = paddle.ones([]) if self.calls is None else self.calls + 1
        self.last = [scores]
        return scores / self.calls


@scenarios.add
def layers_with_state():
    kept = []

    def note(_, model, __):
        kept.append((model.calls.item(), model.last[0].shape[1], model.is_first))

    return beside_one_process(training(between=note), Busy), kept


@scenarios.add
def state_outside_buffers():
    def saving(model, loss_fn):
        step = GradAllReduce().compile(loss_fn, sgd(model.parameters()))
        for number in range(2):
            step(*share(batch(number)))
        return outcome(lambda: save_checkpoint(step.plan, "outside"))

    def in_place(x, y):
        total.add_(paddle.ones([1]))
        return functional.cross_entropy(plain(x) / total, y)

    busy, plain, total = built(Busy), built(mlp), paddle.ones([1])
    return saving(busy, classifying(busy)), saving(plain, in_place)


@scenarios.add
def batch_norm_and_weight_norm():
    def make():
        first = nn.utils.weight_norm(nn.Linear(FEATURES, 6))
        return nn.Sequential(first, nn.BatchNorm1D(6), nn.Linear(6, CLASSES))

    def with_penalty(model):
        plain = classifying(model)
        return lambda x, y: (
            plain(x, y) + sum((each * each).sum() for each in model.parameters()) / 99
        )

    synchronised = functools.partial(GradAllReduce, sync_batch_norm=True)
    return beside_one_process(training(sgd, with_penalty), make, synchronised)


@scenarios.add
def results_and_arguments():
    model = built(mlp)

    def loss_fn(x, y):
        scores = model(functional.relu(x))
        return functional.cross_entropy(scores, y), {"scores": scores, "rows": x.shape[0]}, "text"

    x, y = batch(0)
    before, expected = x.numpy(), loss_fn(x, y)
    step = GradAllReduce().compile(loss_fn, sgd(model.parameters()))
    first = step(x, y=y.numpy())
    step(x, y=y.numpy())
    scores = [each[1]["scores"].numpy() for each in (first, expected)]
    is_kept = (x.numpy() == before).all() and model[0].weight.grad is None
    return first[0].item(), expected[0].item(), scores, int(first[1]["rows"]), first[2], is_kept


REWRITERS = {
    "plain": GradAllReduce,
    "sharded": ShardedOptimizer,
    "local": functools.partial(LocalSGD, k_steps=3, outer_momentum=0.5),
    "one thread": functools.partial(MultiThread, threads=1),
    "accumulated": functools.partial(GradAllReduce, accumulate_steps=3),
    "OneBitAdam": functools.partial(OneBitAdam, freeze_step=2),
    **{
        str(codec): functools.partial(GradAllReduce, compression=codec)
        for codec in ("fp16", "int8", OneBit(2), TopK(0.25, 2), PowerSGD(1, 2))
    },
}


@scenarios.add
def exact_rewriters():
    def in_halves(model, compile_, cut):
        step = compile_(classifying(model), adam(model.parameters()))
        for number in range(4):
            whole = batch(number, 11)
            for rows in (slice(4), slice(4, None)) if cut is share else [slice(None)]:
                step(*cut([each[rows] for each in whole]))

    equal = training(sgd, data=lambda number: batch(number, 8))
    accumulating = functools.partial(GradAllReduce, accumulate_steps=2)
    found = {
        name: beside_one_process(training(), rewriter=REWRITERS[name])
        for name in ("sharded", "one thread")
    }
    found["local"] = beside_one_process(equal, rewriter=LocalSGD)
    found["accumulated"] = beside_one_process(in_halves, rewriter=accumulating)
    found["warm-up"] = beside_one_process(training(steps=2), rewriter=REWRITERS["OneBitAdam"])
    return found


@scenarios.add
def resuming():
    def start(rewriter, seed):
        model = built(lambda: nn.Sequential(mlp(), nn.Dropout(0.2), nn.BatchNorm1D(CLASSES)), seed)
        schedule = lr.CosineAnnealingDecay(0.01, 9)
        updater = optimizer.Adam(schedule, parameters=model.parameters())
        spec = [InputSpec([None, FEATURES], "float32"), InputSpec([None], "int64")]
        step = rewriter().compile(classifying(model), updater, input_spec=spec)

        def train(steps):
            for number in steps:
                step(*share(batch(number)))
                schedule.step()
            return bits(weights(model))

        return step.plan, train

    found = {}
    paddle.set_default_dtype("float32")
    for name, rewriter in REWRITERS.items():
        plan, train = start(rewriter, place()[0])
        train(range(4))
        save_checkpoint(plan, name, {"step": 4})
        expected = train(range(4, 8))
        plan, train = start(rewriter, 7)
        found[name] = expected, train(range(load_checkpoint(plan, name)["step"], 8))
    begin()
    return found


@scenarios.add
def paddles_own_files():
    """Each form of the script goes on from what the other has saved."""

    def script(model, compile_, cut):
        updater = adam(model.parameters())
        for number in range(2):
            eager_step(classifying(model), updater)(*batch(number))
        step = compile_(classifying(model), updater)
        step(*cut(batch(2)))
        paddle.save([model.state_dict(), updater.state_dict()], path := f"own.{place()[0]}")
        step(*cut(batch(3)))
        for owner, saved in zip((model, updater), paddle.load(path), strict=True):
            owner.set_state_dict(saved)
        step(*cut(batch(4)))
        with paddle.utils.unique_name.guard():
            (fresh := adam(model.parameters())).set_state_dict(updater.state_dict())
            compile_(classifying(model), fresh)(*cut(batch(5)))
        exported.append(model)

    exported = []
    missed = beside_one_process(script, lambda: built(mlp))
    paddle.jit.save(
        exported[0], path := f"exported_{place()[0]}", [InputSpec([None, 8], "float64")]
    )
    x = batch(0)[0]
    return missed, error({0: paddle.jit.load(path)(x).numpy()}, {0: exported[1](x).numpy()})


@scenarios.add
def whole_state_under_sharding():
    def script(model, compile_, cut):
        updater = adam(model.parameters())
        eager_step(classifying(model), updater)(*batch(0))
        saved = {name: each.clone() for name, each in updater.state_dict().items()}
        step = compile_(classifying(model), updater)
        for number in range(1, 5):
            step(*cut(batch(number)))
            if number == 2:
                updater.set_state_dict(saved)
        refused.append(outcome(updater.state_dict))

    refused = []
    return beside_one_process(script, lambda: built(mlp), ShardedOptimizer), refused[0]


@scenarios.add
def between_steps():
    rank, (own, oracle) = place()[0], twins()
    step = GradAllReduce().compile(classifying(own), sgd(own.parameters()), input_spec=batch(0))
    whole = eager_step(classifying(oracle), sgd(oracle.parameters()))
    with join(step.plan):
        for number in range(3 * rank):
            step(*batch(number))
    for number in range(3):
        whole(*batch(number))
    joined = error(weights(own), weights(oracle))
    if rank == 1:
        own.set_state_dict(built(mlp, 5).state_dict())
    drift = outcome(lambda: step(*batch(0)))
    broadcast_parameters(step.plan, 1)
    mended = error(weights(own), weights(built(mlp, 5)))
    local = LocalSGD(k_steps=9).compile(classifying(own), sgd(own.parameters()))
    early = outcome(lambda: synchronize(local.plan), TranspileError)
    local(*share(batch(0)))
    synchronize(local.plan)
    own[0].weight.stop_gradient = True
    frozen = outcome(lambda: local(*share(batch(1))), TranspileError)
    return joined, drift, mended, early, bits(weights(own)), frozen, step.plan.explain()


@scenarios.add
def given_weights():
    def summed(model):
        return lambda x, y: (
            functional.cross_entropy(model(x), y, reduction="none").mean().sqrt() ** 2
        )

    return beside_one_process(training(sgd, summed), weight=lambda x, y: x.shape[0])


@scenarios.add
def refusals():
    model, history, counts = built(mlp), [], types.SimpleNamespace(calls=0)
    loss_of, updater, before = classifying(model), sgd(model.parameters()), weights(model)
    draws = iter(range(1, 99))

    def by_numpy(x, y):
        return loss_of(x * np.median(x.numpy()), y)

    def by_chance(x, y):
        return loss_of(x * random.random(), y)

    def by_iterator(x, y):
        return loss_of(x * next(draws), y)

    def sets_a_global(x, y):
        global SMOOTHING  # noqa: PLW0603
        SMOOTHING = loss_of(x, y)
        return SMOOTHING

    def appends(x, y):
        history.append(loss_of(x, y))
        return history[-1]

    def counts_calls(x, y):
        counts.calls += 1
        return loss_of(x, y) / counts.calls

    def through_a_view(x, y):
        scaled = x * 1
        flat = scaled.reshape([-1])
        flat[flat > 99] = 0.0
        return loss_of(scaled, y)

    def later(change, rows=7):
        step = GradAllReduce().compile(classifying(own := mlp()), sgd(own.parameters()))
        step(*batch(0))
        change(own[0].weight)
        return outcome(lambda: step(*(each[:rows] for each in batch(0))), ValueError)

    class Own(optimizer.SGD):
        def step(self):
            super().step()

    found = {each.__name__: refusal(each, updater) for each in (by_numpy, by_chance, by_iterator)}
    found["sets_a_global"] = refusal(sets_a_global, updater)
    found["view"] = refusal(through_a_view, updater)
    found["late hook"] = later(lambda weight: weight.register_hook(lambda g: g.clip(-99, 99)))
    found["eager gradient"] = later(lambda weight: weight.sum().backward())
    found["no rows"] = later(lambda weight: weight.register_hook(abs).remove(), rows=0)
    found["rows"] = refusal(lambda x, _: model(x), updater)
    found["other model"] = refusal(loss_of, sgd(mlp().parameters()))
    found["own step"] = refusal(loss_of, Own(parameters=model.parameters()))
    found["threads"] = refusal(loss_of, updater, rewriter=lambda: MultiThread(threads=2))
    hook = model[0].weight.register_hook(lambda gradient: gradient * 2)
    found["hook"] = refusal(loss_of, updater)
    hook.remove()
    is_unchanged = bits(weights(model)) == bits(before)
    found |= {each.__name__: refusal(each, updater) for each in (appends, counts_calls)}
    return found, is_unchanged, [type(each).__name__ for each in history], counts.calls


def refusal_at_once():
    begin()
    return refusal(classifying(model := mlp()), sgd(model.parameters()))
