"""What a rank learns from whatever started it: its job, or that it must not train alone."""

import json
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import PADDLES, WORKER, Job, fleetrun, free_ports, launch, run
from training import Training, assert_identical, error

from paddle_collective.ops import CommunicationError, Communicator
from paddle_collective.ops.cluster import Cluster

Environment = dict[str, str]
Refusals = dict[str, dict[str, str | None]]

SBATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1"}
SRUN = SBATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
# Each with the words that show that it was recognised. $$ is the process's own id.
SEVERAL = {
    "srun": (SRUN, "PADDLE_TRAINER_ID=$SLURM_PROCID"),
    "srun --pty": (SRUN | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "$$"}, "srun"),
    "Open MPI": (
        {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"},
        "PADDLE_TRAINER_ID=$OMPI_COMM_WORLD_RANK",
    ),
    "MPICH": ({"PMI_SIZE": "2", "PMI_RANK": "1"}, "PADDLE_TRAINER_ID=$PMI_RANK"),
    "torchrun": ({"WORLD_SIZE": "2", "RANK": "0"}, "PADDLE_TRAINER_ID=$RANK"),
    "torchrun in srun": (SRUN | {"WORLD_SIZE": "2", "RANK": "1"}, "PADDLE_TRAINER_ID=$RANK"),
    "only a count": ({"PADDLE_TRAINERS_NUM": "2"}, "PADDLE_TRAINERS_NUM is 2"),
    "only a rank": ({"PADDLE_TRAINER_ID": "1"}, "PADDLE_TRAINER_ID is 1"),
}
ONE = {
    "sbatch": SBATCH,
    "sbatch that exports a size": SBATCH | {"WORLD_SIZE": "8"},
    "srun -n 1": SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
    "in the shell of srun --pty": SRUN | {"SLURM_PTY_PORT": "1"},
    "mpirun -n 1": SBATCH | {"PMI_SIZE": "1", "PMI_RANK": "0"},
    "a count of one": {"PADDLE_TRAINERS_NUM": "1", "PADDLE_TRAINER_ID": "0"},
}
APART = SRUN | {"PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:6170"}


def worker(folder: Path, function: str, **arguments: object) -> list[str]:
    return [str(WORKER), str(folder), function, repr(arguments)]


def results_in(folder: Path) -> list[object]:
    return [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("result.*"))]


@pytest.fixture(scope="module")
def refusals(tmp_path_factory: pytest.TempPathFactory) -> Refusals:
    environments = {name: env for name, (env, _) in SEVERAL.items()} | ONE | {"apart": APART}
    folder = tmp_path_factory.mktemp("refusals")
    return run(folder, "launched.refusals", (1,), environments=environments)[0]


@pytest.mark.xdist_group("refusals")
@pytest.mark.parametrize("name", SEVERAL)
def test_one_of_several_tasks_is_told_how_to_start(refusals: Refusals, name: str) -> None:
    [message] = set(refusals[name].values())
    assert SEVERAL[name][1] in message
    assert "fleetrun --host 127.0.0.1 --nproc_per_node 2" in message


@pytest.mark.xdist_group("refusals")
@pytest.mark.parametrize("name", ONE)
def test_one_process_in_a_larger_allocation_trains_alone(refusals: Refusals, name: str) -> None:
    assert refusals[name]["fleet"] is refusals[name]["threads"] is None
    assert "no launcher started this process" in refusals[name]["transpile"]


@pytest.mark.xdist_group("refusals")
def test_tasks_train_apart_in_the_way_that_the_refusal_advises(refusals: Refusals) -> None:
    assert "PADDLE_TRAINER_ENDPOINTS=127.0.0.1:6170" in refusals["srun"]["fleet"]
    assert set(refusals["apart"].values()) == {None}


def assert_trained_together(ranks: list) -> None:
    alone = Training().start().train().parameters()
    for way in (0, 1):
        assert_identical([rank[way] for rank in ranks])
        assert error(ranks[0][way], alone) < 1e-5


def test_tasks_that_are_given_endpoints_train_together(tmp_path: Path) -> None:
    assert_trained_together(run(tmp_path, "launched.train_both_ways", env=SRUN))


def test_fleetruns_ranks_train_together_under_srun_with_endpoints_in_a_file(tmp_path: Path) -> None:
    env = SRUN | {"PADDLE_ENV_LIMIT_LEN": "10"}
    ranks = launch(2, tmp_path, "launched.train_both_ways", env=env)
    assert [has_variable for *_, has_variable in ranks] == [False, False]
    assert_trained_together(ranks)


