"""Under patch_fleet(), an unchanged dygraph script trains as one process would."""

import numpy as np
import pytest
from harness import job_marks, run, scenarios_of

JOBS = {"pir": ("pir", (1, 1)), "2.6": ("2.6", (1, 1)), "3 ranks on 2 hosts": ("pir", (1, 2, 1))}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=job_marks(f"patched {name}", False)) for name in JOBS],
)
def job(request, tmp_path_factory):
    paddle, hosts = JOBS[request.param]
    return scenarios_of(tmp_path_factory.mktemp("job"), "patched", hosts, paddle=paddle)


@pytest.mark.parametrize("scenario", ["models", "with_to_static"])
def test_ranks_stay_identical_and_equal_one_process(job, scenario):
    first = job.of[scenario][0]
    for rank in job.of[scenario]:
        for name, (missed, bits) in rank.items():
            assert missed < 1e-12 and bits == first[name][1], name


def test_adam_gets_the_last_row_of_a_sparse_gradient(job):
    errors, bits = zip(*job.of["sparse_adam"], strict=True)
    assert max(errors) < 1e-12 and all(each == bits[0] for each in bits)


def test_fleet_trains_and_drops_no_field(job):
    for missed, refused, count in job.of["through_fleet"]:
        assert missed < 1e-12 and count == len(job.endpoints)
        for field, message in refused.items():
            assert f"strategy.{field} = True" in message and "compile()" in message


def test_the_high_level_model_fits_saves_and_evaluates(job):
    for missed, accuracy, expected in job.of["high_level_model"]:
        assert missed < 1e-12 and accuracy == pytest.approx(expected)


def test_collectives_equal_numpy(job):
    size = len(job.endpoints)
    own = np.arange(2.0) + 10 * np.arange(size)[:, None]
    for rank, found in enumerate(job.of["collectives"]):
        total, is_first = own.sum(0), rank == 1
        expected = {
            "SUM": total + size,
            "MAX": own[-1] + 1,
            "MIN": own[0] + 1,
            "PROD": (own + 1).prod(0),
            "AVG": total / size + 1,
            "gaps": [total[0], own[rank, 1], total[0] + 2 * size, own[rank, 1] + 2],
            "async": total,
            "reduce": total if is_first else own[rank],
            "broadcast": own[1],
            "scatter": own[1] + 100 * rank,
            "reduce_scatter": total + 100 * rank * size,
            "all_gather": own[:, 0],
            "into a tensor": own.ravel(),
            "gather": own if is_first else [],
            "alltoall": own + 100 * rank,
            "single": own[:, 0] + rank,
            "objects": [{"rank": "x" * each} for each in range(size)],
            "scattered": ["abc"[rank] * (rank + 1)],
            "broadcast objects": [1, None],
            "ring": own[rank - 1],
            "group": own[-1 if rank in (0, size - 1) else rank],
            "device": 0,
        }
        assert found.keys() >= expected.keys() - {"AVG"}  # which Paddle 2.6 lacks
        assert found == {name: np.array(expected[name]).tolist() for name in found}


def test_a_drift_raises_before_the_update_and_its_advice_mends_it(job):
    for rank in job.of["mistakes"]:
        message, is_unchanged = rank["drift"]
        assert "`2.bias` differs between rank 0 and rank 1" in message and is_unchanged
        assert "paddle.distributed.broadcast" in message and "plan" not in message
        assert rank["mended"] == job.of["mistakes"][0]["mended"]


def test_no_rank_updates_by_gradients_of_its_own(job):
    for alone, rank in zip(job.of["alone"], job.of["mistakes"], strict=True):
        assert all("model = paddle.DataParallel(model)" in e for e in (alone, rank["outside"]))
        assert all("Call the wrapper" in rank[each] for each in ("bypassed", "no_sync"))


def test_ranks_with_different_numbers_of_batches_are_told_so(tmp_path):
    _, longer = run(tmp_path, "patched.fewer_batches", patience=60)
    assert "rank 0" in longer and "barrier" in longer and "join" not in longer
