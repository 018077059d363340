"""One rank's part in the tests of weights."""

import os
from functools import partial

import models
import numpy as np
import paddle
import splits
from jobs.checkpoints.checkpoints_ranks import load, save
from jobs.gpu import gpu_ranks as gpu
from paddle import nn
from paddle.static import data
from splits import batch, compare, cuts, floats, masked, one_process, shares_of
from training import ALONE, Scenarios, Training, bits, outcome, own_rank

from paddle_collective.transpiler import (
    MultiThread,
    OneBit,
    OneBitAdam,
    PowerSGD,
    ShardedOptimizer,
    SingleProcessMultiThread,
    distributed_optimizer,
    join,
    static,
)

LOSSES = {"mean": models.plain, "masked": masked, "ignoring": splits.ignoring}
# With the optimizer, and how close each comes. A codec is exact in its warm-up.
PLANS = {
    "plain": ("momentum", {}, 1e-10),
    "small buckets": ("adam", {"bucket_bytes": 1}, 1e-10),
    "accumulating": ("momentum", {"accumulate_steps": 2}, 1e-10),
    "sharded": ("momentum", {"rewriter": ShardedOptimizer}, 1e-10),
    "sharded sums": ("sgd", {"rewriter": ShardedOptimizer, "accumulate_steps": 3}, 1e-10),
    "threads": ("sgd", {"rewriter": SingleProcessMultiThread, "threads": 2}, 1e-10),
    "turns": ("sgd", {"rewriter": MultiThread, "trans_mode": "all_gather"}, 1e-10),
    "warm-up": ("momentum", {"compression": OneBit(100), "accumulate_steps": 2}, 1e-10),
    "frozen later": ("adam", {"rewriter": OneBitAdam, "freeze_step": 100}, 1e-10),
    "fp16": ("momentum", {"compression": "fp16"}, 2e-3),
    "fp16 threads": ("sgd", {"rewriter": MultiThread, "threads": 2, "compression": "fp16"}, 2e-3),
    "momentum first": ("momentum", {"compression": PowerSGD(16, 2)}, 1e-5),
}
ON_PADDLES_OPS = ("plain", "small buckets", "accumulating", "turns")
scenarios = Scenarios()


def all_of(losses):
    return {"plans": plans(losses, PLANS)} | scenarios()


def plans(losses, names, **options):
    return {
        (loss, name): compare(LOSSES[loss], PLANS[name][0], **PLANS[name][1], **options)
        for loss in losses
        for name in names
    }


def selected():
    """The gradient of its factor is NaN where nothing is selected."""
    losses = splits.token_losses().masked_select(floats("mask", 4) > 0)
    return losses.mean() * nn.Linear(1, 1).weight.sum().exp()


def on_other_backends():
    found = {"paddle": plans(LOSSES, ON_PADDLES_OPS, backend="paddle")}
    if paddle.__version__ >= "3":  # 2.6 raises on the mean of nothing
        found["paddle"]["selected", "plain"] = compare(selected, backend="paddle")
    found["paddle, bad weight"] = _bad_weight(-1.0, backend="paddle")
    found["paddle, no tokens"] = [_no_tokens(runs, backend="paddle") for runs in (1, 2)]
    return found


def on_the_simulator():
    gpu.simulate()
    return plans(["mean", "masked"], PLANS, backend="nccl")


def job_size():
    return len(os.environ["PADDLE_TRAINER_ENDPOINTS"].split(","))


def _against(training, model, batches, optimizer="momentum"):
    found = training.parameters()
    return splits.miss(found, *one_process(model, optimizer, batches)), bits(found), ""


def _guarded_with_decay():
    layer, mask = nn.Linear(8, 4), floats("mask", 4)
    total = (splits.token_losses(layer(models.x())) * mask).sum()
    return total / (mask.sum() + (mask.sum() == 0).astype(mask.dtype)) + _squares(layer.weight)


def _squares(tensor):
    return (tensor * tensor).sum()


def _no_tokens(runs, **options):
    training = Training(_guarded_with_decay, dtype="float64")
    training.transpile(accumulate_steps=runs, **options).start()
    feed = batch(0, []) | {"mask": np.zeros((splits.ROWS, 4))}
    for share in shares_of(feed, cuts(0, runs * training.size))[training.rank :: training.size]:
        training.run(share)
    return _against(training, _guarded_with_decay, [feed])


@scenarios.add
def no_rank_has_tokens():
    return [_no_tokens(1), _no_tokens(2), _no_tokens(2, compression=OneBit(100))]


@scenarios.add
def other_counts():
    def with_mask(combine):
        return lambda: combine(splits.token_losses(), floats("mask", 4))

    def by_recipe(mean_over_ranks):
        losses, mask = splits.token_losses(), floats("mask", 4)
        counts = mask.sum(), paddle.ones_like(mask).sum()
        tokens, values = (mean_over_ranks(each) for each in counts)
        return (losses * mask).sum() / tokens + losses.tanh().sum() / values

    recipe = partial(by_recipe, partial(static.all_reduce, op="mean"))
    return [
        compare(with_mask(lambda x, mask: (x * mask).mean() / mask.mean())),
        compare(with_mask(lambda x, mask: (x * mask / mask.sum()).sum())),
        compare(with_mask(lambda x, _: x.sum() / paddle.shape(x)[0].astype(x.dtype) + x.mean())),
        compare(recipe, whole=partial(by_recipe, lambda count: count)),
    ]


