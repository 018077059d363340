import pickle
import time
from signal import SIGCONT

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