def test_the_file_serves_a_communicator_and_the_doctor_without_paddle(tmp_path: Path) -> None:
    ranks = launch(2, tmp_path, "meeting.on_one_host", env={"PADDLE_ENV_LIMIT_LEN": "10"})
    for everyone, finding, has_paddle in ranks:
        assert (everyone, has_paddle) == ([0, 1], False)
        assert "has data from all 2 ranks" in finding


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read"),
        ('{"PADDLE_TRAINER_END', "cannot be read"),
        ("[]", "cannot be read"),
        (json.dumps({"POD_NAME": "theirs", "PADDLE_TRAINER_ENDPOINTS": "a:1"}), "another launcher"),
    ],
)
def test_a_spoiled_file_of_endpoints_is_named(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, content: str | None, words: str
) -> None:
    file = tmp_path / "backup_env.0.json"
    if content is not None:
        file.write_text(content)
    monkeypatch.setenv("PADDLE_BACKUP_ENV_PATH", str(file))
    monkeypatch.setenv("POD_NAME", "ours")
    with pytest.raises(ValueError, match=f"backup_env.0.json.*{words}.*--log_dir"):
        Cluster.describe()


@pytest.mark.parametrize("paddle", ["pir", pytest.param("2.6", marks=pytest.mark.exhaustive)])
def test_a_communicator_follows_init_parallel_env(tmp_path: Path, paddle: str) -> None:
    script = worker(tmp_path, "launched.beside_paddles_store", is_store_first=True)
    fleetrun(2, tmp_path, *script, python=PADDLES[paddle][0])
    assert results_in(tmp_path) == [[3, 3]] * 2


def test_init_parallel_env_follows_a_communicator(tmp_path: Path) -> None:
    sums = run(tmp_path, "launched.beside_paddles_store", patience=60, is_store_first=False)
    assert sums == [[3, 3]] * 2


@pytest.mark.parametrize(
    ("first", "second", "meet"),
    [
        # The log of an id with a slash is elsewhere, so that id comes from the command line.
        (["--job_id", "a.1"], ["--job=team/b"], False),
        pytest.param(["--job_id", "team/a"], ["--job=team/a"], True, marks=pytest.mark.exhaustive),
        pytest.param(["--job_id", "a"], [], False, marks=pytest.mark.exhaustive),
        pytest.param([], ["--job_id", "default"], True, marks=pytest.mark.exhaustive),
    ],
)
def test_two_launchers_meet_only_with_the_same_job_id(
    tmp_path: Path, first: list[str], second: list[str], meet: bool
) -> None:
    script = worker(tmp_path, "meeting.meet_over_gloo", timeout=20 if meet else 1)
    job = {"ips": "127.0.0.2,127.0.0.3", "port": free_ports()}
    with ThreadPoolExecutor() as pool:
        launchers = [
            pool.submit(fleetrun, 1, tmp_path, *options, *script, host=host, **job)
            for options, host in ((first, "127.0.0.2"), (second, "127.0.0.3"))
        ]
    for launcher in launchers:
        launcher.result()
    if meet:
        assert results_in(tmp_path) == [[0, 1]] * 2
    else:
        assert ["There is no connection" in each for each in results_in(tmp_path)] == [True] * 2


@pytest.mark.parametrize(
    ("ids", "meet"),
    [
        (("logged a", "set a"), True),
        (("logged a", "set b"), False),
        (("logged a", "unknown"), True),
        (("unknown", "logged a"), True),
        (("set a", "unknown"), False),
    ],
    ids=str,
)
def test_a_rank_that_cannot_learn_the_launchers_id_is_let_in(
    tmp_path: Path, ids: tuple[str, str], meet: bool
) -> None:
    def environment(rank: int) -> Environment:
        how, _, job_id = ids[rank].partition(" ")
        if how == "logged":
            (tmp_path / f"{job_id}.pod{rank}.log").touch()
        given = {"PADDLE_JOB_ID": job_id} if how == "set" else {}
        return {"PADDLE_LOG_DIR": str(tmp_path), "POD_NAME": f"pod{rank}", **given}

    with Job(tmp_path, "meeting.meet", (1, 1), absent=[0, 1], timeout=20 if meet else 0.5) as job:
        for rank in (0, 1):
            job.start(rank, env=environment(rank))
        assert [each == [0, 1] for each in job.results()] == [meet] * 2
    assert job.log(1).count("has another job id") == (not meet)


def test_a_second_rank_0_on_the_same_endpoint_is_refused(tmp_path: Path) -> None:
    (tmp_path / "ready.1").touch()
    with Job(tmp_path, "meeting.meet", (1, 1), absent=[1], timeout=60) as job:
        with socket.create_server(("127.0.0.1", int(job.endpoints[1].split(":")[1]))) as server:
            server.settimeout(60)
            server.accept()[0].close()  # so the first has begun
        with pytest.raises(CommunicationError, match="cannot listen on its endpoint: Address alr"):
            Communicator(0, job.endpoints, timeout=1)
