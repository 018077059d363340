"""Ranks that share a batch compute what one untranspiled process computes on all of it."""

import functools

import ml_dtypes
import models
import numpy as np
import paddle
import pytest
from harness import job_marks, launch, run
from jobs.grad_all_reduce.equivalence_ranks import OWN_GRADIENTS, WHOLE_BATCH
from training import STEPS, Training, assert_identical, bits, error

TOLERANCE = {"float32": 1e-5, "float64": 1e-10}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (ranks, backend),
            id=f"{ranks}-{backend}",
            marks=job_marks(backend, (ranks, backend) != (2, "shm")),
        )
        # These jobs are slow. test_rewriters.py has three ranks, and Gloo.
        for ranks, backend in ((2, "shm"), (4, "shm"), (2, "gloo"), (3, "gloo"))
    ],
)
def trained(request, tmp_path_factory):
    ranks, backend = request.param
    return launch(ranks, tmp_path_factory.mktemp("job"), "equivalence.train_all", backend=backend)


@functools.cache
def one_process(case):
    training = case.build().start()
    start = training.parameters()
    end = training.train(batch=case.batch).parameters()
    assert error(start, end) > 1e-3, "the oracle must really train"
    return end


@functools.cache
def mean_of_own_gradients(case, ranks):
    """Untranspiled replicas give their gradients, and NumPy does the rest."""
    replicas = [Training(case.model, None, case.dtype) for _ in range(ranks)]
    pairs = []
    for rank, replica in enumerate(replicas):
        with replica.building():
            pairs.append(
                [p for p in paddle.static.append_backward(replica.loss) if p[1] is not None]
            )
        replica.start()
        replica.rank, replica.size = rank, ranks
    # Paddle keeps hyperparameters in float32.
    momentum = float(np.float32(0.9)) if case.optimizer == "momentum" else 0
    names = [parameter.name for parameter, _ in pairs[0]]
    velocity = dict.fromkeys(names, 0)
    rate = case.build().start().get("learning_rate_0")
    for step in range(STEPS):
        gradients = [
            replica.run(replica.share(case.batch(step)), [gradient for _, gradient in own])
            for replica, own in zip(replicas, pairs, strict=True)
        ]
        for name, by_rank in zip(names, zip(*gradients, strict=True), strict=True):
            velocity[name] = momentum * velocity[name] + np.mean(by_rank, axis=0)
            value = (replicas[0].get(name) - rate * velocity[name]).astype(case.dtype)
            for replica in replicas:
                replica.set(name, value)
    return names, [replica.parameters() for replica in replicas]


@pytest.mark.parametrize("case", WHOLE_BATCH, ids=str)
def test_ranks_match_one_process_on_the_whole_batch(trained, case):
    replicas = [results[str(case)] for results in trained]
    assert error(replicas[0], one_process(case)) <= TOLERANCE[case.dtype]
    assert_identical(replicas)


@pytest.mark.parametrize("case", OWN_GRADIENTS, ids=str)
def test_ranks_match_the_mean_of_their_own_gradients(trained, case):
    replicas = [results[str(case)] for results in trained]
    names, expected = mean_of_own_gradients(case, len(trained))
    # This includes each rank's own BatchNorm statistics.
    for found, wanted in zip(replicas, expected, strict=True):
        assert error(found, wanted) <= TOLERANCE[case.dtype]
    assert_identical([{name: replica[name] for name in names} for replica in replicas])