@scenarios.add
def given_weights():
    kept = []

    def hidden_count():
        mask = floats("mask", 4)
        kept.append(mask.astype("int64").sum())
        return (splits.token_losses() * mask).sum() / mask.sum().abs()

    def rows_by_rank(_, shares):
        return np.cumsum(np.arange(1, shares)) * (splits.ROWS // sum(range(shares + 1)))

    rows = np.diff([0, *rows_by_rank(0, job_size()), splits.ROWS])[own_rank()]
    return [
        compare(hidden_count, weight=lambda: kept[0]),
        compare(models.plain, cut=rows_by_rank, weight=rows),
    ]


@scenarios.add
def the_plain_mean():
    """With weight=1 on unequal shares, and with either weight on equal ones."""
    training = Training("plain", "sgd", "float64").transpile(weight=1).start()
    shares = shares_of(batch(0, []), cuts(0, training.size))
    training.run(shares[training.rank])
    alone = [one_process("plain", "sgd", [share]) for share in shares]
    mean = {name: np.mean([each[name] for _, each in alone], axis=0) for name in alone[0][0]}
    on_equal_shares = [
        compare(models.plain, "adam", "float32", splits.equal_cuts, accumulate_steps=2, weight=each)
        for each in (None, 1)
    ]
    return splits.miss(training.parameters(), alone[0][0], mean), on_equal_shares


def joined(model, runs, counts, optimizer="momentum", **options):
    """Rank r has counts[r] batches."""
    training = Training(model, optimizer, "float64").transpile(accumulate_steps=runs, **options)
    size, rank = training.start().size, training.rank
    edges = [cuts(run, size) for run in range(max(counts))]
    shares = [shares_of(batch(run, its), its) for run, its in enumerate(edges)]
    with join(training.plan, scope=training.scope):
        for run in range(counts[rank]):
            training.run(shares[run][rank])
    batches = []
    for first in range(0, max(counts), runs):
        parts = [
            shares[run][each]
            for run in range(first, first + runs)
            for each in range(size)
            if run < counts[each]
        ]
        batches.append({name: np.concatenate([each[name] for each in parts]) for name in parts[0]})
    return _against(training, model, batches, optimizer)


def embedded_tokens():
    table = nn.Embedding(models.VOCABULARY, 3, sparse=True)
    hidden = table(data("tokens", [-1, 4], "int64")).reshape([-1, 12])
    return nn.Linear(12, 4)(hidden)


def embedded():
    return masked(embedded_tokens())


@scenarios.add
def inside_join():
    counts = (4, 3, 1, 0)
    cases = [(model, runs) for model in (masked, models.plain, embedded) for runs in (1, 2)]
    return [joined(model, runs, counts, "sgd") for model, runs in cases]


@scenarios.add
def sparse_gradients():
    plans = {}, {"accumulate_steps": 2}, {"compression": OneBit(100)}
    return [compare(embedded, "sgd", **each) for each in plans]


@scenarios.add
def fleet_scripts():
    training = Training(masked, None, "float64")
    with training.building():
        distributed_optimizer(paddle.optimizer.Momentum(0.02)).minimize(training.loss)
    return splits.in_fleet(training, masked)


@scenarios.add
def saved_between_two_updates():
    """After two of three runs. It goes on in the same job, and in one of a single rank."""
    fresh = partial(Training, masked, "momentum", "float64")
    training = fresh().transpile(accumulate_steps=3).start()
    size, rank = training.size, training.rank
    feed = batch(1, edges := cuts(1, 3 * size))
    shares = shares_of(feed, edges)
    for run in range(2):
        training.run(shares[run * size + rank])
    save(training, "between")
    resumed = fresh().transpile(accumulate_steps=3).start()
    alone = fresh().transpile(ALONE, accumulate_steps=3).start()
    for each in (resumed, alone):
        load(each, "between")
    for each in (training, resumed):
        each.run(shares[2 * size + rank])
    alone.run({name: rows[edges[2 * size - 1] :] for name, rows in feed.items()})
    return [_against(each, masked, [feed]) for each in (training, resumed, alone)]


@scenarios.add
def sums_without_their_weights():
    """The update then ends as a plain mean, and the next one is weighed."""
    fresh = partial(Training, "plain", "sgd", "float64")
    training, size, rank = fresh().transpile(accumulate_steps=2).start(), job_size(), own_rank()
    shares = shares_of(batch(0, []), splits.equal_cuts(0, 2 * size))
    training.run(shares[rank])
    save(training, "unweighted")
    resumed = fresh().transpile(accumulate_steps=2, weight=rank).start()
    load(resumed, "unweighted")
    for share in (shares[size + rank], shares[rank], shares[rank]):
        resumed.run(share)
    rows = [each for times, share in enumerate(shares[:size]) for each in [share] * times]
    weighed = {name: np.concatenate([each[name] for each in rows]) for name in rows[0]}
    return [_against(resumed, "plain", [batch(0, []), weighed], "sgd")]


def _bad_weight(value, **options):
    training = Training("plain", None)
    with training.building():
        weight = data("weight", [-1], "float32")
        paddle.optimizer.SGD(0.1).minimize(training.loss)
    training.feeds["weight"] = "float32"
    before = bits(training.transpile(weight=weight, **options).start().parameters())
    feed = models.batch(0) | {"weight": np.array(value if training.rank == 1 else 1).reshape(-1)}
    return outcome(lambda: training.run(feed)), bits(training.parameters()) == before


@scenarios.add
def bad_weights():
    return [_bad_weight(each) for each in (-1.0, np.nan, np.inf, [1, 2])]
