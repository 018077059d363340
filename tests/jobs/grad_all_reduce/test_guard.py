"""Programs that are cloned, pruned or changed after `transpile()` train together, or raise."""

import numpy as np
import pytest
from harness import job_marks, run, scenarios_of
from jobs.grad_all_reduce import guard_ranks as guard
from training import Training, assert_identical, error

ALONE = "would train `linear_0.b_0` on this rank alone"


def jobs(*paddles):
    marked = [pytest.param(each, marks=job_marks(f"guard {each}", False)) for each in paddles]
    return pytest.mark.parametrize("job", marked, indirect=True)


ON_BOTH, ON_LEGACY, ON_PIR = jobs("pir", "2.6"), jobs("2.6"), jobs("pir")


def job_on(paddle, tmp_path_factory):
    job = scenarios_of(tmp_path_factory.mktemp("job"), "guard", paddle=paddle)
    [job.alone] = run(tmp_path_factory.mktemp("alone"), "guard.one_process", (1,), paddle=paddle)
    return job


@pytest.fixture(scope="module")
def job_on_pir(tmp_path_factory):
    return job_on("pir", tmp_path_factory)


@pytest.fixture(scope="module")
def job_on_2_6(tmp_path_factory):
    return job_on("2.6", tmp_path_factory)


@pytest.fixture
def job(request):
    return request.getfixturevalue(f"job_on_{request.param.replace('.', '_')}")


@ON_BOTH
def test_a_clone_from_before_transpile_raises_before_it_updates(job):
    for rank in job.of["runs_a_clone_from_before"]:
        for message, is_unchanged in rank.values():
            assert "on this rank alone" in message
            assert is_unchanged


@ON_BOTH
def test_a_clone_from_afterwards_trains_even_when_the_original_is_gone(job):
    for parameters, size in job.of["runs_a_clone_from_afterwards"]:
        assert error(parameters, job.alone["momentum"]) <= 1e-10
        assert size == 2


@ON_BOTH
def test_the_default_scope_is_guarded_although_our_startup_ops_never_ran(job):
    for message in job.of["starts_and_trains_the_originals"]:
        assert "on this rank alone" in message


@ON_BOTH
def test_an_optimizer_that_came_after_transpile_raises_before_it_updates(job):
    for rank in job.of["minimizes_too_late"]:
        for message, is_unchanged in rank.values():
            assert "late_linear_0." in message
            assert "after the last minimize()" in message
            assert is_unchanged


@ON_BOTH
def test_an_update_by_hand_is_training_too(job):
    for message, is_unchanged in job.of["updates_by_hand_in_a_clone"]:
        assert ALONE in message
        assert is_unchanged


@ON_BOTH
def test_fine_tuning_on_one_rank_raises_and_the_advised_scope_works(job):
    (message, is_unchanged), parameters = job.of["fine_tunes_on_one_rank"][0]
    assert "scope_guard(paddle.static.Scope())" in message
    assert is_unchanged
    assert error(parameters, job.alone["momentum"]) <= 1e-10


@ON_BOTH
def test_gained_variables_are_started_saved_joined_and_broadcast(job):
    (first, same_fingerprint), (second, _) = job.of["gains_variables"]
    assert same_fingerprint
    for rank in (first, second):
        np.testing.assert_allclose(rank["saved"][0], job.alone["average"], atol=1e-10)
        np.testing.assert_equal(rank["loaded"], rank["saved"])
        np.testing.assert_equal(rank["broadcast"], (1, rank["saved"][1]))
    assert first["saved"][1] != second["saved"][1]
    assert (first["saved"][1] + second["saved"][1]) / 2 == pytest.approx(job.alone["total"])
    assert first["joined"][0].tobytes() == second["joined"][0].tobytes()


@ON_BOTH
def test_an_average_that_only_one_rank_keeps_is_its_own_and_is_saved(job):
    average = job.of["gains_an_average_on_one_rank"][0]
    np.testing.assert_allclose(average, job.alone["average"], atol=1e-10)


