"""What a checkpoint's directory holds, and what is said of a damaged one. One rank will do."""

import json
import random
import shutil

import fed
import numpy as np
import paddle
import pytest
import safetensors.numpy
import xxhash
from harness import TESTS
from jobs.checkpoints.checkpoints_ranks import DILOCO, load, save
from training import ALONE, Training, bits, error

from paddle_collective.transpiler import (
    CheckpointError,
    LocalSGD,
    OneBit,
    PowerSGD,
    ShardedOptimizer,
    TopK,
)


def started(*model, **options):
    return Training(*model).transpile(ALONE, **options).start()


@pytest.fixture
def saved(tmp_path):
    """A job that has gone on since its checkpoint, and that checkpoint's folder."""
    training = started(compression=OneBit(1)).train(range(3))
    save(training, tmp_path)
    return training.train(range(3, 5)), tmp_path / "checkpoint-000001"


def refusal(training, folder):
    before = bits(training.parameters())
    with pytest.raises(CheckpointError) as raised:
        load(training, folder.parent)
    assert bits(training.parameters()) == before
    return str(raised.value)


def test_the_newest_are_kept_and_any_can_be_named(tmp_path):
    training, directory = started(), tmp_path / "new/deep"
    assert load(training, directory, missing_ok=True) is None
    with pytest.raises(CheckpointError, match=r"no checkpoint in .*missing_ok=True"):
        load(training, directory)
    save(training, directory)
    assert load(training, directory) == {}
    (directory / "notes").write_text("mine")
    for number in (2, 3, 4):
        extra = {"number": number, '"</x>\u00e9\ud800\n': [None, float("inf")]}
        save(training, str(directory), extra)
    names = sorted(each.name for each in directory.iterdir())
    assert names == ["checkpoint-000003", "checkpoint-000004", "notes"]
    assert load(training, directory) == extra
    assert load(training, directory / names[0])["number"] == 3


def test_a_flipped_bit_anywhere_is_found_and_its_file_named(saved):
    training, folder = saved
    places = random.Random(0)
    for file in folder.iterdir():
        whole = file.read_bytes()
        for at in [0, len(whole) - 1, *places.sample(range(len(whole)), 40)]:
            flipped = bytearray(whole)
            flipped[at] ^= 1 << places.randrange(8)
            file.write_bytes(flipped)
            assert str(file) in refusal(training, folder)
        file.write_bytes(whole)


def test_a_truncated_or_missing_file_is_named(saved):
    training, folder = saved
    for file in list(folder.iterdir()):
        whole = file.read_bytes()
        for length in (0, len(whole) // 2):
            file.write_bytes(whole[:length])
            assert f"{file} is truncated" in refusal(training, folder)
        file.unlink()
        assert f"{file} is missing" in refusal(training, folder)
        file.write_bytes(whole)


def leave_out(folder, unwanted, leaves_empty=False):
    """As a faulty save would have: all checksums are right. Returns how many tensors went."""
    manifest, count = json.loads((folder / "manifest.json").read_text()), 0
    for part in (part for parts in manifest["content"]["parts"].values() for part in parts):
        tensors = safetensors.numpy.load_file(folder / part["file"])
        for key in [key for key in tensors if key.startswith(unwanted)]:
            del tensors[key], part["tensors"][key]
            if leaves_empty:
                tensors[key], part["tensors"][key] = np.zeros(0, "float32"), 0
            count += 1
        (folder / part["file"]).write_bytes(data := safetensors.numpy.save(tensors))
        part.update(bytes=len(data), xxh3=xxhash.xxh3_64_hexdigest(data))
    manifest["xxh3"] = xxhash.xxh3_64_hexdigest(json.dumps(manifest["content"]).encode())
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return count


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({}, "variable/learning_rate_0"),
        ({}, "variable/linear_0.w_0_velocity_0"),
        ({}, "generator"),
        ({"compression": OneBit(1)}, "residual/0/linear_1.w_0"),
        ({"compression": OneBit(1)}, "residual/"),
        ({"compression": OneBit(1)}, "server_residual/"),
        ({"compression": TopK(0.5, 1)}, "velocity/0/linear_1.w_0"),
        ({"compression": PowerSGD(1, 1)}, "factor/"),
        ({"accumulate_steps": 2}, "accumulated/0/linear_1.w_0"),
        (DILOCO, "snapshot/linear_1.w_0"),
        (DILOCO, "outer_velocity/linear_1.w_0"),
    ],
)
def test_a_checkpoint_that_lacks_any_state_is_refused(tmp_path, options, key):
    training = started(**options).train(range(3))
    save(training, tmp_path)
    assert leave_out(tmp_path / "checkpoint-000001", key)
    message = refusal(training.train([3]), tmp_path / "checkpoint-000001")
    assert f"`{key}" in message and "is missing" in message


