"""Our kernels in the executor's copy of a program, beside Paddle's in an untranspiled twin."""

import contextlib
import functools

import models
import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.static import data
from training import ALONE, Scenarios, Training, bits, error, outcome

from paddle_collective.transpiler import (
    LocalSGD,
    broadcast_parameters,
    load_checkpoint,
    save_checkpoint,
)
from paddle_collective.transpiler.ir import adapter_for
from paddle_collective.transpiler.runtime import guard

all_of = scenarios = Scenarios()


@contextlib.contextmanager
def compiled_ops():
    """Fills a list with the types of the ops in the last copy that was given our kernels."""
    types, ours = [], guard.use_kernels

    def spy(kernels, copy, *rest):
        ours(kernels, copy, *rest)
        types[:] = [op.type for op in adapter_for(copy).read(copy).ops]

    guard.use_kernels = spy
    try:
        yield types
    finally:
        guard.use_kernels = ours


def beside_paddle(model, optimizer, dtype="float64", **options):
    own = Training(model, optimizer, dtype).transpile(**options).start()
    twin = Training(model, optimizer, dtype).start()
    for name, values in own.parameters().items():
        twin.set(name, values)
    return own, twin


@scenarios.add
def updates():
    found = {}
    for name in ("sgd", "nesterov", "adamw", "l1_decay", "everything", "adagrad"):
        own, twin = beside_paddle("plain", name, bucket_bytes=1)
        with compiled_ops() as types:
            own.train()
        found[name] = error(own.parameters(), twin.train().parameters()), types, own.plan.explain()
    return found


@scenarios.add
def early_updates():
    def wide():
        return models.mlp(hidden=20000)

    found = {}
    for name, options in {"shared": {"bucket_bytes": 1}, "local": {"rewriter": LocalSGD}}.items():
        with compiled_ops() as found[name]:
            Training(wide, "sgd").transpile(**options).start().train(range(1))
    return found


@scenarios.add
def late_reader():
    """The backward pass reads a view of the weight long after that weight's gradient is ready."""

    def by_reshape(hidden, weight):
        view = weight.reshape([400, 400])
        view.stop_gradient = True
        return paddle.matmul(hidden, view)

    def by_einsum(hidden, weight):
        return paddle.einsum("bi,ij->bj", hidden, weight.detach())

    def model(multiply):
        weight = models.weight_of([400, 400], "float64")
        hidden = multiply(nn.Linear(8, 400)(models.x()), weight).tanh()
        return models.classify(paddle.matmul(hidden.tanh(), weight)[:, : models.CLASSES])

    builds = (functools.partial(model, each) for each in (by_reshape, by_einsum))
    pairs = (beside_paddle(each, "sgd", where=ALONE) for each in builds)
    return max(error(own.train().parameters(), twin.train().parameters()) for own, twin in pairs)


@scenarios.add
def fetched_on_one_rank():
    """That rank keeps Paddle's clipping and decay, and the others fold them into the kernel."""
    own, twin = beside_paddle("plain", "everything", "float32")
    given = []
    for training in (own, twin):
        graph = adapter_for(training.main).read(training.main)
        [(_, var)] = next(op for op in graph.ops if op.updates).updates
        block = training.main.global_block()
        is_pir = isinstance(var.address, tuple)
        value = block.ops[var.address[0]].result(var.address[1]) if is_pir else var.address
        for step in range(3):  # the rate is not 0, and no full check follows the last
            fetched = training.run(training.share(models.batch(step)), [value] * (own.rank == 0))
        given += fetched
    return given, bits(own.parameters())


def nudge(training, name="linear_0.w_0"):
    """By one bit of one value, which no sample covers."""
    values = training.get(name)
    values.flat[37] = np.nextafter(values.flat[37], np.float32(9))
    training.set(name, values)


@scenarios.add
def one_changed_value():
    found = {}
    for before in (3, 4, 9):  # a full check comes before update 4, but not before 5, 6, 10 and 11
        training = Training("mlp", "sgd").transpile().start().train(range(before))
        if training.rank == 1:
            nudge(training)
        save = functools.partial(save_checkpoint, training.plan, f"n{before}", scope=training.scope)
        early, train = outcome(save), functools.partial(training.train, range(2))
        raised, late = outcome(train), outcome(save)
        broadcast_parameters(training.plan, scope=training.scope)
        nudge(training)  # on all ranks alike
        found[before] = early, raised, late, outcome(training.train), outcome(save)
    return found


