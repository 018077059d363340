"""Patched scripts that call fleet in any order, or train through `paddle.Model`."""

import models
import numpy as np
import paddle
from jobs.fleet.fleet_ranks import momentum, strategy_with
from paddle import nn
from paddle.distributed import fleet
from training import Scenarios, Training, outcome, own_rank

from paddle_collective.transpiler import TranspileError, patch_fleet, plan_of

scenarios = Scenarios()


def all_of(is_oracle=False):
    """The oracle is one process with the whole batch, and none of our code."""
    if not is_oracle:
        patch_fleet()
        fleet.init(is_collective=True)
    give = (lambda optimizer, *_: optimizer) if is_oracle else fleet.distributed_optimizer
    return scenarios(give=give, size=1 if is_oracle else 2)


def built(build, size, model="plain"):
    training = Training(model, None, "float64")
    paddle.set_default_dtype("float64")
    with training.building(), paddle.utils.unique_name.guard():
        training.optimizer = build(training)
    paddle.set_default_dtype("float32")
    training.rank, training.size = own_rank(), size
    return training


def minimized(optimizer, training):
    optimizer.minimize(training.loss)
    return optimizer


@scenarios.add
def orders(give, size):
    def ignores_the_result(training):
        give(optimizer := momentum())
        optimizer.minimize(training.loss)

    def applies_gradients_itself(training):
        give(optimizer := momentum())
        optimizer.apply_gradients(optimizer.backward(training.loss))

    def halves(training):
        parameters = training.main.global_block().all_parameters()
        for optimizer, chosen in (momentum(), parameters[:2]), (momentum(), parameters[2:4]):
            yield optimizer, {"parameters": chosen}

    def two_optimizers(training):
        for optimizer, chosen in list(halves(training)):
            give(optimizer).minimize(training.loss, **chosen)

    def two_optimizers_afterwards(training):
        for optimizer, chosen in list(halves(training)):
            optimizer.minimize(training.loss, **chosen)
            give(optimizer)

    builds = {
        "minimize first": lambda training: give(minimized(momentum(), training)),
        "result ignored": ignores_the_result,
        "own apply_gradients": applies_gradients_itself,
        "two optimizers": two_optimizers,
        "two, each minimized first": two_optimizers_afterwards,
    }
    trainings = {name: built(build, size).start() for name, build in builds.items()}
    for name, is_started in ("outside the program_guard", False), ("after start-up", True):
        training = trainings[name] = built(lambda own: minimized(momentum(), own), size)
        give((training.start() if is_started else training).optimizer)
        training if is_started else training.start()
    return {name: training.train().parameters() for name, training in trainings.items()}


@scenarios.add
def two_optimizers_with_a_sparse_table(give, size):
    def model():
        model.table, model.head = nn.Embedding(models.VOCABULARY, 4, sparse=True), nn.Linear(16, 5)
        rows = model.table(paddle.static.data("tokens", [-1, 4], "int64"))
        return models.classify(model.head(rows.flatten(1)))

    def build(training):
        lazy = paddle.optimizer.Adam(0.01, lazy_mode=True)
        give(lazy).minimize(training.loss, parameters=model.table.parameters())
        give(momentum()).minimize(training.loss, parameters=model.head.parameters())

    return built(build, size, model).start().train().parameters()


@scenarios.add
def refusals(give, size):
    if size == 1:
        return None
    adam = paddle.optimizer.Adam(0.01)
    too_late = built(lambda training: minimized(adam, training), size)
    forgotten = built(lambda training: minimized(momentum(), training), size)
    forgotten.scope = paddle.static.global_scope()
    return {
        "lamb": outcome(lambda: give(adam, strategy_with(lamb=True)), TranspileError),
        "no plan": outcome(lambda: plan_of(too_late.main), TranspileError),
        "forgotten": outcome(lambda: forgotten.start().train([0])),
    }


