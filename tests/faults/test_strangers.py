"""A process without the job's key neither joins a job, nor learns of it, nor ends it."""

import json
import re
import subprocess
import sys
import time

import pytest
import stranger
from faults.seeds import can_make_hosts, network_of
from harness import TESTS, Job, clean_env, preloaded
from training import Training, assert_identical, error

OTHER_KEY = {"PADDLE_COLLECTIVE_KEY": "the-key-of-another-user"}
WAYS_OUT = "shared home.*copy one's key file.*set PADDLE_COLLECTIVE_KEY"
FIRST_PORT = 6170
needs_root = pytest.mark.skipif(not can_make_hosts(), reason="needs root and iproute2")

# Gloo's own listeners last for microseconds. With this, the stranger is the first to call each.
SLOW_LISTEN = r"""
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int listen(int socket, int backlog) {
  const int result = syscall(SYS_listen, socket, backlog);
  const char* pause = getenv("PAUSE_AFTER_LISTEN");
  if (result == 0 && pause && *pause) usleep(100000);
  return result;
}
"""


@pytest.fixture(scope="module")
def slow_listen(tmp_path_factory):
    return preloaded(tmp_path_factory.mktemp("listen"), SLOW_LISTEN)


@needs_root
@pytest.mark.parametrize("paddle", ["pir", "2.6"])
@pytest.mark.parametrize("times", [6, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_a_stranger_that_calls_every_socket_gets_only_refusals(
    tmp_path, slow_listen, times, paddle
):
    options = {"paddle": paddle, "env": slow_listen, "times": times, "first_port": FIRST_PORT}
    with (
        network_of([1]) as prefix,
        Job(tmp_path, "strangers.start_up", (1, 1, 2), absent=range(3), **options) as job,
    ):
        inside = ["ip", "netns", "exec", f"{prefix}1"]
        command = [*inside, sys.executable, TESTS / "faults/stranger.py", f"{prefix}1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, env=clean_env(), **pipes) as caller:
            try:
                assert caller.stderr.readline() == "calling\n"
                for rank in range(3):
                    job.start(rank, inside)
                results = job.results(900)
            finally:
                (tmp_path / "enough").touch()
            printed, complaints = caller.communicate()
    assert results == [[[turn, turn + 1, turn + 2] for turn in range(times)]] * 3
    assert not complaints
    report = json.loads(printed)
    assert report["heard"] == [stranger.REFUSAL.hex()]
    endpoints = sum(FIRST_PORT <= port < FIRST_PORT + 3 * times for port in report["ports"])
    unix = report["ports"].count(0)
    # In each start-up: two endpoints, one unix socket, and for Gloo one of ours and two of its own.
    assert endpoints >= times and unix >= times // 3
    assert len(report["ports"]) - endpoints - unix > times


@pytest.mark.parametrize("taken", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_a_rank_started_first_without_the_key_gets_nothing_and_the_real_one_joins(tmp_path, taken):
    (tmp_path / "other").mkdir()
    waiting = 1 - taken
    with Job(tmp_path, "faults.train", (1, 1), absent=[0, 1]) as job:
        with Job(tmp_path / "other", "faults.train", (1, 1), absent=[0, 1], seed=1) as impostor:
            impostor.endpoints = job.endpoints
            impostor.start(taken, env=OTHER_KEY)
            job.start(waiting)
            job.await_log(waiting, "has another key")
            impostor.await_log(taken, "has another key")
            job.start(taken)
            assert job.exit_code(taken) == 1
            assert f"{job.name(taken)} cannot listen on its endpoint" in job.log(taken)
            assert impostor.processes[taken].poll() is None
        job.start(taken)
        ranks = job.results()
    assert_identical(ranks)
    assert error(ranks[0], Training().start().train().parameters()) < 1e-5


@needs_root
def test_machines_with_keys_of_their_own_both_say_so_and_a_copy_of_the_file_mends_it(tmp_path):
    files = [tmp_path / f"home.{rank}/paddle-collective/key" for rank in (0, 1)]

    def start(job):
        job.endpoints = [f"10.77.0.{host}:{FIRST_PORT}" for host in (1, 2)]
        for rank in (0, 1):
            home = {"XDG_CONFIG_HOME": str(files[rank].parents[1])}
            job.start(rank, ["ip", "netns", "exec", f"{prefix}{rank + 1}"], home)

    with network_of((1, 2)) as prefix:
        with Job(tmp_path, "meeting.meet_over_gloo", (1, 2), absent=[0, 1], timeout=2) as job:
            start(job)
            for rank, raised in enumerate(job.results()):
                for said in (raised, job.log(rank)):
                    assert re.search(f"has another key.*from {files[rank]}.*{WAYS_OUT}", said)
                    assert not any(file.read_text().strip() in said for file in files)
        files[1].write_bytes(files[0].read_bytes())
        with Job(tmp_path, "meeting.meet_over_gloo", (1, 2), absent=[0, 1], timeout=60) as job:
            start(job)
            assert job.results() == [[0, 1]] * 2


def test_the_doctor_fails_within_seconds_on_every_rank_if_keys_differ(tmp_path):
    with Job(tmp_path, "meeting.check_peers", (1, 1, 1), absent=[2]) as job:
        job.start(2, env=OTHER_KEY)
        began = time.monotonic()
        for finding in job.results():
            assert re.match(f"FAIL.*has another key.*{WAYS_OUT}", finding)
    assert time.monotonic() - began < 30
