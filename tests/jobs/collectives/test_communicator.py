"""A Communicator among mistakes, threads and failures. test_conformance.py has its arithmetic."""

import numpy as np
import pytest
from harness import Job, run, scenarios_of
from jobs.collectives.communicator_ranks import DIFFERENCES
from training import assert_identical

LAYOUTS = {"shm": ((1, 1, 1), "shm"), "gloo": ((1, 1, 1), "gloo"), "both": ((1, 2, 2), "auto")}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.xdist_group(f"communicator-{name}"))
        for name in LAYOUTS
    ],
)
def job(request, tmp_path_factory):
    hosts, backend = LAYOUTS[request.param]
    return scenarios_of(tmp_path_factory.mktemp("job"), "communicator", hosts, backend=backend)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_calls_that_differ_raise_on_every_rank_and_show_both(job, name):
    for results in job.of["calls_differ"]:
        (message, seconds), (later, _) = results[name]
        assert all(part in message for part in DIFFERENCES[name][2]), message
        assert seconds < 5
        assert later == message


def test_all_ranks_get_the_same_bits(job):
    assert_identical([dict(enumerate(floats)) for floats, _, _ in job.of["rounds_alike"]])


def test_nan_wins_and_a_mean_of_large_halves_does_not_overflow(job):
    for _, extremes, mean in job.of["rounds_alike"]:
        np.testing.assert_array_equal(extremes, [[np.nan, np.inf, 0], [np.nan, np.inf, 2]])
        assert mean == pytest.approx(40_000, abs=64)


def test_handles_really_wait_and_keep_their_arrays(job):
    assert not job.of["handles"][0][0]
    for _, all_done, values, ranks in job.of["handles"]:
        assert all_done
        assert values == [{3 * number} for number in reversed(range(8))]
        assert ranks == [0, 1, 2]


def test_other_threads_run_during_a_wait(job):
    assert job.of["releases_the_gil"][0] > 0.1


def test_messages_match_by_tag_and_then_in_order(job):
    assert job.of["messages"][0][0] == [{2}, {1}, {3}, {4}]


def test_a_message_of_another_size_raises_at_both_ends(job):
    for _, (message, _) in job.of["messages"][1:]:
        assert "rank 1 sends 3 x float32 with tag 0, but rank 2 expects 4 x float32" in message


def test_subgroups_work_side_by_side(job):
    assert job.of["subgroups"] == [
        ([(1, {1}, [1, 0], [0])], 3),
        ([(0, {1}, [1, 0], None), (0, {3}, [1, 2], None)], 3),
        ([(1, {3}, [1, 2], [2])], 3),
    ]


def test_close_waits_for_what_is_under_way(job):
    assert job.of["close_waits"] == [({3}, True, "this Communicator has been closed.")] * 3


def test_an_exception_in_the_block_releases_the_peers(job):
    for message, seconds in job.of["an_exception_releases_the_peers"][::2]:
        assert "rank 1 abandoned a transfer" in message
        assert seconds < 5


def test_close_raises_a_failure_that_nobody_waited_for(job):
    for message in job.of["an_unseen_failure_is_raised_by_close"]:
        assert "must make the same calls" in message


def test_a_forked_child_is_refused_and_harms_nothing(job):
    assert job.of["a_forked_child_is_refused"] == [(7, 3)] * 3


def test_a_barrier_names_who_is_missing(job):
    for message, _ in job.of["missing"][::2]:
        assert f"for {job.name(1)} in barrier" in message


@pytest.mark.parametrize("call", ["barrier", "recv"])
def test_a_rank_that_dies_is_named(tmp_path, call):
    with Job(tmp_path, "communicator.dies_amid", (1, 1), call=call) as job:
        job.processes.pop(1).wait(60)
        [(message, seconds)] = job.results()
    assert f"{job.name(1)} died" in message
    assert seconds < 5


def test_it_works_beside_a_transpiled_program_and_on_paddle_tensors(tmp_path):
    results = run(tmp_path, "communicator.beside_training")
    assert_identical([parameters for _, parameters, _, _ in results])
    for counted, _, in_place, gathered in results:
        assert counted == [2] * 5
        assert in_place == [[3] * 3] * 2
        assert gathered == [[[rank, 6], [5, 7]] for rank in range(2)]


@pytest.mark.exhaustive
def test_more_than_2_gib_are_reduced(tmp_path):
    for nbytes, is_right in run(tmp_path, "communicator.reduces_over_2_gib"):
        assert nbytes > 2**31
        assert is_right


@pytest.mark.parametrize("count", [10_000, pytest.param(100_000, marks=pytest.mark.exhaustive)])
def test_mixed_collectives_leave_no_growth(tmp_path, count):
    for early, late in run(tmp_path, "communicator.runs_long", (1,) * 4, rounds=count // 10):
        assert late[0] - early[0] < 1 << 20
        assert late[1:] == early[1:]
