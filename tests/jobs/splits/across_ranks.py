"""One rank's part in the tests of layers that look across replicas."""

from functools import partial

import numpy as np
import paddle
import splits
from jobs.checkpoints.checkpoints_ranks import load, save
from jobs.splits.weights_ranks import embedded_tokens, job_size, joined
from paddle import distributed, nn
from paddle.distributed import fleet
from paddle.static import data
from splits import compare, equal_cuts, features, floats, masked
from training import Scenarios, Training, bits, outcome, own_rank

from paddle_collective.transpiler import (
    OneBit,
    ShardedOptimizer,
    distributed_optimizer,
    patch_fleet,
    static,
)
from paddle_collective.transpiler.ir import adapter_for

# The shape in which each takes an image, and its layout.
NORMS = {
    "NC": (nn.BatchNorm1D, [72]),
    "NCL": (nn.BatchNorm1D, [2, 36]),
    "NLC": (nn.BatchNorm1D, [24, 3]),
    "NCHW": (nn.BatchNorm2D, [2, 6, 6]),
    "NHWC": (nn.BatchNorm2D, [6, 4, 3]),
    "NCDHW": (nn.BatchNorm3D, [3, 2, 3, 4]),
    "NDHWC": (nn.BatchNorm3D, [2, 3, 3, 4]),
}
AVERAGE = 4  # as a ReduceOp
scenarios = Scenarios()
synchronised = partial(compare, sync_batch_norm=True)


def all_of():
    return scenarios()


def normalised(layout="NCHW", offset=0, **options):
    """Two of them, of which the first needs no gradient for its input."""
    kind, shape = NORMS[layout]
    channels = shape[-1 if layout.endswith("C") else 0]
    first, second = (kind(channels, data_format=layout, **options) for _ in range(2))
    hidden = first(floats("image", 2, 6, 6).reshape([-1, *shape]) + offset).reshape([-1, 72])
    hidden = second(nn.Linear(72, 72)(hidden).reshape([-1, *shape]) + offset)
    return nn.Linear(72, 4)(hidden.reshape([-1, 72]).tanh())


def with_norms(*arguments, **options):
    return splits.token_losses(normalised(*arguments, **options)).mean()


def masked_norms():
    return masked(normalised())


def uncertain_norms():
    """Where a rank has no token, the factor's gradient is 0 times NaN."""
    doubt = nn.Linear(1, 1).weight.sum()
    return masked_norms() * (-doubt).exp() + doubt


@scenarios.add
def batch_norm():
    found = {layout: synchronised(partial(with_norms, layout)) for layout in NORMS}
    if paddle.__version__ >= "3":  # 2.6 has no gradient for it
        found["no scale"] = synchronised(partial(with_norms, weight_attr=False, bias_attr=False))
    found["frozen"] = synchronised(partial(with_norms, use_global_stats=True))
    found["masked"] = synchronised(masked_norms)
    found["a learned factor"] = synchronised(uncertain_norms)
    found["sharded"] = synchronised(masked_norms, "sgd", rewriter=ShardedOptimizer)
    found["sparse"] = synchronised(lambda: masked(normalised() + embedded_tokens()), "sgd")
    found["codec"] = synchronised(masked_norms, compression=OneBit(100))
    found["join"] = joined(masked_norms, 1, (4, 3, 1, 0), sync_batch_norm=True)

    def used_twice():
        norm = nn.BatchNorm1D(4)
        return splits.token_losses(norm(norm(features()).tanh())).mean()

    return found | {"used twice": synchronised(used_twice)}


@scenarios.add
def large_means():
    """Squares that are summed as they are would lose the whole variance."""
    cases = ("float32", 1e3), ("float64", 1e7)
    return [synchronised(partial(with_norms, offset=mean), dtype=dtype) for dtype, mean in cases]


@scenarios.add
def by_fleet():
    training, strategy = Training(with_norms, None, "float64"), fleet.DistributedStrategy()
    strategy.sync_batch_norm = True
    with training.building():
        distributed_optimizer(paddle.optimizer.Momentum(0.02), strategy).minimize(training.loss)
    return splits.in_fleet(training, with_norms)


