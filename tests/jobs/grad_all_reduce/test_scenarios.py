"""What users do around the training loop: loading, saving, evaluating, and getting it wrong."""

import json
import subprocess
import sys

import models
import numpy as np
import pytest
from harness import scenarios_of
from jobs.grad_all_reduce import scenarios_ranks as scenarios
from training import Training, assert_identical, bits, error

pytestmark = pytest.mark.xdist_group("shm")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A single process: the file that it saved after ten steps, and its parameters after twenty."""
    saved = str(tmp_path_factory.mktemp("alone") / "halfway")
    training = Training("mlp", "adam", "float64", seed=9).start().train(range(10))
    training.save(saved)
    return saved, training.train(range(10, 20)).parameters()


@pytest.fixture(scope="module", params=["shm", "gloo"])
def job(request, tmp_path_factory, alone):
    folder = tmp_path_factory.mktemp("job")
    return scenarios_of(folder, "scenarios", backend=request.param, saved=alone[0])


def test_every_run_of_the_startup_program_gives_all_ranks_rank_0s_values(job):
    (own_0, _, snapshots_0), (own_1, _, snapshots_1) = job.of["startup_runs_at_any_time"]
    assert bits(own_0) != bits(own_1)
    for snapshot in snapshots_0 + snapshots_1:
        assert bits(snapshot) == bits(own_0)


def test_a_step_before_the_startup_program_says_so(job):
    for _, message, _ in job.of["startup_runs_at_any_time"]:
        assert "startup program has not run in this scope since transpile()" in message


def test_save_on_rank_0_and_load_on_all_resumes_to_the_bit(job):
    assert_identical([parameters for rank in job.of["resumes"] for parameters in rank])


def test_a_file_of_the_single_process_script_loads(job, alone):
    for parameters in job.of["loads_an_untranspiled_file"]:
        assert error(parameters, alone[1]) <= 1e-10


def test_weights_loaded_on_one_rank_raise_until_they_are_broadcast(job, alone):
    for messages, parameters in job.of["one_rank_loads"]:
        for message in messages:
            assert "before step 1, `linear_0.b_0` differs between rank 0 and rank 1" in message
            assert "broadcast_parameters" in message
        assert error(parameters, alone[1]) <= 1e-10


def test_one_changed_value_is_found_within_two_updates(job):
    for message in job.of["one_value_changes_late"]:
        assert f"before step 112, `{scenarios.WEIGHT}` differs" in message


def test_a_changed_tensor_or_rate_raises_at_the_next_update_and_a_broadcast_mends_it(job):
    for rank in job.of["one_tensor_changes_late"]:
        for name, step in (scenarios.WEIGHT, 10), ("learning_rate_0", 10), ("linear_0.w_0", 10):
            message, is_unchanged, (mended, undisturbed) = rank[name]
            assert f"before step {step}, `{name}` differs between rank 0 and rank 1" in message
            assert is_unchanged
            assert bits(mended) == bits(undisturbed)
        assert "before step 20, `linear_0.b_0` differs" in rank["linear_0.b_0"][0]
        assert rank["linear_0.b_0"][1]
        assert f"before step 11, `{scenarios.WEIGHT}`" in rank[f"{scenarios.WEIGHT}_velocity_0"][0]


def test_a_scheduler_stepped_on_one_rank_raises_on_all(job):
    for message in job.of["one_rank_steps_its_scheduler"]:
        assert "`learning_rate_0` differs" in message


def test_a_difference_in_rounding_is_mended_with_one_warning(job):
    assert_identical(job.of["rounding_differs"])
    assert job.log(0).count("by rounding alone") == 1


def test_a_fetched_gradient_is_always_the_mean(job):
    training = Training("mlp", "global_clip", "float64").start()
    gradients = [gradient for _, gradient in training.minimized[1]]
    for step, ranks in enumerate(zip(*job.of["fetches_gradients"], strict=True)):
        expected = training.run(models.batch(step), gradients)
        for fetched in ranks:
            for found, wanted in zip(fetched, expected, strict=False):
                np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-10)


def test_the_mean_does_not_show_in_a_tensor_that_shares_the_gradients_memory(job):
    rows = models.batch(0)["x"]
    for share, (own, mean) in zip(np.split(rows, 2), job.of["gradient_shares_memory"], strict=True):
        np.testing.assert_allclose(own, share.mean(axis=0), atol=1e-6)
        np.testing.assert_allclose(mean, rows.mean(axis=0), atol=1e-6)


def test_programs_loaded_from_files_can_be_transpiled(job):
    expected = Training().start().train().parameters()
    assert error(job.of["loads_the_programs_from_files"][1], expected) <= 1e-5


def test_an_exception_after_the_last_transfer_fails_the_next_step_too(job):
    for message in job.of["catches_an_exception_among_the_updates"]:
        assert "step 1 ended in an exception on rank 1" in message


def test_rank_0_alone_runs_a_later_program_on_the_same_startup_program(job):
    training = Training().start().train(range(10))
    [expected] = training.run(models.batch(99), [training.loss])
    (value, first), (_, second) = job.of["evaluates_on_rank_0"]
    assert value == pytest.approx(expected, rel=1e-5)
    assert_identical([first, second])


def test_metric_counters_stay_local(job):
    for rank, (total, _) in enumerate(job.of["counts_locally"]):
        own = sum(np.split(models.batch(step)["x"], 2)[rank].sum() for step in range(20))
        assert total == pytest.approx(own, abs=1e-3)
    assert_identical([parameters for _, parameters in job.of["counts_locally"]])


def test_a_distributed_parameter_is_neither_broadcast_nor_averaged(job):
    for first, second in zip(*job.of["leaves_distributed_alone"], strict=True):
        assert [name for name in first if bits(first)[name] != bits(second)[name]] == [
            "linear_0.w_0"
        ]


def test_runs_that_accumulate_send_nothing_and_leave_the_optimizer_alone(job):
    assert_identical(job.of["accumulating_runs_send_nothing"][0])


def test_both_programs_of_a_gan_train(job):
    start, expected = scenarios.train_gan(None)
    assert all(np.abs(start[name] - expected[name]).max() > 0.01 for name in start)
    assert error(job.of["trains_two_programs"][0], expected) <= 1e-5
    assert_identical(job.of["trains_two_programs"])


def test_two_optimizers_in_one_program_keep_their_order(job):
    expected = Training(scenarios.two_optimizers, None).start().train().parameters()
    assert error(job.of["trains_two_optimizers_in_one_program"][0], expected) <= 1e-5


def test_different_models_fail_at_start_up_with_both_shapes(job):
    for message in job.of["models_differ"]:
        assert "rank 0 has `linear_0.b_0 float32[32]" in message
        assert "rank 1 has `linear_0.b_0 float32[33]" in message


def test_different_calls_are_both_shown(job):
    for message in job.of["calls_differ"]:
        assert "all_reduce of bucket 0, step 3" in message
        assert "broadcast from rank 0" in message


def test_a_caught_exception_fails_the_next_step_and_start_up_recovers(job):
    expected = Training().start().train().parameters()
    for message, parameters in job.of["catches_an_exception"]:
        assert "a transfer was abandoned: step 3 ended in an exception on rank 1" in message
        assert error(parameters, expected) <= 1e-5


def test_an_inference_model_loads_without_this_package(job):
    script = """if True:
        import sys
        sys.modules["paddle_collective"] = None
        import numpy, paddle
        paddle.enable_static()
        exe = paddle.static.Executor(paddle.CPUPlace())
        program, _, outputs = paddle.static.load_inference_model("inference/model", exe)
        print(exe.run(program, {"x": numpy.eye(8, dtype="float32")}, outputs)[0].tolist())
    """
    output = subprocess.check_output([sys.executable, "-c", script], cwd=job.folder, text=True)
    parameters = job.of["saves_for_inference"][0]
    expected = parameters["linear_0.w_0"] + parameters["linear_0.b_0"]
    np.testing.assert_allclose(json.loads(output.splitlines()[-1]), expected, atol=1e-6)


def test_starting_again_straight_after_an_exception_releases_the_peers(job):
    (message, first), (_, second) = job.of["starts_again_after_an_exception"]
    assert "a transfer was abandoned" in message
    assert_identical([first, second])


def test_a_distributed_parameter_keeps_its_own_copy_of_a_shared_gradient(job):
    rows = models.batch(0)["x"]
    for share, found in zip(
        np.split(rows, 2), job.of["distributed_shares_a_gradient"], strict=True
    ):
        np.testing.assert_allclose(found, [rows.mean(axis=0), share.mean(axis=0)], atol=1e-4)
