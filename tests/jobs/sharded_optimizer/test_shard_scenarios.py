"""ShardedOptimizer among loaded files, odd programs and bad disks."""

import subprocess
import sys

import numpy as np
import pytest
from harness import WORKER, clean_env, job_marks, scenarios_of
from ml_dtypes import bfloat16
from training import assert_identical, error


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(p, marks=job_marks(f"shard-scenarios-{p}", p != "pir")) for p in ("pir", "2.6")
    ],
)
def job(request, tmp_path_factory):
    job = scenarios_of(tmp_path_factory.mktemp("job"), "shard_scenarios", paddle=request.param)
    job.paddle = request.param
    return job


def test_a_rank_has_half_of_the_state_from_the_start(job):
    np.testing.assert_allclose(job.of["bytes_of_moments"], 0.5, atol=0.001)


def test_a_ranks_own_file_resumes_and_another_ranks_is_refused(job):
    for ends, messages in job.of["files_of_a_sharded_job"]:
        assert_identical(ends)
        for message in messages["step"], messages["save"]:
            assert "on rank 1 of 2, `linear_" in message
            assert "has been loaded with the shard of rank 0 of 2" in message
            assert "Use save_checkpoint and load_checkpoint" in message
        assert "is not from the same step of the same run" in messages["one rank"]


def test_the_file_of_a_single_process_is_cut_into_shards(job):
    ranks = job.of["files_of_a_single_process"]
    for (expected, *ends), messages in ranks:
        assert all(error(each, expected) < 1e-6 for each in ends)
        assert all("drifted apart" in each for each in messages)
    assert_identical([each for ends, _ in ranks for each in ends[1:]])


def test_a_file_without_the_swapped_state_is_refused(job):
    assert all("its values were in offload_dir" in m for m in job.of["file_of_an_offloaded_job"])


def test_paddles_own_optimizers_do_not_take_a_shard_for_the_whole(job):
    for rank in job.of["shard_in_a_single_process"]:
        for raised, weights, resumed in rank:
            assert raised
            assert_identical(weights)
            assert_identical(resumed)
    assert all(job.of["shard_through_save_vars"])


def test_after_a_load_that_failed_halfway_nothing_uses_the_state(job):
    for messages, of_the_file, *ends in job.of["file_that_fails_on_its_second_reading"]:
        assert all("only a part of a checkpoint" in each for each in messages)
        assert "Input/output error" in messages[0]
        assert "is neither a shard nor of its parameter's size" in of_the_file
        assert_identical(ends)


def test_a_drift_is_found_before_a_step_can_blend_it_in(job):
    for message in job.of["weights_set_on_one_rank_between_checks"]:
        assert "before step 6, `linear_1.w_0` differs" in message


def test_a_fetched_gradient_is_the_mean_or_an_error(job):
    _, (_, expected) = job.of["fetched_gradients"][0]
    for errors, (copied, _) in job.of["fetched_gradients"]:
        assert all("no rank has all of fetch_list[0]" in each for each in errors)
        np.testing.assert_allclose(copied, expected, atol=1e-8)


def test_half_precision_weights_learn_through_a_master_copy_that_follows_them(job):
    expected = [1 - 2**-7, 2 - 2**-7]  # 32 steps each, with a mean gradient of 2
    for rank in job.of["half_precision"]:
        for (dtype, _), weights in rank.items():
            values = np.array(weights).view(bfloat16 if dtype == "bfloat16" else dtype)
            assert (expected == values.astype("float64").T).all()


def test_an_overflow_skips_the_step_everywhere(job):
    if job.paddle == "pir":
        pytest.skip("Paddle has no loss scaling there")
    assert all(error(found, expected) < 1e-6 for expected, found in job.of["loss_scaling"])


def test_one_ranks_bad_folder_is_named_on_all(job):
    for message in job.of["no_folder_on_one_rank"]:
        assert f"rank 1, cannot make a swap file in {job.folder}/a file/swap: Not a dir" in message


def test_a_flipped_bit_in_a_swap_file_is_named_on_all_and_never_saved(job):
    ranks = job.of["flipped_bit_in_a_swap_file"]
    for messages, _, left in ranks:
        assert all(f"{job.folder}/shared ({ranks[1][1]}) is damaged" in each for each in messages)
        assert [name for name in left if "unfinished" not in name] == []


def test_a_small_disk_is_refused_and_one_without_direct_io_is_used(tmp_path):
    alone = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*alone, "true"], check=False).returncode:
        pytest.skip("this user may not have a mount namespace")
    script = 'mkdir a b && mount -t tmpfs -o size=4m none a && mount -t ramfs none b && exec "$@"'
    worker = sys.executable, WORKER, tmp_path, "shard_scenarios.on_small_disks", "{}"
    env = clean_env(PADDLE_TRAINER_ID="0", PADDLE_TRAINER_ENDPOINTS="127.0.0.1:6170")
    command = [*alone, "sh", "-c", script, "sh", *worker]
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    small, indirect = np.load(tmp_path / "result.0", allow_pickle=True)
    assert f"no room for a swap file of 17 MiB in {tmp_path}/a: only 4 MiB are free" in small
    assert indirect is None and f"{tmp_path}/b refuses direct I/O" in done.stderr


def test_two_values_set_on_one_rank_are_never_blended_in(job):
    for message in job.of["one_rank_sets_two_values"]:
        assert "before step 10, `linear_1.w_0` differs between rank 0 and rank 1" in message


def test_ranks_that_clip_differently_have_different_plans(job):
    for messages in job.of["ranks_clip_differently"]:
        for message in messages:
            assert "the ranks' plans differ" in message
            assert "=100" in message
            assert "=0.01" in message
