"""Our kernels take the place of Paddle's ops, and compute the same."""

import numpy as np
import pytest
from harness import job_marks, scenarios_of


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=job_marks(f"kernels {n}", False)) for n in ("pir", "2.6")],
)
def job(request, tmp_path_factory):
    return scenarios_of(tmp_path_factory.mktemp("job"), "kernels", paddle=request.param)


def test_one_kernel_stands_for_the_optimizer_with_its_clipping_and_decay(job):
    found = dict(job.of["updates"][0])
    missed, types, explained = found.pop("adagrad")
    assert missed < 1e-12 and "adagrad" in types and "Paddle's own ops for linear_" in explained
    for missed, types, explained in found.values():
        assert missed < 1e-12 and "one fused kernel for 4 parameters" in explained
        assert "pdc_fused_update" in types
        assert not {"sgd", "momentum", "adam", "adamw", "multiply", "sign"} & set(types)


def test_clipping_by_the_global_norm_waits_for_the_last_bucket(job):
    ours = [each for each in job.of["updates"][0]["everything"][1] if each.startswith("pdc_")]
    assert ours[-3:] == ["pdc_all_reduce_wait", "pdc_fused_update", "pdc_end_step"]


def test_an_update_runs_as_soon_as_its_gradient_has_arrived(job):
    shared, local = (job.of["early_updates"][0][name] for name in ("shared", "local"))
    assert "pdc_all_reduce_wait" in shared[shared.index("pdc_fused_update") :]
    assert "tanh_grad" in local[local.index("pdc_fused_update") :]


def test_an_update_waits_for_the_last_reader_of_its_parameter(job):
    assert job.of["late_reader"][0] < 1e-12


def test_what_one_rank_fetches_is_computed_and_changes_no_bit(job):
    [(ours, paddles), first], (_, second) = job.of["fetched_on_one_rank"]
    np.testing.assert_allclose(ours, paddles, atol=1e-6)
    assert first == second


def test_one_changed_bit_raises_within_two_updates_and_no_save_takes_it(job):
    for rank in job.of["one_changed_value"]:
        for *refused, trained, saved in rank.values():
            assert all("`linear_0.w_0` differs between rank 0 and rank 1" in e for e in refused)
            assert trained is saved is None


def test_state_of_another_size_is_refused_before_any_parameter_changes(job):
    raised, is_unchanged = job.of["wrong_state"][0]
    assert "w_0` or its optimizer's state has another size" in raised and is_unchanged


def test_convolutions_equal_paddles_over_random_shapes(job):
    for *case, missed, types in (each for rank in job.of["convolutions"] for each in rank):
        assert missed < 2e-5, case
        assert types.count("pdc_convolution") == 3 and not any("conv2d" in each for each in types)


def test_gradients_of_biases_equal_paddles(job):
    errors, types = zip(*job.of["biases"][0], strict=True)
    assert max(errors) < 1e-5
    assert ["pdc_bias_sum" in each for each in types] == [True] * 5 + [False] * 2


def test_images_may_change_their_size_but_not_their_channels(job):
    missed, raised = job.of["changing_images"][0]
    assert missed < 1e-5
    assert "cannot apply a filter of float32 [4, 2, 3, 3]" in raised or "fed shape [6, 3" in raised


def test_a_transformer_with_dropout_resumes_to_the_bit(job):
    for expected, found in job.of["dropout_resumes"]:
        assert found == expected
