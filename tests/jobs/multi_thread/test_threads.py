"""Threads as replicas, alone and in two ranks. test_rewriters.py has their arithmetic."""

import re
from itertools import chain

import models
import numpy as np
import paddle
import pytest
from harness import scenarios_of
from plans import refusal
from training import ON_PAPER, ThreadedTraining, Training, assert_identical, error

from paddle_collective.transpiler import (
    GradAllReduce,
    MultiThread,
    Replicas,
    SingleProcessMultiThread,
    TranspileError,
    synchronize,
)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(each, id=str(each), marks=pytest.mark.xdist_group(f"threads-{each[0]}"))
        for each in (("pir", (1,)), ("pir", (1, 2)), ("2.6", (1, 1)))
    ],
)
def job(request, tmp_path_factory):
    flavour, hosts = request.param
    return scenarios_of(tmp_path_factory.mktemp("job"), "threads", hosts, paddle=flavour)


def test_every_thread_follows_a_scheduler(job):
    for threads, expected in job.of["follows_a_scheduler"]:
        assert error(threads[0], expected) <= 1e-10
        assert_identical(threads)


def test_each_thread_fetches_its_own_loss_and_the_mean_gradient(job):
    for ranks in zip(*job.of["fetches"], strict=True):
        loss, gradient = ranks[0][1]
        threads = [thread for found, _ in ranks for thread in found]
        assert len({float(own) for own, _ in threads}) == len(threads)
        assert np.mean([own for own, _ in threads]) == pytest.approx(loss, rel=1e-12)
        for _, found in threads:
            np.testing.assert_allclose(found, gradient, rtol=0, atol=1e-12)


def test_an_exception_in_one_thread_surfaces_and_releases_the_others(job):
    *others, (failures, _) = job.of["one_thread_raises"]
    for ((kind, message, seconds), later), cause in zip(
        failures, ("label", "label", "shape|k_lhs:3"), strict=True
    ):
        assert kind in ("IndexError", "ValueError")
        assert re.search(cause, message.lower())
        assert seconds < 10
        assert "abandoned" in later
    for failures, _ in others:
        for (_, message, seconds), _ in failures:
            assert "in a thread of rank 1" in message
            assert seconds < 10
    assert_identical([each for _, threads in job.of["one_thread_raises"] for each in threads])


def test_weights_set_in_one_scope_raise_until_they_are_broadcast(job):
    for message, loaded, _ in job.of["one_thread_loads_weights"]:
        assert "differs between thread 0 of rank 0 and thread 1 of rank 0" in message
        assert all((thread["linear_0.b_0"] == 1).all() for thread in loaded)
    assert_identical([each for *_, end in job.of["one_thread_loads_weights"] for each in end])


def test_synchronize_averages_the_statistics_of_all_threads(job):
    before, after = ([*chain(*ranks)] for ranks in zip(*job.of["synchronizes"], strict=True))
    mean = {name: np.mean([each[name] for each in before], axis=0) for name in before[0]}
    assert error(before[0], mean) > 1e-3
    assert error(after[0], mean) < 1e-6
    assert_identical(after)


def test_one_executor_is_sent_to_replicas(job):
    for message in chain(*job.of["uses_one_executor"]):
        assert "transpiled for 2 threads" in message
        assert "with Replicas(plan)" in message


def test_ranks_must_have_the_same_threads(job):
    first, *others = job.of["threads_differ_between_ranks"]
    assert ("threads=3" in first) if others else first is None


def test_many_small_collectives_leave_all_threads_identical(job):
    threads = [each for rank in job.of["runs_many_steps"] for each in rank]
    assert all(np.isfinite(value).all() for value in threads[0].values())
    assert_identical(threads)


def test_paddles_attributes_are_kept():
    single, multi = SingleProcessMultiThread(), MultiThread()
    assert (single.mode, single.nrings) == ("single_process_multi_thread", 1)
    assert (multi.mode, multi.trans_mode, multi.fuse_grad_size_in_num) == ("box", "all_reduce", 128)
    assert isinstance(multi, GradAllReduce)


