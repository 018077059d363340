"""What a codec has not sent is never taken for something else. One rank will do."""

import warnings
from unittest import mock

import pytest
from jobs.checkpoints.checkpoints_ranks import load, save
from training import ALONE, Training, bits

from paddle_collective.transpiler import CheckpointError, OneBit, OneBitAdam, PowerSGD, TopK
from paddle_collective.transpiler.runtime.checkpoint import unsent

FROZEN = {"rewriter": OneBitAdam, "freeze_step": 2}


def started(optimizer, **options):
    return Training("mlp", optimizer).transpile(ALONE, **options).start()


@pytest.mark.parametrize(
    ("codec", "kind"),
    [
        ("int8", "residual"),
        ("int8", "server_residual"),
        (TopK(0.05, 0), "velocity"),
        (PowerSGD(2, 0), "factor"),
    ],
    ids=str,
)
def test_a_checkpoint_that_lacks_a_piece_is_refused(tmp_path, codec, kind):
    def all_but_one(job, replica, whole=unsent.pieces_of):
        pieces = list(whole(job, replica))
        pieces.remove(next(each for each in pieces if each[0] == kind))
        return pieces

    training = started("momentum", compression=codec).train(range(2))
    with mock.patch.object(unsent, "pieces_of", all_but_one):
        save(training, tmp_path)
    with pytest.raises(CheckpointError, match=f"`{kind}/0/.*` is missing"):
        load(training, tmp_path)


def test_one_bit_adams_residuals_are_not_added_to_gradients(tmp_path):
    save(started("adam", **FROZEN).train(range(5)), tmp_path)
    ends = []
    for between in ({"compression": OneBit(2)}, {"compression": "fp16"}):
        with pytest.warns(RuntimeWarning, match="onebit, is not this plan's"):
            load(training := started("adam", **between), tmp_path)
        # By way of a codec without residuals, none can be left.
        save(training, folder := tmp_path.with_name(f"between-{len(ends)}"))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            load(training := started("adam", compression=OneBit(2)), folder)
        ends.append(bits(training.train([5]).parameters()))
    assert ends[0] == ends[1]
