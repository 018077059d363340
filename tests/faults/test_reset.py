import pickle
import time
from signal import SIGCONT

import pytest
from harness import Job


def test_a_connection_that_is_reset_under_gloos_own_thread_raises_and_does_not_abort(tmp_path):
    with Job(tmp_path, "reset.answering_the_dead", (1, 2)) as job:
        job.await_log(0, "posted")
        time.sleep(0.1)
        (tmp_path / "stopped").touch()
        job.exit_code(1)
        job.processes[0].send_signal(SIGCONT)
        assert job.exit_code(0) == 0, job.log(0)
    assert f"{job.name(1)} died" in pickle.loads((tmp_path / "result.0").read_bytes())


@pytest.mark.parametrize("grouped", [False, True])
def test_a_rank_that_wakes_late_names_the_first_cause_and_no_rank_that_ended_of_it(
    tmp_path, grouped
):
    with Job(tmp_path, "reset.waking_to_a_failed_job", (1, 1, 1), grouped=grouped) as job:
        job.await_log(2, "sleeping")
        time.sleep(0.1)
        (tmp_path / "stopped").touch()
        assert job.exit_code(0) == job.exit_code(1) == 0
        job.processes[2].send_signal(SIGCONT)
        assert job.exit_code(2) == 0, job.log(2)
    assert "(Reported by rank 1.)" in pickle.loads((tmp_path / "result.2").read_bytes())
