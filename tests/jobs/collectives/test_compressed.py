"""Communicator.compressed_all_reduce computes the 1-bit mean, and loses nothing."""

import numpy as np
import pytest
from harness import run
from jobs.collectives.compressed_ranks import CALLS, COUNTS

from paddle_collective.ops import Communicator

pytestmark = pytest.mark.xdist_group("compressed")


@pytest.fixture(scope="module", params=[(1, 1), (1, 1, 1), (1, 2, 3), (1, 1, 2, 2)], ids=str)
def ranks(request, tmp_path_factory):
    return run(tmp_path_factory.mktemp("job"), "compressed.record", request.param)


def by_rank(calls, moment):
    """Values, worker errors and server errors, before (0) or after (1), a row for each rank."""
    return [np.stack(arrays) for arrays in zip(*(call[moment] for call in calls), strict=True)]


def one_bit(rows):
    scales = np.linalg.norm(rows, axis=1, keepdims=True) / np.sqrt(max(rows.shape[1], 1))
    return np.where(rows >= 0, scales, -scales)


def oracle(values, worker_errors, server_errors):
    size, count = values.shape
    own = np.pad(values, ((0, 0), (0, -count % (8 * size)))) + worker_errors
    sent = one_bit(own.astype(float))
    means = sent.mean(axis=0).reshape(server_errors.shape) + server_errors
    served = one_bit(means)
    return np.tile(served.ravel()[:count], (size, 1)), own - sent, means - served


@pytest.mark.parametrize("count", COUNTS)
def test_each_call_matches_numpy_from_the_same_state(ranks, count):
    for number in range(CALLS):
        calls = [rank[count][number] for rank in ranks]
        after = by_rank(calls, 1)
        for found, wanted in zip(after, oracle(*by_rank(calls, 0)), strict=True):
            # Rounding may flip the sign of a mean that is all but zero.
            assert found.shape == wanted.shape
            assert np.sum(~np.isclose(found, wanted, 1e-5, 1e-5)) <= count // 20_000
        assert len({values.tobytes() for values in after[0]}) == 1


@pytest.mark.parametrize("count", COUNTS[1:])
def test_results_and_errors_add_up_to_the_true_means(ranks, count):
    steps = [[rank[count][number] for rank in ranks] for number in range(CALLS)]
    true = sum(by_rank(calls, 0)[0].mean(axis=0, dtype=float) for calls in steps)
    given = sum(by_rank(calls, 1)[0][0].astype(float) for calls in steps)
    _, worker_errors, server_errors = by_rank(steps[-1], 1)
    owed = worker_errors.mean(axis=0) + server_errors.ravel()
    np.testing.assert_allclose(given + owed[:count], true, atol=2e-5)


@pytest.mark.parametrize("fault", ["inf", "nan"])
def test_one_ranks_fault_reaches_all_and_changes_no_error(ranks, fault):
    for (_, *errors_before), (values, *errors_after) in (rank[fault] for rank in ranks):
        assert np.isnan(values).all()
        for before, after in zip(errors_before, errors_after, strict=True):
            assert before.any() and before.tobytes() == after.tobytes()


def test_counts_that_differ_raise_on_every_rank(ranks):
    for rank in ranks:
        assert "compressed_all_reduce (3 x float32)" in rank["mismatch"]
        assert "compressed_all_reduce (2 x float32)" in rank["mismatch"]


def test_arrays_that_do_not_fit_are_refused():
    with Communicator(0, "127.0.0.1:6170") as comm:
        values, (worker, server) = np.ones((2, 8), "float32"), comm.onebit_errors(16)
        for arguments, words in [
            ((values.astype(float), worker, server), "a must be float32"),
            ((values, worker[:8], server), r"worker_error must be float32 of shape \(16,\)"),
            ((values, worker, server.astype(float)), "server_error must be float32"),
            ((values, worker, worker), "must not overlap"),
            ((worker, worker, server), "must not overlap"),
        ]:
            with pytest.raises(ValueError, match=words):
                comm.compressed_all_reduce(*arguments)
        assert np.array_equal(comm.compressed_all_reduce(2 * values, worker, server), 2 * values)