@pytest.mark.parametrize(
    ("env", "threads"),
    [({}, 1), ({"CPU_NUM": "3"}, 3), ({"CPU_NUM": "3", "FLAGS_selected_gpus": "4,5"}, 2)],
)
def test_threads_default_to_the_selected_gpus_and_then_to_cpu_num(monkeypatch, env, threads):
    monkeypatch.delenv("CPU_NUM", raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert MultiThread().threads == SingleProcessMultiThread().threads == threads


@pytest.mark.parametrize(
    ("mode", "most", "sizes"),
    [
        ("all_reduce", 128, [1] * 6),
        ("all_reduce_xpu", 128, [1] * 6),
        ("fuse_all_reduce", 128, [6]),
        ("fuse_all_reduce", 4, [4, 2]),
    ],
)
def test_the_mode_sets_the_buckets(mode, most, sizes):
    training, rewriter = Training(), MultiThread(1, mode, threads=2)
    rewriter.fuse_grad_size_in_num = most
    assert list(map(len, rewriter.transpile(training.startup, training.main).buckets)) == sizes


@pytest.mark.parametrize(("value", "buckets"), [("1", 1), ("0", 6)])
def test_paddle_fuse_allreduce_is_honoured(monkeypatch, value, buckets):
    monkeypatch.setenv("PADDLE_FUSE_ALLREDUCE", value)
    plan = Training().transpile(rewriter=SingleProcessMultiThread, threads=2).plan
    assert len(plan.buckets) == buckets


@pytest.mark.parametrize("optimizer", ["lamb", "adamax", "everything", "merged_adam", "l1_decay"])
def test_all_gather_repeats_the_whole_update(optimizer):
    # Equal gradients, taken in two turns of half each, are two steps on half the loss.
    def linear(scale):
        def model():
            weight = models.weight_of([8], "float64")
            return (paddle.static.data("x", [-1, 8], "float64") * weight).mean() * scale

        return model

    def twice(step):
        return {"x": np.tile(models.batch(step)["x"], (2, 1))}

    training = ThreadedTraining(linear(1), optimizer, "float64")
    training.transpile(rewriter=MultiThread, threads=2, trans_mode="all_gather")
    alone = Training(linear(0.5), optimizer, "float64").start()
    with training.started():
        found = training.train(range(5), twice).parameters()
    assert error(found, alone.train(range(5), twice, runs=2).parameters()) <= 1e-10


def test_bad_options_are_refused_by_name(monkeypatch):
    for option in ({"threads": 0}, {"threads": 257}, {"trans_mode": "ring"}):
        with pytest.raises(TranspileError, match=next(iter(option))):
            MultiThread(**option)
    options = {"rewriter": MultiThread, "threads": 200}
    assert "up to 256 replicas" in refusal(Training(), trans_mode="all_gather", **options)
    assert "a rank for each device" in refusal(Training(), backend="paddle", **options)
    monkeypatch.setenv("PADDLE_LOSS_SCALE", "off")
    with pytest.raises(TranspileError, match="PADDLE_LOSS_SCALE"):
        SingleProcessMultiThread()


def test_misuse_of_replicas_is_explained():
    training = ThreadedTraining().transpile(rewriter=MultiThread, threads=2)
    with pytest.raises(RuntimeError, match="inside `with Replicas"):
        Replicas(training.plan).run([{}, {}])
    with training.started():
        for feeds in ({"x": 1, "y": 2}, [{}], None):
            with pytest.raises(ValueError, match="a list of 2 dicts"):
                training.replicas.run(feeds)
        with pytest.raises(RuntimeError, match="already has open Replicas"):
            Replicas(training.plan).__enter__()
        feeds = training.shares(models.batch(0))
        assert training.replicas.run(feeds, None) == [[], []]
    with pytest.raises(RuntimeError, match="over what they have learned"):
        training.replicas.__enter__()
    plan = Training("batch_norm").transpile(ON_PAPER, rewriter=MultiThread, threads=2).plan
    with pytest.raises(RuntimeError, match="inside `with Replicas"):
        synchronize(plan)


def test_weights_in_the_global_scope_are_not_ignored():
    loaded = Training().start()
    training = ThreadedTraining().transpile(rewriter=MultiThread, threads=2)
    with training.started(), paddle.static.scope_guard(loaded.scope):
        with pytest.raises(RuntimeError, match="do not see weights that were loaded there"):
            training.train([0])
        with paddle.static.scope_guard(training.replicas.scopes[0]):
            training.train([0])


def test_replicas_of_one_thread_train_as_one_process():
    training = ThreadedTraining("mlp", "everything").transpile(rewriter=MultiThread, threads=1)
    with training.started():
        found = training.train().parameters()
    assert error(found, Training("mlp", "everything").start().train().parameters()) < 1e-5
