"""Codecs among faults, odd models and restarts. test_codecs.py has their arithmetic."""

import functools

import numpy as np
import pytest
from harness import job_marks, scenarios_of
from ml_dtypes import bfloat16
from training import assert_identical, error

PIR, OLD = (
    pytest.param(p, marks=job_marks(f"codec-scenarios-{p}", p != "pir")) for p in ("pir", "2.6")
)


def on(*paddles):
    return pytest.mark.parametrize("job", paddles, indirect=True, scope="module")


@pytest.fixture(scope="module")
def job(request, job_on):
    return job_on(request.param)


@pytest.fixture(scope="module")
def job_on(tmp_path_factory):
    @functools.cache
    def run(paddle):
        return scenarios_of(tmp_path_factory.mktemp("job"), "codec_scenarios", paddle=paddle)

    return run


def same_bits(*lists):
    return len({b"".join(each.tobytes() for each in arrays) for arrays in lists}) == 1


@on(PIR, OLD)
def test_fp16_loses_neither_40000_nor_a_ten_millionth(job):
    for gradients in job.of["fp16_keeps_large_and_small"]:
        small, large = sorted(gradients, key=np.max)
        np.testing.assert_allclose(large, 40000, rtol=1e-3)
        np.testing.assert_allclose(small, 1e-7, rtol=1e-3)


@on(PIR, OLD)
def test_one_ranks_infinite_gradient_reaches_all_and_changes_no_residual(job):
    for rank in job.of["one_infinite_gradient"]:
        for case, (before, after, weight) in rank.items():
            assert before.any() and same_bits([before], [after]), case
            assert np.isnan(weight.flat[0]), case


@on(PIR, OLD)
def test_the_scopes_variables_are_all_that_a_run_needs_to_go_on(job):
    for rank in job.of["all_state_is_in_the_scope"]:
        for case, ends in rank.items():
            assert same_bits(*ends), case


@on(PIR, OLD)
def test_the_warm_up_has_the_result_of_no_codec_and_ends_on_time(job):
    for rank in job.of["warm_up_is_plain_averaging"]:
        for last_warm, first_compressed in rank:
            assert error(*last_warm) < 1e-14  # where our op takes over later, Paddle's update first
            assert error(*first_compressed) > 1e-9


@on(PIR)
def test_empty_frozen_and_tied_parameters_and_control_flow_learn(job):
    first, second = job.of["odd_models"]
    for run, (start, end, parameters) in first.items():
        assert end + second[run][1] < start + second[run][0], run
        assert_identical([parameters, second[run][2]])


@on(PIR)
def test_gradients_of_every_float_type_are_compressed(job):
    first, second = job.of["all_four_dtypes"]
    assert same_bits(first[0], second[0])
    for pair in zip(*first, strict=True):
        # Paddle gives bfloat16 as its bits.
        found, exact = (each.view(bfloat16) if each.dtype == "uint16" else each for each in pair)
        gap = np.abs(found.astype(float) - exact.astype(float)).max()
        assert 0 < gap < 0.02 * np.abs(exact.astype(float)).max()


@on(PIR, OLD)
def test_our_update_follows_the_scheduler_and_each_parameters_rate(job):
    for plain, slow in job.of["each_parameter_follows_its_own_rate"]:
        np.testing.assert_allclose(plain, 1 + 0.5 * 1.5, rtol=1e-6)
        np.testing.assert_allclose(slow, plain / 4, rtol=1e-6)


@on(PIR, OLD)
def test_a_gradient_cannot_be_fetched_where_no_mean_exists(job):
    for *own_updates, int8 in job.of["fetched_gradients"]:
        assert all("fetch_list[1] is a gradient" in each for each in own_updates)
        assert int8 is None


@on(OLD)
def test_sparse_gradients_are_not_compressed(job):
    assert same_bits(*([table] for rank in job.of["sparse_rows_go_as_they_are"] for table in rank))


@on(OLD)
def test_loss_scaling_skips_a_step_on_all_ranks_and_then_goes_on(job):
    for ranks in zip(*job.of["loss_scaling_skips_everywhere"], strict=True):
        for before, skipped, after in ranks:
            assert same_bits([*before[0], before[1]], [*skipped[0], skipped[1]])
            assert (before[2], skipped[2]) == (64, 32)
            assert np.isfinite(after[0][0]).all() and not same_bits(after[0], skipped[0])
        assert same_bits(*(moments[-1][0] for moments in ranks))


@on(OLD)
def test_what_only_a_legacy_program_can_ask_for_is_refused_by_name(job):
    sparse, accumulating, half = job.of["refusals"][0]
    assert "OneBitAdam cannot send the sparse gradient of `embedding_" in sparse
    assert "with accumulate_steps, `momentum` would have to skip `embedding_" in accumulating
    assert "is in float16[5], not in float32 or float64" in half
