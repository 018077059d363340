"""The tasks of another launcher meet, with the variables that each launcher sets."""

import json
import secrets
import subprocess
import sys

import pytest
from harness import clean_env

from paddle_collective.tools.run.tasks import first_node

SCRIPT = """
import json, os, numpy
from paddle_collective.ops import Communicator
with Communicator.from_env() as ranks:
    total = ranks.all_reduce(numpy.array(ranks.rank + 1))
names = "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_RANK", "PADDLE_CURRENT_ENDPOINT"
print(json.dumps([int(total), *map(os.environ.get, names)]))
"""
# The first has the rank.
LAUNCHERS = {
    "Kubernetes": "RANK={} WORLD_SIZE=3 MASTER_ADDR=localhost MASTER_PORT={job}",
    "torchrun in srun": (
        "RANK={} WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 TORCHELASTIC_RUN_ID={job} MASTER_ADDR=far.invalid "
        "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0"
    ),
    "Open MPI": (
        "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 "
        "PMIX_NAMESPACE={job}"
    ),
    "MPICH on hosts": "PMI_RANK={} PMI_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={job}",
    "srun": (
        "SLURM_PROCID={} SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=2,1 SLURM_JOB_ID={job} "
        "SLURM_STEP_NODELIST=127.0.0.[1-2]"
    ),
}


def tasks(folder, *settings, options=(), timeout=30):
    """The exit status and the output of each."""
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "paddle_collective.tools", "run", *options, "train.py"]
    job, started = secrets.randbelow(60000), []
    for each in settings:
        own = dict(word.split("=") for word in each.replace("{job}", str(job)).split())
        env = clean_env(PADDLE_COLLECTIVE_TIMEOUT=str(timeout), **own)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes))
    try:
        outputs = [each.communicate(timeout=60)[0] for each in started]
        return [(each.returncode, output) for each, output in zip(started, outputs, strict=True)]
    finally:
        for each in started:
            each.kill()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_tasks_meet_and_get_paddles_variables(tmp_path, launcher):
    ends = tasks(tmp_path, *(LAUNCHERS[launcher].replace("{}", str(rank)) for rank in range(3)))
    for rank, (status, output) in enumerate(ends):
        assert status == 0, output
        *found, endpoint = json.loads(output)
        assert found == [6, str(rank), "3", str(rank)] and endpoint.startswith("127.0.0.1:")


AT = " MASTER_ADDR=127.0.0.1 MASTER_PORT={job}"


@pytest.mark.parametrize(
    "variables",
    [
        ("RANK=0 WORLD_SIZE=2", "RANK=1 WORLD_SIZE=3"),
        ("RANK=0 WORLD_SIZE=2", "RANK=0 WORLD_SIZE=2"),
        ("RANK=0 WORLD_SIZE=3", "RANK=1 WORLD_SIZE=3", "RANK=1 WORLD_SIZE=3"),
    ],
)
def test_tasks_that_disagree_are_all_shown_the_variables(tmp_path, variables):
    for status, output in tasks(tmp_path, *(each + AT for each in variables)):
        assert status == 1 and "the tasks' variables disagree" in output
        assert all(each.replace(" ", ", ") in output for each in variables[-2:])


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (
            "RANK=2 WORLD_SIZE=2" + AT,
            "below the number of tasks, and that at most 4096: RANK=2, WOR",
        ),
        ("RANK=0 WORLD_SIZE=two", "WORLD_SIZE must be a whole number: RANK=0, WORLD_SIZE=two"),
        ("WORLD_SIZE=2", "no RANK, WORLD_SIZE=2"),
        ("RANK=1" + AT, "RANK=1, no WORLD_SIZE"),
        ("RANK=1 WORLD_SIZE=2", "nothing says where rank 0 is"),
        (
            "RANK=0 WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2",
            "disagree: RANK=0, WORLD_SIZE=4, OMPI_COMM_WORLD_RANK=1, OMPI_COMM_WORLD_SIZE=2",
        ),
        (
            "RANK=1 WORLD_SIZE=2 PADDLE_TRAINERS_NUM=4" + AT,
            "no PADDLE_TRAINER_ID, PADDLE_TRAINERS_NUM=4",
        ),
    ],
)
def test_a_task_whose_own_variables_disagree_shows_them(tmp_path, variables, words):
    [(status, output)] = tasks(tmp_path, variables)
    assert status == 1 and words in output


def test_options_that_could_have_no_effect_are_refused(tmp_path):
    [(status, output)] = tasks(tmp_path, "RANK=0 WORLD_SIZE=2" + AT, options=["--restarts", "1"])
    assert status == 1 and "--restarts can have no effect" in output


def test_a_task_with_another_key_is_refused_and_learns_nothing(tmp_path):
    variables = (
        f"RANK={n} WORLD_SIZE=2 PADDLE_COLLECTIVE_KEY={str(n) * 16}" + AT for n in range(2)
    )
    first, second = tasks(tmp_path, *variables, timeout=3)
    assert first[0] == second[0] == 1
    assert "waits for rank 1, in vain" in first[1] and "has another key" in second[1]


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("a,b", "a"), ("n[03-07,09],m1", "n03"), ("r[1,2]n[10-12],x[1-2]", "r1n10")],
)
def test_the_first_node_of_a_list(nodes, first):
    assert first_node(nodes) == first