@scenarios.add
def local_sgd_with_batch_norm(give, size):
    strategy = strategy_with(localsgd=True, localsgd_configs={"k_steps": 2, "begin_step": 0})
    training = Training("batch_norm", lambda: give(momentum(), strategy))
    training.rank, training.size = own_rank(), size
    training.start()
    return [training.train([step]).get("batch_norm2d_0.w_1") for step in range(2)]


@scenarios.add
def dgc_with_clipping(give, size):
    """All values are sent, and both ranks have the same gradients, whose norms are far above 1."""

    def model():
        weights = [models.weight_of([rows, 128], "float32") for rows in (128, 4)]
        scale = paddle.static.data("flag", [-1, 1]).mean() * 10
        return (weights[0].sum() + weights[1].sum()) * scale

    clipping = paddle.optimizer.Momentum(1.0, grad_clip=nn.ClipGradByNorm(1.0))
    strategy = strategy_with(dgc=True, dgc_configs={"rampup_begin_step": 0, "sparsity": [0.0]})
    training = Training(model, lambda: give(clipping, strategy)).start()
    before, after = training.parameters(), training.train([0]).parameters()
    return [np.linalg.norm(after[name] - before[name]) for name in sorted(before)]


class Rows(paddle.io.Dataset):
    def __init__(self, count):
        self.x = np.random.default_rng(count).normal(size=(count, 8)).astype("float32")
        self.y = self.x[:, :5].argmax(axis=1)[:, None]

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


def prepared_model(normalises=False):
    layers = [nn.Linear(8, 16), *[nn.BatchNorm1D(16)] * normalises, nn.ReLU(), nn.Linear(16, 5)]
    spec = paddle.static.InputSpec
    model = paddle.Model(
        nn.Sequential(*layers), [spec([None, 8], "float32", "x")], [spec([None, 1], "int64", "y")]
    )
    optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
    model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
    return model


def weights_of(model):
    scope = paddle.static.global_scope()
    return {p.name: np.array(scope.find_var(p.name).get_tensor()) for p in model.parameters()}


@scenarios.add
def trains_a_model(give, size):
    def fresh(seed, work, **options):
        programs = paddle.static.Program(), paddle.static.Program()
        with (
            paddle.static.program_guard(*programs),
            paddle.static.scope_guard(paddle.static.Scope()),
            paddle.utils.unique_name.guard(),
        ):
            paddle.seed(seed + 100 * own_rank())
            return work(prepared_model(**options))

    options = {"batch_size": 12 // size, "verbose": 0}

    def fit(model):
        model.fit(Rows(48), Rows(29), epochs=3, shuffle=False, **options)
        return weights_of(model)

    def first_job(model):
        found = {"weights": fit(model), "size": size if size == 1 else plan_of().size}
        found["evaluated"] = [model.evaluate(Rows(n), 6, verbose=0) for n in (1, 24, 29)]
        if size > 1:  # on PIR, Paddle's own fails
            [found["scores"]] = model.predict(Rows(29), 6, verbose=0)
        model.save("model/final")
        return found

    def second_job(model):
        model.load("model/final")
        return weights_of(model), fit(model)

    found = fresh(1, first_job)
    found["loaded"], found["resumed"] = fresh(2, second_job)
    return found, fresh(3, fit, normalises=True)


class Sentences(paddle.io.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, row):
        return np.full((row + 1, 2), row, "float32")


@scenarios.add
def predicts_for_each_token(give, size):
    """The outputs differ in shape between ranks, and their first axis is not the batch."""
    if size == 1:
        return None
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        model = paddle.Model(nn.Flatten(0, 1), [paddle.static.InputSpec([None, None, 2], name="x")])
        model.prepare()
        return model.predict(Sentences(), verbose=0)[0]


@scenarios.add
def is_not_collective(give, size):
    """Last, because fleet stays that way."""
    return outcome(fleet.init, TranspileError) if size > 1 else None
