"""Whatever a save accepts, a load resumes exactly. What it refuses, it refuses on all ranks."""

import pytest
from harness import job_marks, run, scenarios_of
from training import assert_identical


@pytest.fixture(
    scope="module",
    params=[pytest.param(p, marks=job_marks(f"saves-{p}", p != "pir")) for p in ("pir", "2.6")],
)
def job(request, tmp_path_factory):
    return scenarios_of(tmp_path_factory.mktemp("job"), "saves", paddle=request.param)


@pytest.mark.parametrize(
    "scenario",
    [
        "after_a_join_with_an_idle_rank",
        "with_replicas_that_round_differently",
        "rolled_back_to_before_the_first_run",
    ],
)
def test_a_load_gives_the_bits_of_the_job_that_saved(job, scenario):
    assert_identical([each for rank in job.of[scenario] for each in rank])


def test_a_load_drops_the_sums_of_the_update_under_way(job):
    for rank in job.of["rolled_back_in_the_middle_of_an_update"]:
        for ends in rank:
            assert_identical(ends)


def test_ranks_at_different_runs_cannot_save(job):
    for messages in job.of["after_different_numbers_of_runs"]:
        assert all("rank 0 has made 14 runs of the program and rank 1 9" in m for m in messages)


def test_replicas_that_differ_cannot_save_until_a_broadcast(job):
    for weight, state, scheduler in job.of["with_replicas_that_differ"]:
        assert "`linear_0.w_0` differs between rank 0 and rank 1" in weight
        assert "`linear_0.w_0_velocity_0` differs" in state and "broadcast_parameters" in state
        assert "schedulers of rank 0 and rank 1 differ" in scheduler


def test_state_that_training_does_not_depend_on_is_saved_for_each_rank(job):
    assert job.of["with_state_that_only_one_rank_has_moved"] == [3, 4]


def test_a_first_save_succeeds_where_a_client_has_seen_no_folder(job):
    assert job.of["on_a_client_that_remembers_missing_names"] == [[{"saved": True}] * 2] * 2


def test_paddles_own_ops_have_a_drift_check_too(job):
    messages, ends = zip(*job.of["one_rank_sets_weights_on_paddles_ops"], strict=True)
    assert all("`linear_0.w_0` differs" in message for message in messages)
    assert_identical(ends)


def test_no_step_follows_one_that_was_abandoned_on_paddles_ops(job):
    assert all("was abandoned" in each for each in job.of["catches_an_exception_on_paddles_ops"])


def test_join_does_not_drop_the_weights_of_a_rank_with_no_batches(job):
    assert all("`linear_0.w_0` differs" in each for each in job.of["an_idle_rank_has_set_weights"])


def test_a_job_of_one_rank_goes_on_after_its_first_save(tmp_path):
    assert_identical(*run(tmp_path, "saves.goes_on_alone", (1,), paddle="2.6"))
