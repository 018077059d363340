"""Batches that replicas share unequally, and the one process that they are held against."""

import models
import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional
from paddle.static import data
from training import ThreadedTraining, Training, bits

from paddle_collective.transpiler import plan_of

ROWS, STEPS = 24, 4
IGNORED = 3  # a label


def cuts(step, shares):
    """Where each share begins. The first step gives the last share one row."""
    random = np.random.default_rng(step)
    inner = np.sort(random.choice(np.arange(1, ROWS - 1), shares - 1, replace=False))
    inner[-1:] = ROWS - 1 if step == 0 else inner[-1:]
    return inner


def equal_cuts(_, shares):
    return np.arange(1, shares) * (ROWS // shares)


def batch(step, edges):
    """In step 1 the first share has no token, and in step 2 only that one has any."""
    feed, random = models.batch(step, ROWS), np.random.default_rng(step + 100)
    mask = random.random((ROWS, 4)) < np.linspace(0.2, 0.9, ROWS)[:, None]
    mask[0, 0] = mask[-1, 0] = True
    feed["y"][[0, -1]] = 0
    if len(edges) and step in (1, 2):
        part = slice(edges[0]) if step == 1 else slice(edges[0], None)
        mask[part], feed["y"][part] = False, IGNORED
    return feed | {"mask": mask, "target": random.normal(size=(ROWS, 4))}


def floats(name, *shape):
    return data(name, [-1, *shape], paddle.get_default_dtype())


def features(width=4):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, width))(models.x())


def token_losses(hidden=None):
    gap = (features() if hidden is None else hidden) - floats("target", 4)
    return gap * gap


def masked(hidden=None):
    mask = floats("mask", 4)
    return (token_losses(hidden) * mask).sum() / mask.sum()


def ignoring():
    labels = data("y", [-1], "int64")
    return functional.cross_entropy(features(models.CLASSES), labels, ignore_index=IGNORED)


def one_process(model, optimizer="momentum", batches=(), dtype="float64"):
    """The parameters before and after."""
    training = Training(model, optimizer, dtype).start()
    before = training.parameters()
    for feed in batches:
        training.run(feed)
    return before, training.parameters()


def shares_of(feed, edges):
    parts = {name: np.split(rows, edges) for name, rows in feed.items()}
    return [{name: each[i] for name, each in parts.items()} for i in range(len(edges) + 1)]


def miss(found, before, expected):
    """As a part of how far one process has moved."""
    moved = max(np.abs(expected[name] - before[name]).max() for name in expected)
    assert moved > 1e-4, "the oracle must really train"
    return np.max([np.abs(found[name] - expected[name]).max() for name in expected]) / moved


def compare(model, optimizer="momentum", dtype="float64", cut=cuts, whole=None, **options):
    """How far the job misses one process on the model `whole`, its bits, and its plan's text."""
    runs, threads = options.get("accumulate_steps", 1), options.get("threads", 1)
    training = (ThreadedTraining if threads > 1 else Training)(model, optimizer, dtype)
    if callable(options.get("weight")):
        options["weight"] = options["weight"]()
    replicas = training.transpile(**options).size * threads
    edges = [cut(step, replicas * runs) for step in range(STEPS)]
    batches = [batch(step, edges[step]) for step in range(STEPS)]
    own = [
        shares_of(feed, its)[run * replicas + training.rank * threads :][:threads]
        for feed, its in zip(batches, edges, strict=True)
        for run in range(runs)
    ]
    if threads > 1:
        with training.started():
            for feeds in own:
                training.replicas.run(list(map(training.typed, feeds)))
            found = training.parameters()
    else:
        training.start()
        for [feed] in own:
            training.run(feed)
        found = training.parameters()
    expected = one_process(whole or model, optimizer, batches, dtype)
    return miss(found, *expected), bits(found), training.plan.explain()


def in_fleet(training, model):
    """As `compare`, for a program that fleet has transpiled under Momentum."""
    plan = plan_of(training.main)
    training.rank = plan.rank
    edges = [cuts(step, plan.size) for step in range(STEPS)]
    batches = [batch(step, its) for step, its in enumerate(edges)]
    training.start()
    for feed, its in zip(batches, edges, strict=True):
        training.run(shares_of(feed, its)[plan.rank])
    found = training.parameters()
    return miss(found, *one_process(model, "momentum", batches)), bits(found), plan.explain()


def assert_equals_one_process(ranks, tolerance=1e-10):
    for missed, found, _ in ranks:
        assert missed < tolerance, missed
        assert found == ranks[0][1]