@ON_BOTH
def test_a_checkpoint_that_lacks_a_gained_variable_loads_and_says_so(job):
    for parameters, warnings in job.of["loads_a_checkpoint_from_before_the_average"]:
        assert error(parameters, job.alone["momentum"]) <= 1e-10
        assert any("has no `average`" in each for each in warnings)


@ON_BOTH
def test_a_late_average_moves_once_an_update(job):
    for rank in job.of["averages_once_an_update"]:
        for average in rank.values():
            np.testing.assert_allclose(average, job.alone["average"], atol=1e-7)


@ON_BOTH
def test_a_late_average_on_one_rank_or_in_a_clone_moves_once_an_update_too(job):
    average = job.of["averages_once_an_update_on_one_rank_and_in_a_clone"][0]
    np.testing.assert_allclose(average, job.alone["average"], atol=1e-10)


@ON_PIR
def test_an_average_of_a_detached_weight_sees_the_update_before_it(job):
    for averages in job.of["averages_a_detached_weight"]:
        for average in averages:
            np.testing.assert_allclose(average, job.alone["average"], atol=1e-7)


@ON_BOTH
def test_gradients_that_were_accumulated_before_a_drift_are_left_out(job):
    for message, after in job.of["drifts_while_it_accumulates"]:
        assert "so they are left out of it" in message
        assert error(after, job.alone["one step"]) <= 1e-10


@ON_BOTH
def test_a_counter_that_the_loss_reads_counts_updates(job):
    for rank in job.of["counts_updates_and_not_runs"]:
        for parameters in rank.values():
            assert error(parameters, job.alone["warming up"]) <= 1e-7


@ON_BOTH
def test_late_ops_are_verified(job):
    for message, is_unchanged in job.of["writes_a_parameter_from_its_own_data"]:
        assert f"writes `{guard.WEIGHT}` from the feed" in message
        assert is_unchanged


@ON_BOTH
def test_a_plan_for_a_gpu_refuses_an_executor_on_the_cpu(job):
    for message in job.of["runs_on_the_wrong_place"]:
        assert "has chosen the backend nccl, for a device" in message


@ON_BOTH
def test_the_same_data_on_all_ranks_draws_one_warning_within_ten_steps(job):
    assert job.of["feeds_the_same_data"] == [[0, 1, 1], [0, 0, 0]]


@ON_BOTH
def test_dropped_programs_give_back_their_threads_and_files(job):
    for before, after in job.of["drops_its_programs"]:
        assert after == before


@ON_PIR
def test_a_program_trains_on_after_another_startup_program_has_replaced_its_state(job):
    expected = Training("plain", "adam", "float64").start().train().parameters()
    for rank in job.of["goes_back_to_an_older_program"]:
        for parameters in rank:
            assert error(parameters, expected) <= 1e-10


@ON_LEGACY
def test_fetching_the_optimizer_prunes_none_of_our_ops(job):
    for rank in job.of["fetches_the_optimizer"]:
        for parameters in rank.values():
            assert error(parameters, job.alone["sgd"]) <= 1e-7


@ON_LEGACY
def test_fetching_part_of_the_optimizer_raises(job):
    for rank in job.of["fetches_part_of_the_optimizer"]:
        for message in rank.values():
            assert "some of" in message or "only some" in message


@ON_LEGACY
def test_a_compiled_program_from_before_transpile_raises(job):
    for message, is_unchanged in job.of["compiles_too_early"]:
        assert "on this rank alone" in message
        assert is_unchanged


@ON_LEGACY
def test_paddles_moving_average_counts_updates_and_applies_on_one_rank(job):
    ratios = job.of["keeps_paddles_moving_average"][0]
    np.testing.assert_allclose([ratios["before"], ratios["after"]], 1, rtol=1e-4)


@ON_LEGACY
def test_quantization_trains_and_its_scales_are_statistics(job):
    first, second = job.of["quantizes"]
    for case in first:
        ranks = first[case], second[case]
        assert_identical([parameters for parameters, *_ in ranks])
        own = [scales[0] for _, _, scales, _ in ranks]
        assert own[0] != own[1]
        for _, losses, (_, synchronized), is_saved in ranks:
            assert losses[-1] < losses[0] / 2
            assert synchronized == pytest.approx(np.mean(own))
            assert is_saved
