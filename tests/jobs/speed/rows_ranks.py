"""Dense embedding gradients that travel by their rows, beside one process on the whole batch."""

import functools

import models
import numpy as np
import paddle
import xxhash
from harness import written
from paddle import nn
from paddle.static import data
from training import Scenarios, Training, bits, error, outcome

from paddle_collective.transpiler import (
    ShardedOptimizer,
    broadcast_parameters,
    join,
    load_checkpoint,
    save_checkpoint,
)

all_of = scenarios = Scenarios()

LARGE, SMALL, WIDTH = 150_000, 5_000, 8  # in float64, the first travels in two parts
STEPS = range(4)


def model(is_tied=False):
    large, small = nn.Embedding(LARGE, WIDTH, padding_idx=7), nn.Embedding(SMALL, WIDTH)
    ids, others = data("ids", [-1, -1], "int64"), data("others", [-1, 2], "int32")
    hidden = large(ids).mean(1) + large(others).sum(1) + small(ids % SMALL).mean(1)
    logits = paddle.matmul(hidden, small.weight, transpose_y=True) if is_tied else hidden
    return models.classify(nn.Linear(logits.shape[1], models.CLASSES)(logits.tanh() * 50))


def batch(step, length=5):
    """Some rows are used by all ranks, and the last by one. Step 2 fills the small table."""
    random = np.random.default_rng(step)
    ids = random.integers(LARGE, size=(24, 2000 if step == 2 else length))
    ids[:, 0], ids[-1, 1], ids[0, 1] = 7 + step, LARGE - 1, 0
    return models.batch(step, 24) | {"ids": ids, "others": random.integers(20, size=(24, 2))}


def pair(optimizer="momentum", network=model, **options):
    own = Training(network, optimizer, "float64").transpile(**options).start()
    twin = Training(network, optimizer, "float64").start()
    for name, values in own.parameters().items():
        twin.set(name, values)
    return own, twin


def compared(own, twin):
    found = own.parameters()
    return error(found, twin.parameters()), hash_of(found), own.plan.explain()


def hash_of(parameters):
    return xxhash.xxh3_64_hexdigest(b"".join(bits(parameters).values()))


@scenarios.add
def trainings():
    cases = {
        "plain": {},
        "one tensor a bucket": {"bucket_bytes": 1},
        "clipped": {"optimizer": "everything"},
        "Paddle's update": {"optimizer": "adagrad"},
        "accumulated": {"accumulate_steps": 2},
        "sharded": {"rewriter": ShardedOptimizer, "optimizer": "everything"},
        "tied": {"network": functools.partial(model, is_tied=True)},
    }
    found = {}
    for name, options in cases.items():
        own, twin = pair(**options)
        own.train(STEPS, batch, options.get("accumulate_steps", 1))
        found[name] = compared(own, twin.train(STEPS, batch))
    return found


@scenarios.add
def unequal_shares():
    own, twin = pair()
    for step in STEPS:
        mine = np.arange(24) ** 2 // 5 % own.size == own.rank
        own.run({name: rows[mine] for name, rows in batch(step).items()})
    return compared(own, twin.train(STEPS, batch))


@scenarios.add
def running_out():
    own, twin = pair()
    with join(own.plan, scope=own.scope):
        own.train(STEPS if own.rank == 1 else STEPS[:2], batch)
    twin.train(STEPS[:2], batch).rank, twin.size = 1, own.size
    return compared(own, twin.train(STEPS[2:], batch))


@scenarios.add
def resumed_between_updates():
    def started():
        return Training(model, "sgd", "float64").transpile(accumulate_steps=3).start()

    first, second = started().train(range(4), batch), started()
    save_checkpoint(first.plan, "between", scope=first.scope)
    load_checkpoint(second.plan, "between", scope=second.scope)
    return [hash_of(each.train(range(4, 9), batch).parameters()) for each in (first, second)]


@scenarios.add
def drift():
    training = Training(model, "sgd", "float64").transpile(bucket_bytes=2**30).start()
    name = "embedding_0.w_0"
    values = training.train(range(4, 9), batch).get(name)
    if training.rank == training.size - 1:
        training.set(name, values := values + 1)
    raised = outcome(lambda: training.train([0], batch))
    is_unchanged = np.array_equal(training.get(name), values)
    broadcast_parameters(training.plan, scope=training.scope)
    return raised, is_unchanged, hash_of(training.train(STEPS, batch).parameters())


@scenarios.add
def written_bytes():
    """To sockets, in a step with no full check."""
    training = Training(model, "sgd", "float64").transpile(backend="gloo").start()
    training.train(range(4, 9), batch)
    before = written()
    training.train([0], batch)
    return written() - before