def test_the_empty_sums_of_a_rank_that_had_made_no_run_load_as_zeros(tmp_path):
    """Format 2 has them, after a `join` in which that rank had no batch."""
    training = started("mlp", "sgd", accumulate_steps=2)
    start = training.parameters()
    save(training.train([0]), tmp_path)
    leave_out(tmp_path / "checkpoint-000001", "accumulated/", leaves_empty=True)
    load(training, tmp_path)
    halved = started("mlp", lambda: paddle.optimizer.SGD(0.025))
    assert bits(halved.parameters()) == bits(start)
    assert error(training.train([1]).parameters(), halved.train([1]).parameters()) < 1e-6


def test_a_newer_format_is_neither_loaded_nor_saved_over(saved):
    training, folder = saved
    (folder / "manifest.json").write_text(json.dumps({"version": 99}))
    assert "manifest.json has format version 99, which is newer" in refusal(training, folder)
    with pytest.raises(CheckpointError, match="newer"):
        save(training, folder.parent, keep=1)


def test_another_model_is_neither_loaded_nor_saved_over(saved):
    other, folder = started("plain"), saved[1]
    assert "`linear_0.b_0` is float32[32] there, and float32[16] in" in refusal(other, folder)
    assert "_acc_0` is absent there" in refusal(started("mlp", "adamw"), folder)
    assert "cannot go on under LocalSGD" in refusal(started(rewriter=LocalSGD), folder)
    with pytest.raises(CheckpointError, match="another model"):
        save(other, folder.parent, keep=1)


def test_another_codec_takes_the_weights_and_says_what_is_dropped(saved):
    training, folder = saved
    other = started(compression="int8")
    with pytest.warns(RuntimeWarning, match="onebit, is not this plan's"):
        load(other, folder)
    load(training, folder)
    assert bits(other.parameters()) == bits(training.parameters())


def test_a_constant_rate_in_place_of_a_scheduler_is_kept(tmp_path):
    save(started("mlp", "step_scheduler").train(range(2)), tmp_path)
    training = started("mlp", "momentum")
    with pytest.warns(RuntimeWarning, match="scheduler is StepDecay and the program's is None"):
        load(training, tmp_path)
    assert training.get("learning_rate_0") == np.float32(0.02)


def test_a_run_in_the_middle_of_an_update_needs_the_same_accumulate_steps(tmp_path):
    save(started(accumulate_steps=3).train(range(4)), tmp_path)
    assert "needs accumulate_steps=3, not 1" in refusal(started(), tmp_path / "any")


def test_the_startup_program_must_have_run(tmp_path):
    for action in (save, load):
        with pytest.raises(CheckpointError, match="startup program has not run"):
            action(Training().transpile(ALONE), tmp_path)


PINNED = {
    1: {"compression": OneBit(1)},
    2: {"rewriter": ShardedOptimizer},
    3: {"compression": TopK(0.25, 1)},
}


def pinned(version, runs, before=None):
    """The job of which tests/data/checkpoint-VERSION has the first five runs."""

    def optimizer():
        return paddle.optimizer.Momentum(paddle.optimizer.lr.StepDecay(0.5, 2, 0.5))

    shapes = (3, 5), (4,)
    training = started(fed.model(shapes), optimizer, accumulate_steps=2, **PINNED[version])
    for number, shape in enumerate(shapes):
        training.set(f"weight_{number}", np.ones(shape, "float32"))
    for run in range(load(training, before)["runs"] if before else 0, runs):
        training.run(fed.feed_for(fed.gradients(run, 0, shapes)))
        training.main.lr_scheduler.step()
    return training


@pytest.mark.parametrize("version", PINNED)
def test_each_version_of_the_format_loads_whole(version):
    never_stopped = pinned(version, 8)
    resumed = pinned(version, 8, TESTS / f"data/checkpoint-{version}")
    assert bits(never_stopped.parameters()) == bits(resumed.parameters())


def test_a_checkpoint_of_an_older_format_stays_unless_it_was_resumed(tmp_path):
    for number in (1, 2):
        shutil.copytree(TESTS / "data/checkpoint-2", tmp_path / f"checkpoint-{number:06}")
    training = pinned(2, 6, tmp_path)
    for _ in range(2):
        save(training, tmp_path, keep=1)
    assert sorted(each.name[-1] for each in tmp_path.iterdir()) == ["1", "4"]
