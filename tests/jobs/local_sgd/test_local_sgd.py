"""LocalSGD among loading, saving and mistakes. test_rewriters.py has its arithmetic."""

import models
import numpy as np
import oracle
import paddle
import pytest
from harness import scenarios_of
from jobs.grad_all_reduce.rewriters_ranks import OPTIMIZERS
from jobs.local_sgd.local_sgd_ranks import OUTER
from plans import refusal, x
from training import ON_PAPER, STEPS, Training, assert_identical, bits, error

from paddle_collective.transpiler import LocalSGD, TranspileError

BATCHES = [models.batch(step) for step in range(STEPS)]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.xdist_group(f"local-{name}"))
        for name in ("pir", "2.6")
    ],
)
def job(request, tmp_path_factory):
    return scenarios_of(tmp_path_factory.mktemp("job"), "local_sgd", paddle=request.param)


def test_the_first_average_measures_from_weights_loaded_after_start_up(job):
    for rank, (loaded, runs) in enumerate(job.of["all_ranks_load_weights"]):
        expected = oracle.local_sgd(loaded, "momentum", BATCHES, 2, **OUTER)[rank]
        assert max(error(found, expected) for found in runs) <= 1e-10


def test_weights_loaded_on_one_rank_raise_at_the_first_average(job):
    for message in job.of["one_rank_loads_weights"]:
        assert "step 4, `linear_0.w_0` differs between rank 0 and rank 1" in message


def test_weights_that_all_ranks_set_in_mid_run_stay_as_they_are_at_a_rate_of_0(job):
    for rank in job.of["all_ranks_set_weights_in_mid_run"]:
        for as_set, after_20_averages in rank:
            assert as_set[3, 5] == 10
            np.testing.assert_array_equal(after_20_averages, as_set)


def test_weights_that_one_rank_sets_in_mid_run_raise_on_all_and_can_be_broadcast(job):
    for rank in job.of["one_rank_sets_weights_in_mid_run"]:
        for message, value in rank:
            assert "`linear_0.w_0` differs" in message and "broadcast_parameters" in message
            assert value == 10
    for message in job.of["one_rank_goes_back_to_the_last_average"]:
        assert "has been set on only 1 of 2 ranks" in message


def test_one_value_that_one_rank_sets_is_not_averaged_in_silence(job):
    for rank in job.of["one_value_is_set_under_a_plain_average"]:
        for on_one, on_both, undone in zip(rank[::3], rank[1::3], rank[2::3], strict=True):
            assert "`linear_0.w_0` differs" in on_one
            assert on_both > 8 and abs(undone) < 2


def test_weights_that_one_rank_sets_are_not_averaged_at_the_end_of_join(job):
    for on_both, on_one in job.of["weights_are_set_inside_join"]:
        assert (on_both == 5).all()
        assert "`linear_0.w_0` has been set on only some ranks, inside join()" in on_one


def test_a_broadcast_takes_new_snapshots(job):
    for rank, (loaded, runs) in enumerate(job.of["broadcasts_in_mid_training"]):
        expected = oracle.local_sgd(loaded, "sgd", BATCHES, 2, k_steps=4, outer_lr=0.7)[rank]
        for snapshot, found, last_snapshot in runs:
            np.testing.assert_array_equal(last_snapshot, found["linear_0.w_0"])
            np.testing.assert_array_equal(snapshot, loaded["linear_0.w_0"])
            assert error(found, expected) <= 1e-10


def test_steps_between_averages_send_nothing(job):
    start, found = job.of["steps_between_averages_send_nothing"][0]
    assert error(found, oracle.local_sgd(start, "momentum", BATCHES[:4], 2, k_steps=5)[0]) <= 1e-10


def test_synchronize_averages_parameters_and_statistics_and_keeps_the_schedule(job):
    for first, second in zip(*job.of["synchronizes"], strict=True):
        own = first[0], second[0]
        assert all(bits(own[0])[name] != bits(own[1])[name] for name in own[0])
        assert error(first[1], {name: (own[0][name] + own[1][name]) / 2 for name in own[0]}) < 1e-6
        assert_identical([first[1], second[1]])
        assert not np.array_equal(first[2], second[2]), "the inner optimizer's state stays local"
        np.testing.assert_array_equal(first[3], second[3], "step 10 is still an average")


def test_files_pass_between_it_and_the_single_process_script(job):
    results = job.of["saves_and_loads_as_one_process_does"]
    assert_identical([loaded for loaded, _, _ in results])
    for _, saved, loaded_back in results:
        assert_identical([saved, loaded_back])


def test_a_scheduler_stepped_on_one_rank_raises_at_the_next_average(job):
    for message in job.of["one_rank_steps_its_scheduler"]:
        assert "step 3, `learning_rate_0` differs" in message


def test_a_caught_exception_fails_the_job(job):
    for message in job.of["catches_an_exception"]:
        assert "step 1 ended in an exception on rank 1" in message


def test_a_model_of_many_slices_is_averaged_whole(job):
    (first, own_0), (second, own_1) = job.of["averages_in_many_slices"]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, (own_0 + own_1) / 2, rtol=0, atol=2e-7)
    assert np.abs(own_0 - own_1).max() > 1e-3


def test_one_rank_still_has_its_outer_optimizer():
    training = Training("plain", OPTIMIZERS["sgd"], "float64")
    training.transpile({"endpoints": "127.0.0.1:6170"}, rewriter=LocalSGD, **OUTER).start()
    [expected] = oracle.local_sgd(training.parameters(), "sgd", BATCHES, 1, **OUTER)
    assert error(training.train().parameters(), expected) <= 1e-10


def test_explain_says_what_is_averaged_and_what_stays_local():
    text = Training("mlp", "adam").transpile(ON_PAPER, rewriter=LocalSGD, k_steps=8).plan.explain()
    assert "k_steps=8" in text
    assert "each average 6 parameters" in text
    assert "(the inner optimizer's state)" in text


def test_a_buffer_that_no_average_would_average_is_refused():
    def model():
        data = x()
        attr = paddle.ParamAttr("centre", trainable=False)
        centre = paddle.create_parameter([8], "float32", attr=attr)
        paddle.assign(0.9 * centre + 0.1 * data.mean(axis=0), centre)
        return paddle.nn.Linear(8, 8)(data - centre).square().mean()

    assert "writes `centre` from the feed `x`" in refusal(Training(model), rewriter=LocalSGD)


def test_a_program_with_no_optimizer_is_refused():
    assert "minimize(loss)" in refusal(Training("batch_norm", None), rewriter=LocalSGD)


def test_an_outer_momentum_at_every_step_warns():
    with pytest.warns(UserWarning, match="Raise k_steps"):
        LocalSGD(outer_lr=0.7, outer_momentum=0.9)


@pytest.mark.parametrize(
    "option",
    [
        *({"k_steps": value} for value in (0, 2.5, 2**31)),
        {"begin_step": -1},
        *({"outer_lr": value} for value in (0, float("nan"), None)),
        *({"outer_momentum": value} for value in (1, -0.1, "much")),
        {"compression": "fp8"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(TranspileError, match=next(iter(option))):
        LocalSGD(**option)
