"""A job that stops and resumes, in new processes, goes on as one that never stopped."""

import functools
import random
import time

import fed
import numpy as np
import pytest
from harness import Job, job_marks, run
from jobs.checkpoints.checkpoints_ranks import DRAINED, RELAYS, RUNS, leg, load
from training import ALONE, assert_identical, error

PIR = pytest.param("pir", marks=job_marks("checkpoints", False))
OLD = pytest.param("2.6", marks=job_marks("checkpoints-2.6", True))


class Jobs:
    """Each one starts from what the first has saved."""

    def __init__(self, folder, paddle):
        self.stored, self._folder, self._paddle = folder / "stored", folder, paddle
        self.first = self._run("first_job", (1, 1))

    def _run(self, name, hosts):
        (self._folder / name).mkdir()
        job = self._folder / name, f"checkpoints.{name}", hosts
        return run(*job, paddle=self._paddle, stored=str(self.stored))

    @functools.cached_property
    def second(self):
        return self._run("second_job", (1, 1))

    @functools.cached_property
    def resized(self):
        return self._run("resized_job", (1, 2, 1))


@pytest.fixture(scope="module")
def jobs_on(tmp_path_factory):
    return functools.cache(lambda paddle: Jobs(tmp_path_factory.mktemp("jobs"), paddle))


@pytest.fixture(scope="module")
def jobs(request, jobs_on):
    return jobs_on(request.param)


def on(*paddles):
    return pytest.mark.parametrize("jobs", paddles, indirect=True, scope="module")


@on(PIR, OLD)
@pytest.mark.parametrize("name", [*RUNS, "swapped sums"])
def test_resuming_gives_the_bits_of_a_run_that_never_stopped(jobs, name):
    for never_stopped, (resumed, _) in zip(jobs.first, jobs.second, strict=True):
        assert_identical([never_stopped[name], resumed[name]])


@on(PIR)
def test_replicated_state_is_written_once(jobs):
    [folder] = (jobs.stored / "exact").iterdir()
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    values = 3 * sum(each.nbytes for each in jobs.first[0]["exact"].values())
    assert values < sizes["shared.0.safetensors"] < 2 * values
    assert sizes["replica-1.0.safetensors"] < 7000  # the generator's state


@on(PIR)
@pytest.mark.parametrize("name", RELAYS)
def test_going_from_2_to_3_to_1_ranks_changes_only_rounding(jobs, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    allowed = 1e-6 if " and " in name else 1e-10  # Paddle's own update rounds its settings
    assert all(error(rank[name], jobs.first[0][name]) < allowed for rank in jobs.resized)
    training = leg(name, 2, where=ALONE)
    load(training, jobs.stored / f"{name}, later")
    assert error(training.train(range(10, 15)).parameters(), jobs.first[0][name]) < allowed


@on(PIR)
@pytest.mark.parametrize("name", DRAINED)
def test_other_hosts_and_buckets_send_all_that_was_still_owed(jobs, name):
    for at, start in enumerate(jobs.first[0][f"start of {name}"]):
        own = [fed.gradients(step, rank)[at] for step in range(3) for rank in range(2)]
        for rank in jobs.resized:
            np.testing.assert_allclose(rank[name][at], start - 0.05 * sum(own) / 2, 0, 2e-7)


@on(PIR)
def test_local_sgd_resumes_between_meetings_on_more_ranks(jobs):
    met = [{k: v for k, v in rank["local"].items() if "linear" in k} for rank in jobs.resized]
    assert_identical(met)
    assert all(np.isfinite(values).all() for values in met[0].values())


@on(PIR, OLD)
def test_one_ranks_trouble_raises_on_all_and_loses_nothing(jobs):
    for _, (messages, left, parameters) in jobs.second:
        assert "replica-1.0.safetensors: File too large" in messages["no room"]
        assert "extra must be a dict of JSON values, but it holds a set" in messages["extra"]
        assert "do not all see the same directory" in messages["save apart"]
        assert "rank 0 finds checkpoint-000001 and rank 1 none" in messages["load apart"]
        assert "replica-1.0.safetensors is missing" in messages["one part"]
        assert "is in save_checkpoint()" in messages["alone"]
        assert left == ["checkpoint-000001"]
        assert_identical(parameters)


def test_kill_9_at_50_moments_of_saving_leaves_a_whole_checkpoint(tmp_path):
    stored = str(tmp_path / "stored")
    [kills] = run(tmp_path, "checkpoints.killed_while_saving", (1,), stored=stored, times=50)
    assert all(number is None or values == {number} for number, values, _ in kills)
    assert any(number for number, _, _ in kills)
    unfinished = [sum("unfinished" in name for name in names) for _, _, names in kills]
    assert sum(map(bool, unfinished)) >= 10 and max(unfinished) <= 3


@pytest.mark.exhaustive
def test_either_rank_may_be_killed_while_two_save(tmp_path):
    moments, stored = random.Random(1), str(tmp_path / "stored")
    for turn in range(8):
        with Job(tmp_path, "checkpoints.save_until_killed", (1, 1), stored=stored) as job:
            job.await_log(0, "saving after {'number'" if turn else "saving after None")
            time.sleep(moments.uniform(0.5, 0.6))
            job.processes[turn % 2].kill()
            job.await_log(1 - turn % 2, f"{job.name(turn % 2)} died", 10)
