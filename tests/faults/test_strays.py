"""What else may turn up at a job's own endpoints."""

import contextlib
import random
import socket
import struct
import time

import pytest
from harness import Job
from training import Training, assert_identical, error


def header(body_bytes, rank=1, kind=b"PDC3"):
    return struct.pack("<4sIQQQ", kind, body_bytes, 0, 0, rank)


def pester(stack, endpoint):
    """The connections stay open until the stack closes."""
    noise = random.Random(endpoint)
    words = [b"", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", header(2**32 - 1), header(5)[:9]]
    words += [header(5, rank) + b"other" for rank in (0, 1, 2**40)]
    words += [header(2**32 - 1, kind=b"QDC3"), *(noise.randbytes(2**n) for n in range(17))]
    address, port = endpoint.split(":")
    for each in [*words, *[b""] * 100]:
        connection = stack.enter_context(socket.create_connection((address, port)))
        with contextlib.suppress(ConnectionError):
            connection.sendall(each)


def other_jobs_rank(tmp_path, job):
    """The rank 0 of a job that has this job's rank 1's endpoint, and one of its own."""
    (tmp_path / "other").mkdir(exist_ok=True)
    other = Job(tmp_path / "other", "faults.train", (1, 1), absent=[0, 1], timeout=1)
    other.endpoints[1] = job.endpoints[1]
    with other:
        other.start(0)
        assert other.exit_code(0) == 1
    assert f"for {other.name(1)} in the startup program. There is no connection" in other.log(0)


@pytest.mark.parametrize("backend", ["shm", pytest.param("gloo", marks=pytest.mark.exhaustive)])
def test_strays_before_and_during_training_leave_it_unharmed(tmp_path, backend):
    job = Job(tmp_path, "faults.train_until_told", (1, 1), absent=[0], backend=backend)
    with job, contextlib.ExitStack() as stack:
        job.await_log(1, "starting")
        time.sleep(1.5)
        pester(stack, job.endpoints[1])
        other_jobs_rank(tmp_path, job)
        with pytest.raises(ConnectionRefusedError):  # only the endpoint's address is bound
            socket.create_connection(("127.0.0.2", job.endpoints[1].split(":")[1]))
        job.start(0)
        job.await_log(1, "training")
        pester(stack, job.endpoints[1])
        other_jobs_rank(tmp_path, job)
        (tmp_path / "enough").touch()
        (steps, first), (_, second) = job.results()
    assert steps > 20
    assert_identical([first, second])
    alone = Training("plain", "sgd", "float64").start().train(range(steps))
    assert error(first, alone.parameters()) < 1e-9
    assert "paddle-collective" not in job.log(0) + job.log(1)


def test_ranks_with_the_same_endpoints_and_another_job_id_never_meet(tmp_path):
    with Job(tmp_path, "faults.train", (1, 1), absent=[0, 1], timeout=2) as job:
        for rank in (0, 1):
            job.start(rank, env={"PADDLE_JOB_ID": f"job {rank}"})
        for rank in (0, 1):
            assert job.exit_code(rank) == 1
            assert f"{job.name(1 - rank)} in the startup program. There is no conn" in job.log(rank)


def test_two_jobs_on_one_host_each_train_their_own_model(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(Job(tmp_path_factory.mktemp("job"), "faults.train", (1, 1), seed=n))
            for n in (0, 1)
        ]
        for seed, job in enumerate(jobs):
            assert error(job.results()[1], Training(seed=seed).start().train().parameters()) < 1e-5
