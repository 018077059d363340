"""However a batch is split, the job computes what one process does on all of it."""

import pytest
from harness import job_marks, run, scenarios_of
from jobs.splits.weights_ranks import LOSSES, PLANS
from splits import assert_equals_one_process

# The Paddle, the hosts, the losses, and whether it is left to the full tests.
JOBS = {
    "2 ranks": ("pir", (1, 1), list(LOSSES), False),
    "2 x 2 hosts": ("pir", (1, 1, 2, 2), ["masked"], True),
    "2.6, 3 ranks on 2 hosts": ("2.6", (1, 2, 1), ["masked"], False),
    "3 ranks": ("pir", (1, 1, 1), list(LOSSES), True),
    "4 ranks": ("pir", (1, 1, 1, 1), list(LOSSES), True),
    "3 hosts": ("pir", (1, 2, 3), list(LOSSES), True),
    "2.6, 2 x 2 hosts": ("2.6", (1, 2, 1, 2), list(LOSSES), True),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=job_marks(f"weights {n}", each[-1])) for n, each in JOBS.items()],
)
def job(request, tmp_path_factory):
    paddle, hosts, losses, _ = JOBS[request.param]
    folder = tmp_path_factory.mktemp("job")
    return scenarios_of(folder, "weights", hosts, paddle=paddle, losses=losses)


def assert_all_plans(ranks):
    for loss, name in ranks[0]:
        print(loss, name)
        assert_equals_one_process([rank[loss, name] for rank in ranks], PLANS[name][2])


def test_every_plan_that_averages_gradients_weighs_them(job):
    assert_all_plans(job.of["plans"])


@pytest.mark.parametrize(
    "scenario",
    [
        "no_rank_has_tokens",
        "other_counts",
        "sums_without_their_weights",
        "given_weights",
        "inside_join",
        "sparse_gradients",
    ],
)
def test_each_case_equals_one_process(job, scenario):
    for ranks in zip(*job.of[scenario], strict=True):
        assert_equals_one_process(ranks)


def test_a_fleet_script_is_weighed(job):
    assert_equals_one_process(job.of["fleet_scripts"])


def test_a_weight_of_1_is_the_plain_mean_and_equal_counts_change_no_bit(job):
    for missed, (found, given) in job.of["the_plain_mean"]:
        assert missed < 1e-10
        assert found[1] == given[1]
        assert "weight       the size of the loss's mean" in found[2]
        assert "weight       1, as given" in given[2]


def test_partial_sums_resume_with_their_weights(job):
    for went_on, resumed, alone in job.of["saved_between_two_updates"]:
        assert went_on[1] == resumed[1]
        assert resumed[0] < 1e-10 and alone[0] < 1e-10


def test_a_bad_weight_raises_on_all_ranks_before_any_update(job):
    for rank in job.of["bad_weights"]:
        expected = "of rank 1 is -1,", "of rank 1 is nan,", "of rank 1 is inf,", "rank 1 it has 2"
        for (message, is_unchanged), part in zip(rank, expected, strict=True):
            assert part in message and is_unchanged


def test_unequal_counts_are_logged(job):
    assert "the batches have unequal counts" in job.log(0)


@pytest.mark.parametrize("paddle", ["pir", "2.6"])
def test_paddles_own_ops_weigh_too(tmp_path, paddle):
    ranks = run(tmp_path, "weights.on_other_backends", paddle=paddle)
    assert_all_plans([rank["paddle"] for rank in ranks])
    for case in zip(*(rank["paddle, no tokens"] for rank in ranks), strict=True):
        assert_equals_one_process(case)
    assert "the weight of rank 1 is -1," in ranks[1]["paddle, bad weight"][0]


@pytest.mark.xdist_group("gpu")
def test_a_gpu_weighs_too(tmp_path):
    assert_all_plans(run(tmp_path, "weights.on_the_simulator", env={"TMPDIR": str(tmp_path)}))
