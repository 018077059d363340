"""Nothing hangs, the right rank is named, and nothing is left behind."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from harness import Job, assert_is_gone, run, shared_memory
from training import assert_identical

BACKENDS = pytest.mark.parametrize("backend", ["shm", "gloo"])


def await_training(job):
    for rank in job.processes:
        job.await_log(rank, "training")


def assert_named_within(job, seconds, ranks, text):
    """The ranks raise an error with the text, in time, and then exit in an orderly way."""
    start = time.monotonic()
    for rank in ranks:
        job.await_log(rank, "UnavailableError", seconds + 20)
    assert time.monotonic() - start < seconds
    for rank in ranks:
        assert job.exit_code(rank, 30) in (1, -signal.SIGINT), job.log(rank)
        assert text in job.log(rank).partition("UnavailableError")[2]


@pytest.mark.exhaustive  # CI has the fault suite's
@pytest.mark.parametrize(
    ("hosts", "victim"),
    [((1, 1, 1), 0), ((1, 1, 1), 2), ((1, 2, 3), 0), ((1, 2, 3), 1), ((1, 1, 2, 2), 3)],
    ids=["shm-0", "shm-2", "gloo-0", "gloo-1", "both-3"],
)
def test_a_killed_rank_is_named_by_all_others_within_5_s(tmp_path, hosts, victim):
    with Job(tmp_path, "faults.train_for_ever", hosts) as job:
        await_training(job)
        memory = shared_memory(job.processes[victim].pid)
        assert memory or hosts.count(hosts[victim]) == 1
        job.processes[victim].kill()
        assert_named_within(job, 5, set(job.processes) - {victim}, f"{job.name(victim)} died")
    assert_is_gone(memory)


def test_a_rank_that_is_killed_amid_packed_transfers_is_named_too(tmp_path):
    with Job(
        tmp_path, "faults.train_for_ever", (1, 1, 2), compression="int8", bucket_bytes=1
    ) as job:
        await_training(job)
        job.processes[2].kill()
        assert_named_within(job, 5, [0, 1], f"{job.name(2)} died")


@BACKENDS
def test_a_killed_rank_is_named_although_its_forked_workers_live_on(tmp_path, backend):
    with Job(tmp_path, "faults.train_for_ever", (1, 1), backend=backend, fork=True) as job:
        await_training(job)
        orphan = int((tmp_path / "worker.1").read_text())
        try:
            job.processes[1].kill()
            assert_named_within(job, 5, [0], f"{job.name(1)} died")
            assert "sleeping" in Path(f"/proc/{orphan}/status").read_text()
        finally:
            os.kill(orphan, signal.SIGKILL)


@pytest.mark.exhaustive  # CI has the fault suite's
@BACKENDS
def test_a_stopped_rank_is_named_at_the_timeout(tmp_path, backend):
    with Job(tmp_path, "faults.train_for_ever", (1, 1, 1), backend=backend, timeout=8) as job:
        await_training(job)
        job.processes[1].send_signal(signal.SIGSTOP)
        time.sleep(6)
        assert job.processes[0].poll() is None
        assert_named_within(job, 6, [0, 2], f"has waited 8 s for {job.name(1)} in")


@BACKENDS
def test_ctrl_c_ends_a_waiting_rank(tmp_path, backend):
    with Job(tmp_path, "faults.train_for_ever", (1, 1), backend=backend, sleeper=0) as job:
        await_training(job)
        time.sleep(0.5)
        job.processes[1].send_signal(signal.SIGINT)
        assert job.exit_code(1, 8) == -signal.SIGINT
        assert "KeyboardInterrupt" in job.log(1)


def test_ctrl_c_ends_a_rank_that_waits_at_start_up(tmp_path):
    with Job(tmp_path, "faults.train", (1, 1), absent=[0]) as job:
        job.await_log(1, "starting")
        time.sleep(1.5)
        job.processes[1].send_signal(signal.SIGINT)
        assert job.exit_code(1, 8) in (1, -signal.SIGINT)
        assert "rank 1 was interrupted in the startup program" in job.log(1)


@BACKENDS
def test_a_rank_with_more_batches_fails_soon_after_the_other_exits(tmp_path, backend):
    with Job(tmp_path, "faults.train", (1, 1), backend=backend, steps_by_rank=[10, 9]) as job:
        assert job.exit_code(1) == 0
        expected = (
            f"{job.name(1)} exited while rank 0 waited for it in all_reduce of bucket 0, step 10"
        )
        assert_named_within(job, 5, [0], expected)
        assert "`with join(plan):`. Rank 1: left after all_reduce of bucket 0, step 9" in job.log(0)


def test_long_waits_are_reported_and_cost_little(tmp_path_factory):
    """Three jobs side by side, because each has to wait for more than 30 s."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            return stack.enter_context(Job(tmp_path_factory.mktemp("job"), *arguments, **options))

        lonely = start("faults.train", (1, 1), absent=[1], env={"PADDLE_COLLECTIVE_TIMEOUT": "35"})
        paused = [start("faults.pause_on_rank_0", hosts, seconds=45) for hosts in ((1, 1), (1, 2))]

        assert lonely.exit_code(0) == 1
        assert f"has waited 30 s for {lonely.name(1)} in the startup program" in lonely.log(0)
        assert f"timeout: rank 0 has waited 35 s for {lonely.name(1)}" in lonely.log(0)
        for job in paused:
            (_, _, first), (wall, cpu, second) = job.results()
            assert wall > 44
            assert cpu < 0.05 * wall
            assert_identical([first, second])
            assert f"has waited 30 s for {job.name(0)}" in job.log(1)


def test_a_port_in_use_is_named(tmp_path):
    with Job(tmp_path, "faults.train", (1, 1), absent=[0, 1]) as job:
        with socket.create_server(("127.0.0.1", int(job.endpoints[1].split(":")[1]))):
            job.start(1)
            assert job.exit_code(1) == 1
        assert f"{job.name(1)} cannot listen on its endpoint" in job.log(1)


def test_a_job_that_trains_exits_without_a_word(tmp_path):
    with Job(tmp_path, "faults.train", (1, 1, 2)) as job:
        job.results()
        assert not any("paddle-collective" in job.log(rank) for rank in range(3))


def test_shared_memory_does_not_grow_with_the_model_and_has_no_name(tmp_path):
    small, _, _ = run(tmp_path, "faults.shared_bytes", rows=64)[0]
    (large, memory, first), (_, _, second) = run(
        tmp_path, "faults.shared_bytes", rows=2**18
    )  # 1 GiB
    assert 0 < small == large <= 4 << 20
    assert memory and all(name.startswith("/memfd:") for _, name in memory)
    assert_is_gone(memory)
    assert first.tobytes() == second.tobytes()
    assert first[0].max() < 0


def test_a_rank_started_by_multiprocessing_is_not_taken_for_dead_when_it_ends(tmp_path):
    with Job(tmp_path, "faults.train_in_a_forked_child", (1, 1)) as job:
        assert job.results() == [0, 0]
        assert "died" not in job.log(1)


def test_a_silent_server_that_had_the_port_before_does_not_stall_start_up(tmp_path):
    with Job(tmp_path, "faults.train", (1, 1), absent=[0, 1], timeout=40) as job:
        with socket.create_server(("127.0.0.1", int(job.endpoints[1].split(":")[1]))) as server:
            server.settimeout(120)
            job.start(0)
            unanswered, _ = server.accept()
        with unanswered:
            job.start(1)
            assert_identical(job.results())
