"""A save removes only what its own job has written or resumed. One rank will do."""

import os
import shutil

import numpy as np
import pytest
from jobs.checkpoints.checkpoints_ranks import load, save
from training import ALONE, Training, bits

from paddle_collective.transpiler import CheckpointError, ShardedOptimizer


def started(**options):
    return Training("plain").transpile(ALONE, **options).start()


def numbers_in(folder):
    return [int(name.partition("-")[2]) for name in sorted(os.listdir(folder))]


def tree(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def save_times(training, folder, times, **options):
    for _ in range(times):
        save(training, folder, **options)


def test_another_tools_checkpoints_are_neither_touched_nor_loaded(tmp_path):
    for name in "checkpoint-500", "checkpoint-1000", "checkpoint-000002":
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
    for name in "checkpoint-1000/manifest.json", "manifest.json":
        (tmp_path / name).write_text('{"version": 7}')
    (tmp_path / "checkpoint-000003").write_text("a file")
    theirs, training = tree(tmp_path), started()
    assert load(training, tmp_path, missing_ok=True) is None
    for number in range(4):
        save(training, tmp_path, {"number": number}, keep=1)
    assert theirs.items() < tree(tmp_path).items()
    assert len(os.listdir(tmp_path)) == 6
    assert load(training, tmp_path) == {"number": 3}


@pytest.mark.parametrize("options", [{}, {"rewriter": ShardedOptimizer}], ids=["as it was", "ours"])
def test_a_job_that_starts_afresh_leaves_the_last_ones_checkpoints(tmp_path, options):
    first = started(**options).train(range(3))
    save_times(first, tmp_path, 3)
    save_times(started(**options), tmp_path, 3)
    assert numbers_in(tmp_path) == [2, 3, 5, 6]
    save_times(first.start(), tmp_path, 3)
    assert numbers_in(tmp_path) == [2, 3, 5, 6, 8, 9]


def test_a_resumed_job_takes_over_the_chain_that_led_to_it_and_no_other(tmp_path):
    save_times(started(), tmp_path, 4, keep=3)
    second = started()
    load(second, tmp_path / "checkpoint-000003")
    save_times(second, tmp_path, 2)
    assert numbers_in(tmp_path) == [4, 5, 6]
    third = started()
    load(third, tmp_path)
    save(third, tmp_path, keep=1)
    assert numbers_in(tmp_path) == [4, 7]


def test_each_directory_of_a_job_keeps_its_own_number_also_after_resuming(tmp_path):
    first, second = started(), started()
    save_times(first.train([0]), tmp_path / "best", 2)
    save_times(first.train([1]), tmp_path / "last", 3)
    load(second, tmp_path / "last")
    save(second, tmp_path / "best")
    assert (numbers_in(tmp_path / "best"), numbers_in(tmp_path / "last")) == ([2, 3], [2, 3])


@pytest.mark.parametrize("spoiled", ["linear_0.w_0", "linear_0.w_0_velocity_0"])
def test_the_newest_finite_checkpoint_outlasts_any_number_with_a_nan(tmp_path, spoiled):
    training = started().train(range(2))
    good = bits(training.parameters())
    save_times(training, tmp_path, 2)
    training.set(spoiled, training.get(spoiled) * np.nan)
    save_times(training, tmp_path, 3)
    resumed = started()
    load(resumed, tmp_path)
    save_times(resumed, tmp_path, 2, keep=1)
    assert numbers_in(tmp_path) == [2, 7]
    load(resumed, tmp_path / "checkpoint-000002")
    assert bits(resumed.parameters()) == good
    save(resumed, tmp_path, keep=1)
    assert numbers_in(tmp_path) == [8]


def test_copies_links_and_files_that_a_user_has_added_stay(tmp_path):
    training, folder = started(), tmp_path / "checkpoints"
    save_times(training, folder, 2)
    (folder / "checkpoint-000001/vocabulary.txt").write_text("mine")
    (folder / "checkpoint-000002").rename(tmp_path / "moved")
    (folder / "checkpoint-000002").symlink_to(tmp_path / "moved")
    shutil.copytree(tmp_path / "moved", folder / "checkpoint-000050")
    save_times(training, folder, 2, keep=1)
    assert numbers_in(folder) == [1, 2, 50, 52]
    assert os.listdir(folder / "checkpoint-000001") == ["vocabulary.txt"]
    assert load(training, tmp_path / "moved") == {}


@pytest.mark.parametrize("directory", ["", " ", None, 7])
def test_no_directory_is_not_taken_for_the_working_one(tmp_path, monkeypatch, directory):
    monkeypatch.chdir(tmp_path)
    training = started()
    for action in save, lambda *given: load(*given, missing_ok=True):
        with pytest.raises(CheckpointError, match=r'pass "\."'):
            action(training, directory)
    assert os.listdir() == []
    save(training, ".")
    assert load(training, ".") == {}
