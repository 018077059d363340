"""transpile() tunes its process, says so, and overrides nothing that the user has set."""

import pytest
from harness import Job

from paddle_collective.ops.process import processor

IS_AMD = processor()["vendor_id"] == "AuthenticAMD" and "avx2" in processor()["flags"].split()
FEW_FAULTS = 20


def alone(folder, function="state", env=None, **arguments):
    with Job(folder, f"tuning.{function}", (1,), absent=[0], env=env, **arguments) as job:
        job.start(0, prefix=["env"])  # a process of its own, and no fork of one that has Paddle
        return job.results()[0]


@pytest.mark.parametrize("paddle", ["pir", "2.6"])
def test_a_job_of_one_rank_is_tuned(tmp_path, paddle):
    found = alone(tmp_path, paddle=paddle)
    assert found["flags"] == [True, 2**-9] and found["faults"] < FEW_FAULTS and not found["leaks"]
    assert ("MKL runs its" in found["explained"]) == IS_AMD
    assert found["path"] in (5, 7) or not IS_AMD
    assert "one fused kernel" in found["explained"] and "program order" in found["explained"]


def test_it_can_be_turned_off(tmp_path):
    found = alone(tmp_path, env={"PADDLE_COLLECTIVE_TUNE": " False\r"})
    assert found["flags"] == [False, 0] and found["faults"] > FEW_FAULTS
    assert found["path"] == 0 or not IS_AMD
    assert "off, by PADDLE_COLLECTIVE_TUNE" in found["explained"]


def test_a_bad_value_is_refused(tmp_path):
    refusal = alone(tmp_path, env={"PADDLE_COLLECTIVE_TUNE": "fast"})
    assert refusal == "PADDLE_COLLECTIVE_TUNE must be 0 or 1, not 'fast'."


def test_what_the_user_has_set_stays(tmp_path):
    env = {"MALLOC_TRIM_THRESHOLD_": "4096", "MKL_CBWR": "COMPATIBLE"}
    env["FLAGS_enable_pir_in_executor_trace_run"] = "0"
    found = alone(tmp_path, env=env, before="set_flags")
    assert found["flags"] == [False, 0.5] and found["faults"] > FEW_FAULTS and found["path"] < 5
    assert all(name in found["explained"] for name in env)


@pytest.mark.skipif(not IS_AMD, reason="MKL needs no help on this processor")
def test_explain_says_when_it_came_too_late_and_the_advice_works(tmp_path):
    explained = alone(tmp_path, before="a product")["explained"]
    name, value = explained.partition("too late")[2].partition(" set ")[2].split()[0].split("=")
    assert alone(tmp_path, env={name: value}, before="a product")["path"] == int(value) >= 5


def test_a_program_is_printed_only_after_a_change_and_never_runs_stale(tmp_path):
    assert alone(tmp_path, "changes") == [111, 112, 102, 103, 107, 108]