@scenarios.add
def inference_and_checkpoints():
    """What is made from the program uses the running statistics, on one rank alone."""
    kept = []

    def model():
        kept.append(normalised())
        return splits.token_losses(kept[-1]).mean()

    feed = splits.batch(0, [])
    own = splits.shares_of(feed, splits.cuts(0, job_size()))[own_rank()]
    apart = Training(model, dtype="float64").transpile().start()
    apart.run(own)
    save(apart, "apart")
    training = Training(model, dtype="float64").transpile(sync_batch_norm=True).start()
    load(training, "apart")
    training.run(own)
    path = f"inference-{own_rank()}"
    feeds = adapter_for(training.main).feeds(training.main)
    with paddle.static.scope_guard(training.scope):
        paddle.static.save_inference_model(
            path, [feeds["image"]], [kept[-1]], training.exe, program=training.main
        )
    with paddle.static.scope_guard(paddle.static.Scope()):
        program, _, fetches = paddle.static.load_inference_model(path, training.exe)
        [scores] = training.exe.run(program, {"image": feed["image"]}, fetches)
    twin = Training(partial(model_for_inference, kept), None, "float64").start()
    for name, values in training.parameters().items():
        twin.set(name, values)
    return np.abs(scores - twin.run(feed, [kept[-1]])[0]).max(), bits(training.parameters())


def model_for_inference(kept):
    kept.append(normalised(use_global_stats=True))
    return splits.token_losses(kept[-1]).mean()


def _gathered(rows, width):
    return static.all_gather(rows).reshape([-1, width])


def _unchanged(rows, _):
    return rows


def contrastive(gather, normalise=False):
    """Each token's query is to find its own row's key among all rows' keys."""
    keys = nn.Linear(72, 3)(floats("image", 2, 6, 6).reshape([-1, 72]))
    keys = nn.BatchNorm1D(3)(keys) if normalise else keys
    queries, mask = nn.Linear(3, 3)(floats("sequence", 4, 3)), floats("mask", 4)
    scores = paddle.matmul(queries, gather(keys, 3), transpose_y=True)
    losses = scores.exp().sum(-1).log() - (queries * keys.unsqueeze(1)).sum(-1)
    return (losses * mask).sum() / mask.sum()


def _by_fleet(rows, width):
    parts = []
    distributed.all_gather(parts, rows)
    return paddle.concat(parts)


def centred(mean_over_ranks):
    hidden = features().tanh()
    centre = mean_over_ranks(hidden.mean(axis=0))
    return masked(hidden - centre)


def _in_place(centre):
    distributed.all_reduce(centre, AVERAGE)
    return centre


@scenarios.add
def gathered_negatives():
    def together(gather, normalise=False, **options):
        model, whole = (partial(contrastive, each, normalise) for each in (gather, _unchanged))
        return compare(model, cut=equal_cuts, whole=whole, sync_batch_norm=normalise, **options)

    def centred_by(mean):
        whole = partial(centred, lambda centre: centre)
        return compare(partial(centred, mean), cut=equal_cuts, whole=whole)

    def of_a_scalar(add_up):
        return add_up(splits.token_losses().sum()).log()

    found = {
        "a scalar": compare(
            partial(of_a_scalar, static.all_reduce), whole=partial(of_a_scalar, lambda x: x)
        ),
        "plain": together(_gathered),
        "with BatchNorm": together(_gathered, True),
        "sharded": together(_gathered, True, rewriter=ShardedOptimizer),
        "centred": centred_by(lambda centre: static.all_reduce(centre, "mean")),
    }
    patch_fleet()
    return found | {"fleet's": together(_by_fleet), "in place": centred_by(_in_place)}


COLLECTIVES = {
    "sum": static.all_reduce,
    "mean": lambda x: static.all_reduce(x, "mean"),
    "broadcast": lambda x: static.broadcast(x, root=1),
    "gather": static.all_gather,
    "scatter": static.reduce_scatter,
    "scatter mean": lambda x: static.reduce_scatter(x, "mean"),
    "all to all": static.all_to_all,
}


@scenarios.add
def gradients():
    """Of all collectives in one program, with no transpile(). Rank r's loss is <result, c_r>."""
    main, startup, random = paddle.static.Program(), paddle.static.Program(), np.random.default_rng
    size, feed, inputs, loss = job_size(), {}, [], 0
    with paddle.static.program_guard(main, startup):
        for number, collective in enumerate(COLLECTIVES.values()):
            inputs.append(data(f"x{number}", [size, 2], "float64"))
            inputs[-1].stop_gradient = False
            result = collective(inputs[-1])
            loss += (result * data(f"c{number}", result.shape, "float64")).sum()
            feed[f"x{number}"] = np.zeros((size, 2))
            feed[f"c{number}"] = random([own_rank(), number]).normal(size=result.shape)
        found = paddle.static.gradients(loss, inputs)
    exe, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    exe.run(startup, scope=scope)
    runs = [exe.run(main, feed, found, scope=scope) for _ in range(30)]
    factors = [feed[f"c{number}"] for number in range(len(COLLECTIVES))]
    return dict(zip(COLLECTIVES, zip(factors, *runs, strict=True), strict=True))


@scenarios.add
def no_gradient_of_a_maximum():
    def model():
        return static.all_reduce(features().mean(), "max")

    return outcome(lambda: Training(model), Exception)
