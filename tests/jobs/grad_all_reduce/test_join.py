"""Ranks with different numbers of batches."""

import oracle
import pytest
from harness import job_marks, scenarios_of
from jobs.grad_all_reduce.join_ranks import EPOCHS, REWRITERS, feed
from training import ALONE, ON_PAPER, Training, assert_identical, bits, error

from paddle_collective.transpiler import (
    LocalSGD,
    MultiThread,
    OneBitAdam,
    ShardedOptimizer,
    TranspileError,
    join,
    static,
)

JOBS = [("pir", (1, 1, 1), False), ("2.6", (1, 1, 2), True), ("pir", (1, 2, 3), True)]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(job, id=str(job[:2]), marks=job_marks(f"join {n}", job[2]))
        for n, job in enumerate(JOBS)
    ],
)
def job(request, tmp_path_factory):
    paddle, hosts, _ = request.param
    return scenarios_of(tmp_path_factory.mktemp("job"), "join", hosts, paddle=paddle)


@pytest.mark.parametrize("name", EPOCHS)
@pytest.mark.parametrize("rewriter", REWRITERS)
def test_the_mean_is_over_the_active_ranks_and_all_leave_alike(job, rewriter, name):
    ranks = [rank[rewriter, name] for rank in job.of["uneven_epochs"]]
    start, options = ranks[0][0], dict(REWRITERS[rewriter])
    epochs = [
        [[feed(rank, epoch, step) for step in range(count)] for rank, count in enumerate(counts)]
        for epoch, counts in enumerate(EPOCHS[name])
    ]
    if options.pop("rewriter", None):
        expected = oracle.uneven_local_sgd(start, epochs, **options)
    else:
        expected = oracle.uneven_gradients(start, epochs, options.get("accumulate_steps", 1))
    for parameters, *ends in zip(expected, *(ends for _, ends in ranks), strict=True):
        assert error(ends[0][0], parameters) < 1e-10
        assert_identical([with_state for _, with_state in ends])


def test_every_scheduler_follows_that_of_the_longest_rank(job):
    assert [steps for steps, _ in job.of["scheduler"]] == [14] * 3
    assert_identical([parameters for _, parameters in job.of["scheduler"]])


def test_sparse_rows_equal_one_process_on_the_runs_that_there_were(job):
    assert max(map(max, job.of["sparse_rows"])) < 1e-10


def test_the_drift_check_goes_on_among_the_active_ranks(job):
    first, *others = job.of["drift_after_the_first_has_left"]
    assert "left join() with RuntimeError" in first
    for message in others:
        assert (
            "`linear_0.b_0` differs between rank 1 and rank 2" in message or "left join" in message
        )
    assert any("differs between rank 1 and rank 2" in message for message in others)


def test_an_exception_in_the_loop_releases_the_ranks_that_serve(job):
    *others, own = job.of["exception_in_the_loop"]
    assert "no such sample" in own
    assert all("rank 2 left join() with KeyError" in message for message in others)


def test_a_save_that_one_rank_has_missed_fails_on_all(job):
    for message in job.of["save_after_one_has_left"]:
        assert "is in join()" in message
        assert "is in save_checkpoint()" in message


def test_joins_do_not_nest(job):
    assert all("cannot be nested" in message for message in job.of["nested"])


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"compression": "int8"}, "GradAllReduce with compression='int8'"),
        ({"rewriter": LocalSGD, "compression": "fp16"}, "LocalSGD with compression='fp16'"),
        ({"rewriter": OneBitAdam, "freeze_step": 5}, "OneBitAdam"),
        ({"rewriter": ShardedOptimizer}, "ShardedOptimizer"),
        ({"rewriter": MultiThread, "threads": 2}, "MultiThread"),
        ({"backend": "paddle"}, "the backend paddle"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(options, name):
    training = Training("plain", "adam").transpile(ON_PAPER, **options)
    with pytest.raises(TranspileError, match=f"cannot serve {name}"), join(training.plan):
        pytest.fail("the loop has begun")


def test_a_static_collective_in_the_step_is_refused(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", ON_PAPER["endpoints"])
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    training = Training("plain")
    with training.building():
        static.all_reduce(training.loss)
    with pytest.raises(TranspileError, match="static collective"), join(training.transpile().plan):
        pytest.fail("the loop has begun")


def test_it_needs_the_startup_program():
    training = Training("plain").transpile(ON_PAPER)
    with pytest.raises(RuntimeError, match="startup program has not run"), join(training.plan):
        pytest.fail("the loop has begun")


def test_one_rank_trains_as_without_it():
    training = Training("plain").transpile(ALONE).start()
    with join(training.plan):
        training.train()
    assert bits(training.parameters()) == bits(Training("plain").start().train().parameters())
