"""Collectives as ops in users' own programs."""

import re

import models
import numpy as np
import paddle
import pytest
from harness import scenarios_of
from jobs.collectives.static_ranks import values
from training import ON_PAPER, Training, assert_identical, error

from paddle_collective.transpiler import SingleProcessMultiThread, TranspileError, static

pytestmark = pytest.mark.xdist_group("static")

LAYOUTS = {"pir": (1, 2, 1), "legacy": (1, 1), "2.6": (1, 1)}


@pytest.fixture(scope="module", params=LAYOUTS)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    return scenarios_of(folder, "static", LAYOUTS[request.param], paddle=request.param)


def expected(everyones, rank, collective, op):
    if op:
        reduced = getattr(np, op)(everyones.astype(float), axis=0).astype(everyones.dtype)
        return reduced if collective == "all_reduce" else np.split(reduced, len(everyones))[rank]
    return {
        "broadcast": everyones[1],
        "all_gather": everyones,
        "all_to_all": np.concatenate(np.split(everyones, len(everyones), axis=1)[rank]),
    }[collective]


def test_each_collective_matches_numpy(job):
    ranks = len(job.endpoints)
    for rank, (shapes, runs) in enumerate(job.of["every_collective"]):
        assert shapes.pop("all_gather") == (ranks, -1, 3)
        assert set(shapes.values()) == {(-1, 3)}
        for rows, results in runs.items():
            for (dtype, collective, op), found in results.items():
                everyones = np.stack([values(each, dtype, rows) for each in range(ranks)])
                wanted = expected(everyones, rank, collective, op)
                rounding = 4 * np.finfo(dtype).eps if op == "mean" else 0
                np.testing.assert_allclose(found, wanted, rtol=rounding, strict=True)


def test_an_averaged_loss_is_that_of_the_whole_batch(job):
    (start, losses, _), *_ = ranks = job.of["a_metric_in_training"]
    assert all(theirs == losses for _, theirs, _ in ranks)
    assert_identical([end for *_, end in ranks])
    alone = Training("plain", "momentum", "float64").start()
    for name, value in start.items():
        alone.set(name, value)
    wanted = [[float(alone.run(models.batch(step), [alone.loss])[0])] * 3 for step in range(20)]
    np.testing.assert_allclose(losses, wanted, rtol=1e-6)


def test_it_is_averaged_also_in_runs_that_send_no_gradient(job):
    own, averaged = np.moveaxis(job.of["a_metric_between_updates_and_meetings"], 2, 0)
    np.testing.assert_allclose(averaged, np.broadcast_to(own.mean(axis=0), own.shape))


def test_an_evaluation_program_can_share_the_startup_program(job):
    ranks = len(job.endpoints)
    assert job.of["an_evaluation_program_on_the_same_startup"] == [sum(range(ranks + 1))] * ranks


def test_saved_files_hold_no_handle(job):
    own, averaged = np.transpose(job.of["saving_leaves_the_handle_out"])
    np.testing.assert_allclose(averaged, own.mean(), rtol=1e-6)


def test_mistakes_at_run_time_raise_on_every_rank(job):
    for errors in job.of["mistakes"]:
        assert "the startup program has not run in this scope" in errors["no startup"]
        assert len(set(re.findall(r"all_gather \((\d+) x float32\)", errors["counts"]))) == 2
        assert "rank 1 has 7 rows, which cannot be split evenly" in errors["rows"]


def test_differentiating_a_maximum_is_refused_but_a_detached_value_may_scale_the_loss(job):
    for refusal, before, after in job.of["differentiating"]:
        assert "max or prod has no gradient" in refusal
        assert error(before, after) > 1e-4
    assert_identical([after for *_, after in job.of["differentiating"]])


@pytest.fixture
def training(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", ON_PAPER["endpoints"])
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    training = Training()
    with training.building():
        yield training


def in_a_branch(x):
    paddle.static.nn.cond(x.sum() > 0, lambda: static.all_reduce(x), lambda: x)


@pytest.mark.parametrize(
    ("call", "shape", "dtype", "words"),
    [
        (lambda x: static.all_reduce(x, "avg"), [2], "float32", "op must be one of"),
        (lambda x: static.all_reduce(x, "mean"), [2], "int64", "needs floats"),
        (lambda x: static.broadcast(x, 2), [2], "float32", "root must be a whole number"),
        (lambda _: static.all_gather(np.ones(2)), [2], "float32", "not ndarray"),
        (lambda _: static.all_gather(Training().loss), [2], "float32", "same program_guard"),
        (static.all_gather, [2], "complex64", "x is complex64"),
        (static.reduce_scatter, [3, 2], "float32", "3 rows"),
        (static.all_to_all, [], "float32", "needs an axis"),
        (in_a_branch, [2], "float32", "inside cond"),
    ],
)
def test_a_bad_call_is_refused_and_joins_no_job(training, call, shape, dtype, words):
    with pytest.raises(TranspileError, match=words):
        call(paddle.static.data("given", shape, dtype))
    assert "pdc_" not in "".join(training.text())


def test_with_no_launcher_the_message_says_how_to_start(training, monkeypatch):
    monkeypatch.delenv("PADDLE_TRAINER_ENDPOINTS")
    with pytest.raises(TranspileError, match="fleetrun"):
        static.all_reduce(training.loss)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "paddle"}, "could deadlock"),
        ({"rewriter": SingleProcessMultiThread, "threads": 2}, "threads"),
    ],
)
def test_plans_that_cannot_hold_one_refuse_it(training, is_first, options, words):
    steps = [lambda: static.all_reduce(training.loss), lambda: training.transpile(**options)]
    steps.pop(0 if is_first else 1)()
    before = training.text()
    with pytest.raises(TranspileError, match=words):
        steps.pop()()
    assert training.text() == before


def test_it_stands_between_fences_on_the_plans_handle(training):
    static.all_reduce(training.loss)
    names = [op.name() for op in training.transpile().main.global_block().ops]
    ours = [name.removeprefix("custom_op.pdc_") for name in names if "pdc_" in name]
    assert ours[-4:] == ["fence_", "static_all_reduce_", "fence_", "end_step_"]


@pytest.mark.parametrize("collective", [static.all_reduce, static.all_to_all])
def test_the_verifier_knows_which_results_differ_between_ranks(training, collective):
    bias = next(
        each for each in training.main.global_block().all_parameters() if each.shape == [16]
    )
    paddle.assign(collective(paddle.static.data("given", bias.shape)), bias)
    if collective is static.all_reduce:
        assert training.transpile().plan.buckets
    else:
        with pytest.raises(TranspileError, match="would drift apart"):
            training.transpile()


def test_a_gradient_that_transpile_would_average_first_is_not_gathered(training):
    static.all_gather(training.minimized[1][0][1])
    with pytest.raises(TranspileError, match="already the mean"):
        training.transpile()


def test_the_startup_program_takes_none(training):
    with (
        paddle.static.program_guard(training.startup, training.startup),
        pytest.raises(TranspileError, match="cannot stand in the startup program"),
    ):
        static.broadcast(paddle.ones([2]))


def test_it_is_not_skipped_with_an_update(training):
    bias = next(each for each in training.main.global_block().all_parameters() if each.ndim == 1)
    paddle.assign(static.all_reduce(bias, "max"), bias)
    with pytest.raises(TranspileError, match="skipped in runs that only accumulate"):
        training.transpile(accumulate_steps=2)