@pytest.mark.parametrize("hosts", [(1, 1, 1), (1, 2, 3), (1, 2, 1)], ids=["shm", "gloo", "both"])
def test_four_dtypes_in_one_program_are_each_averaged(tmp_path, hosts):
    results = run(tmp_path, "equivalence.average_mixed", hosts)
    seen = set()
    for index, mean in enumerate(results[0]["mean"]):
        # Paddle hands bfloat16 over as uint16.
        dtype = np.dtype(ml_dtypes.bfloat16 if mean.dtype == np.uint16 else mean.dtype)
        own = np.array([result["own"][index].view(dtype) for result in results], np.float64)
        allowed = 2 * float(ml_dtypes.finfo(dtype).eps) * np.abs(own).max()
        assert np.abs(mean.view(dtype).astype(np.float64) - own.mean(axis=0)).max() <= allowed
        assert np.abs(own[0] - own.mean(axis=0)).max() > 10 * allowed
        seen.add(dtype.name)
    assert seen == {"float16", "bfloat16", "float32", "float64"}
    assert_identical([result["parameters"] for result in results])


def test_rings_buckets_and_backend_never_change_a_bit(tmp_path):
    options = [{}, {"nrings": 1}, {"nrings": 8, "bucket_bytes": 1}, {"backend": "gloo"}]
    options.append({"backend": "gloo", "nrings": 1, "bucket_bytes": 500})
    for runs in run(tmp_path, "equivalence.with_options", (1, 1, 1), options=options):
        assert_identical(runs)


def test_hosts_of_unequal_size_match_one_process(tmp_path):
    results = run(tmp_path, "equivalence.with_options", (1, 2, 2, 2), options=[{}])
    assert error(results[0][0], Training().start().train().parameters()) <= 1e-5
    assert_identical([runs[0] for runs in results])


def test_one_rank_trains_as_if_untouched():
    training = Training()
    before = training.text()
    training.transpile({"endpoints": "127.0.0.1:6170"})
    assert training.text() == before
    untouched = Training().start().train()
    assert bits(training.start().train().parameters()) == bits(untouched.parameters())


def test_one_rank_accumulates():
    training = Training("mlp", "adam", "float64")
    training.transpile({"endpoints": "127.0.0.1:6170"}, accumulate_steps=3).start().train(runs=3)
    expected = Training("mlp", "adam", "float64").start().train()
    assert error(training.parameters(), expected.parameters()) <= 1e-10


def updates_one_by_one():
    loss = models.mlp()
    optimizer = paddle.optimizer.SGD(0.1)
    for parameter, gradient in paddle.static.append_backward(loss):
        optimizer.apply_gradients([(parameter, (gradient * 0.5).detach())])
        paddle.assign(paddle.zeros_like(gradient), gradient)
    return loss


def branches_on_a_loop_variable():
    hidden = paddle.static.data("x", [-1, 8], "float32")

    def body(turn, flag, value):
        return [turn + 1, ~flag, paddle.static.nn.cond(flag, lambda: value * 2, lambda: value + 1)]

    start = [paddle.zeros([1], "int64"), paddle.ones([1], "bool"), hidden]
    *_, hidden = paddle.static.nn.while_loop(lambda turn, *_: turn < 3, body, start)
    loss = paddle.nn.Linear(8, 8)(hidden.detach()).square().mean()
    paddle.optimizer.SGD(0.01).minimize(loss)
    return loss


@pytest.mark.parametrize("names_them", [False, True])
def test_a_gradient_that_feeds_another_is_not_accumulated_twice(names_them):
    def model():
        layer = paddle.nn.utils.weight_norm(paddle.nn.Linear(8, 8))
        return layer(paddle.static.data("x", [-1, 8], "float32")).square().mean()

    training, alone = Training(model), {"endpoints": "127.0.0.1:6170"}
    pairs = training.minimized if names_them else None
    training.transpile(alone, pairs, accumulate_steps=2).start().train(runs=2)
    assert error(training.parameters(), Training(model).start().train().parameters()) <= 1e-5


@pytest.mark.parametrize("model", [updates_one_by_one, branches_on_a_loop_variable])
def test_accumulation_keeps_the_meaning_of_unusual_programs(model):
    training = Training(model, None).transpile({"endpoints": "127.0.0.1:6170"}, accumulate_steps=2)
    expected = Training(model, None).start().train().parameters()
    assert error(training.start().train(runs=2).parameters(), expected) <= 1e-5
