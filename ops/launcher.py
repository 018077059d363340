"""What the program that started this process tells it, or lets it find out."""

import contextlib
import functools
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

ALONE = "127.0.0.1:6170"  # any endpoint will do for a job of one rank, which opens no socket
listeners: list[Callable[[str], None]] = []  # for tell_launcher()

_FOUND_OUT = "--job_id="  # as in csrc/core/control/job.h
_FLEETRUN = ("fleetrun", "paddle.distributed.launch")


class Launcher(NamedTuple):
    name: str
    size: str  # the variables that it sets
    rank: str
    on_host: str  # the number of tasks on this host


# Those that may run inside another come before it. SLURM_NTASKS would not do: a batch script has
# it too.
OTHERS = (
    Launcher("torchrun", "WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE"),
    Launcher(
        "mpirun", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    Launcher("mpirun", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    Launcher("srun", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE"),
    Launcher("mpirun", "PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
)


def under_launcher() -> bool:
    """Whether this process has been given a job, or has been started as one of several.

    If so it must not fall back on training alone: `endpoints()` gives its job, or raises.
    """
    try:
        return bool(stated_endpoints() or _sign_of_peers())
    except ValueError:
        return True


def endpoints() -> str:
    if stated := stated_endpoints():
        return stated
    script = sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else "train.py"
    fleetrun = f"    fleetrun --host 127.0.0.1 --nproc_per_node 2 {shlex.quote(script)}\n"
    if not (sign := _sign_of_peers()):
        raise ValueError(
            "no endpoints were given, and no launcher started this process. Start it with\n"
            f"{fleetrun}or with `paddle-collective run`, or pass rank= and endpoints=."
        )
    rank, apart, meet = "<its rank>", "", "Start a single launcher:"
    for other in other_launchers()[:1]:
        rank = f"${other.rank}"
        task = f"paddle-collective run {shlex.quote(script)}"
        meet = f"Let each task be `{task}`, and they meet. Or start a single launcher:"
        apart = f"\nIf they are meant to train apart, set PADDLE_TRAINER_ENDPOINTS={ALONE}."
    raise ValueError(
        f"{sign}, but it has no endpoints, so each would train alone. {meet}\n"
        f"{fleetrun}or one on each host, with --ips A,B --start_port 6170 and its own address as "
        "--host. Or keep the tasks, and set in each\n"
        f"    PADDLE_TRAINER_ID={rank} PADDLE_TRAINER_ENDPOINTS=<address:port of every rank, "
        f"with commas>{apart}"
    )


def job_id() -> str:
    """PADDLE_JOB_ID; or else fleetrun's --job_id, marked as such; or else nothing."""
    if given := os.environ.get("PADDLE_JOB_ID"):
        return given
    folder, pod = os.environ.get("PADDLE_LOG_DIR"), os.environ.get("POD_NAME")
    return _id_of_fleetrun(folder, pod) if folder and pod else ""


def stated_endpoints() -> str:
    if stated := os.environ.get("PADDLE_TRAINER_ENDPOINTS"):
        return stated
    backup = os.environ.get("PADDLE_BACKUP_ENV_PATH")
    return _endpoints_in(backup, os.environ.get("POD_NAME")) if backup else ""


# What comes from the log folder is read once, because it may be cleared while the job runs.
@functools.cache
def _endpoints_in(backup: str, pod: str | None) -> str:
    """fleetrun leaves a long list out of the environment. Paddle's reader would import Paddle."""
    try:
        saved = json.loads(Path(backup).read_bytes())
        if saved.get("POD_NAME") == pod:
            return str(saved.get("PADDLE_TRAINER_ENDPOINTS", ""))
        fault = "has been overwritten by another launcher"
    except (OSError, ValueError, AttributeError) as error:
        fault = f"cannot be read ({error})"
    raise ValueError(
        f"the launcher left the endpoints in {backup}, which {fault}. Give each launcher a "
        "--log_dir of its own, and leave its files there."
    )


def _sign_of_peers() -> str | None:
    for other in other_launchers()[:1]:
        return f"{other.name} started this process as one of {_number(other.size)} ({other.size})"
    for name, alone in (("PADDLE_TRAINERS_NUM", 1), ("PADDLE_TRAINER_ID", 0)):
        if _number(name) > alone:
            return f"{name} is {_number(name)}, so this process is one of several"
    return None


def other_launchers() -> list[Launcher]:
    """Those that have started this process as one of several tasks."""
    # Under `srun --pty bash` only one task has the terminal, and what is typed there runs once.
    is_typed = "SLURM_PTY_PORT" in os.environ and _number("SLURM_TASK_PID") != os.getpid()
    found = (each for each in OTHERS if _number(each.size) > 1 and each.rank in os.environ)
    return [each for each in found if not (is_typed and each.name == "srun")]


def _number(variable: str) -> int:
    try:
        return int(os.environ.get(variable, ""))
    except ValueError:
        return 0


@functools.cache
def _id_of_fleetrun(folder: str, pod: str) -> str:
    """It does not export the id. But it names a log after that and its own random POD_NAME."""
    ending = f".{pod}.log"
    with contextlib.suppress(OSError):
        if len(logs := [name for name in os.listdir(folder) if name.endswith(ending)]) == 1:
            return _FOUND_OUT + logs[0].removesuffix(ending)
    with contextlib.suppress(OSError):
        for words in _commands_of_ancestors():
            for at, word in enumerate(words):
                if os.path.basename(word) in _FLEETRUN:
                    return _FOUND_OUT + _id_among(iter(words[at + 1 :]))
    return ""


def _commands_of_ancestors() -> Iterator[list[str]]:
    pid = os.getppid()
    while pid > 0:
        process = Path("/proc", str(pid))
        yield os.fsdecode((process / "cmdline").read_bytes()).split("\0")
        pid = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])


def _id_among(arguments: Iterator[str]) -> str:
    """All of fleetrun's options take a value and may be cut short. The script's own follow."""
    found = "default"
    while (option := next(arguments, "")).startswith("--") and option != "--":
        name, has_value, value = option.partition("=")
        if not has_value:
            value = next(arguments, "")
        if "--job_id".startswith(name):
            found = value
    return found


def tell_launcher(stage: str) -> None:
    """How far a rank of an elastic job has come: "elastic", "member", and then "finished"."""
    for each in listeners:
        each(stage)
