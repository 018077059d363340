"""Layers that look across the batch compute what they do in one process."""

import numpy as np
import pytest
from harness import job_marks, scenarios_of
from splits import assert_equals_one_process

JOBS = {
    "2 ranks": ("pir", (1, 1), True),
    "2 x 2 hosts": ("pir", (1, 1, 2, 2), False),
    "2.6, 3 ranks": ("2.6", (1, 1, 1), False),
    "3 ranks": ("pir", (1, 1, 1), True),
    "4 ranks": ("pir", (1, 1, 1, 1), True),
    "2.6, 2 x 2 hosts": ("2.6", (1, 2, 1, 2), True),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=job_marks(f"across {n}", each[-1])) for n, each in JOBS.items()],
)
def job(request, tmp_path_factory):
    paddle, hosts, _ = JOBS[request.param]
    return scenarios_of(tmp_path_factory.mktemp("job"), "across", hosts, paddle=paddle)


@pytest.mark.parametrize("scenario", ["batch_norm", "gathered_negatives"])
def test_parameters_and_running_statistics_equal_those_of_one_process(job, scenario):
    for name in job.of[scenario][0]:
        print(name)
        ranks = [rank[name] for rank in job.of[scenario]]
        assert_equals_one_process(ranks)
        assert "unlike one process" not in ranks[0][2]


def test_a_large_mean_loses_nothing(job):
    single, double = zip(*job.of["large_means"], strict=True)
    assert_equals_one_process(single, 1e-5)
    assert_equals_one_process(double, 1e-10)


def test_fleets_strategy_synchronises_batch_norm(job):
    assert_equals_one_process(job.of["by_fleet"])


def test_statistics_that_were_saved_apart_come_together_and_serve_inference(job):
    for missed, found in job.of["inference_and_checkpoints"]:
        assert missed < 1e-12
        assert found == job.of["inference_and_checkpoints"][0][1]


def test_gradients_are_those_of_the_sum_of_all_ranks_losses(job):
    ranks = job.of["gradients"]
    size = len(ranks)
    expected = {
        "sum": lambda factors, _: factors.sum(0),
        "mean": lambda factors, _: factors.mean(0),
        "broadcast": lambda factors, rank: factors.sum(0) * (rank == 1),
        "gather": lambda factors, rank: factors.sum(0)[rank],
        "scatter": lambda factors, _: np.concatenate(factors),
        "scatter mean": lambda factors, _: np.concatenate(factors) / size,
        "all to all": lambda factors, rank: factors[:, rank],
    }
    for name, gradient in expected.items():
        factors = np.array([rank[name][0] for rank in ranks])
        for number, rank in enumerate(ranks):
            for found in rank[name][1:]:
                np.testing.assert_allclose(found, gradient(factors, number), 1e-13, err_msg=name)


def test_a_maximum_has_no_gradient(job):
    for message in job.of["no_gradient_of_a_maximum"]:
        assert "max or prod has no gradient" in message and "static.all_gather(x)" in message
