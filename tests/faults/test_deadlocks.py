"""Ranks that wait for each other raise within 10 s, and no others do."""

import pytest
from harness import run


@pytest.mark.parametrize(
    ("call", "label", "options"),
    [
        ("all_reduce", "all_reduce (3 x float64, sum)", {}),
        ("barrier_worker", "Communicator()", {"paddle": "2.6"}),
        ("recv", "send or recv", {"backend": "gloo"}),
    ],
)
def test_a_call_on_one_rank_against_a_step_on_the_other_raises_on_both(
    call, label, options, tmp_path
):
    for message, seconds in run(tmp_path, "deadlocks.against_a_step", call=call, **options):
        assert "the ranks wait for each other" in message
        assert f"rank 0 for rank 1 in {label}" in message
        assert "rank 1 for rank 0 in the drift check, step 4" in message
        assert seconds < 10


def test_a_ring_of_three_groups_raises_on_all(tmp_path):
    for message, seconds in run(tmp_path, "deadlocks.in_a_ring", (1, 1, 1)):
        assert all(
            f"rank {rank} for rank {(rank + 1) % 3} in barrier" in message for rank in range(3)
        )
        assert seconds < 10


@pytest.mark.parametrize("is_daemon", [False, True])
def test_a_rank_whose_other_thread_makes_collectives_is_not_blocked(is_daemon, tmp_path):
    assert run(tmp_path, "deadlocks.with_a_second_thread", is_daemon=is_daemon) == [2, 2]


def test_a_chain_of_waits_that_ends_in_a_slow_rank_is_no_deadlock(tmp_path):
    assert run(tmp_path, "deadlocks.behind_a_slow_rank", (1, 1, 1)) == [[2], [2, 2], [2]]