@scenarios.add
def wrong_state():
    training = Training("plain", "momentum").transpile(ALONE).start().train(range(1))
    before = bits(training.parameters())
    velocity = next(name for name in training.plan.spec.state.types if "w_0_velocity" in name)
    training.set(velocity, np.zeros(3, "float32"))
    return outcome(training.train), before == bits(training.parameters())


def _beside_paddles_gradients(build, shapes, random):
    """The largest error in the result and in the gradient of each operand."""

    def model():
        operands = [models.weight_of(shape, "float32") for shape in shapes]
        model.result = build(*operands)
        return (model.result.sin() * data("scale", [1])).sum()

    found, values = [], [random.normal(size=shape).astype("float32") / 2 for shape in shapes]
    with compiled_ops() as types:
        for is_ours in (False, True):
            training = Training(model, "sgd")
            (training.transpile(ALONE) if is_ours else training).start()
            pairs = training.minimized[1]
            for name, each in zip(sorted(training.parameters()), values, strict=True):
                training.set(name, each)
            fetched = [model.result, *(gradient for _, gradient in pairs)]
            found.append(training.run({"scale": np.ones(1)}, fetched))
    assert [each.shape for each in found[0]] == [each.shape for each in found[1]]
    return max(error({0: ours}, {0: theirs}) for theirs, ours in zip(*found, strict=True)), types


@scenarios.add
def convolutions():
    random, found = np.random.default_rng(Training().transpile().rank), []
    for _ in range(30):
        groups, inputs, outputs = random.choice([1, 1, 2, 16]), *random.choice([1, 3, 8, 17], 2)
        kernel, stride, dilation = (random.integers(1, high, 2).tolist() for high in (5, 4, 3))
        pads = random.integers(3, size=4).tolist()
        padding = ("SAME", "VALID", pads, pads[:2], pads[0])[random.integers(5)]
        layout, sizes = str(random.choice(["NCHW", "NHWC"])), random.integers(7, 14, 2).tolist()
        channels = [int(groups * inputs)]
        shape = [
            int(random.integers(1, 4)),
            *(channels + sizes if layout == "NCHW" else sizes + channels),
        ]
        options = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": int(groups),
        }
        convolve = functools.partial(functional.conv2d, **options, data_format=layout)
        shapes = shape, [int(groups * outputs), int(inputs), *kernel]
        found.append((shapes, options, *_beside_paddles_gradients(convolve, shapes, random)))
    shapes, overhanging = (
        ([2, 3, 2, 2], [4, 3, 3, 3]),
        functools.partial(functional.conv2d, stride=2),
    )
    found.append((shapes, *_beside_paddles_gradients(overhanging, shapes, random)))
    return found


@scenarios.add
def biases():
    random = np.random.default_rng(0)
    cases = ([5, 130], [130]), ([2, 3, 128], [128]), ([2, 129, 5, 7], [1, 129, 1, 1])
    cases += ([3, 128, 2], [128, 1]), ([128], [128]), ([128, 1], [128]), ([4, 128], [4, 128])
    return [_beside_paddles_gradients(paddle.add, each, random) for each in cases]


@scenarios.add
def changing_images():
    def model():
        layers = nn.Conv2D(2, 4, 3, stride=2, padding="SAME"), nn.Conv2D(4, models.CLASSES, 1)
        return models.classify(nn.Sequential(*layers)(data("image", [-1, 2, -1, -1])).mean([2, 3]))

    def batch(step, channels=2):
        image = np.random.default_rng(step).normal(size=(6 + step % 2 * 6, channels, 3 + step, 9))
        return models.batch(step, len(image)) | {"image": image}

    own, twin = beside_paddle(model, "sgd", "float32", where=ALONE)
    missed = error(own.train(batch=batch).parameters(), twin.train(batch=batch).parameters())
    return missed, outcome(lambda: own.run(batch(0, channels=3)), Exception)


@scenarios.add
def dropout_resumes():
    def model():
        layers = nn.Transformer(8, 2, 2, 2, 16, dropout=0.3)
        source, target = (nn.Linear(3, 8)(data(n, [-1, 4, 3])) for n in ("sequence", "target"))
        return models.classify(layers(source, target)[:, 0, : models.CLASSES])

    def batch(step):
        return models.batch(step) | {"target": models.batch(99 + step)["sequence"]}

    first = Training(model, "adam").transpile().start().train(range(3), batch)
    save_checkpoint(first.plan, "dropout", scope=first.scope)
    expected = bits(first.train(range(3, 12), batch).parameters())
    second = Training(model, "adam", seed=5).transpile().start()
    load_checkpoint(second.plan, "dropout", scope=second.scope)
    return expected, bits(second.train(range(3, 12), batch).parameters())
