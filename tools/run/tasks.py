"""What srun, mpirun, torchrun or Kubernetes has told this task, and whether that fits together."""

import os
import re
import socket
import struct
from contextlib import suppress
from typing import NamedTuple, NoReturn

from ...ops.cluster import MAX_RANKS
from ...ops.launcher import OTHERS, Launcher, other_launchers

_PADDLE = Launcher("Paddle's launcher", "PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ID", "")
# These tell a job from others that meet on the same host.
_JOB_IDS = {
    "torchrun": ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    "mpirun": ("MASTER_PORT", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    "srun": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
}


class Task(NamedTuple):
    launcher: str
    rank: int
    size: int
    first_host: str  # where rank 0 is
    job: str
    variables: str  # for messages


def own_task() -> Task | None:
    """None unless this process is one of several."""
    for each in OTHERS:
        typed = os.environ.get(each.size, "").strip()
        if typed and not typed.isdecimal():
            _refuse(f"{each.size} must be a whole number", each)
        if typed and int(typed) > 1 and each.rank not in os.environ:
            _refuse(f"{each.size} says that there are several tasks, but not which this is", each)
    if not (launchers := other_launchers()):
        if os.environ.get("RANK", "0").strip() != "0" and "MASTER_ADDR" in os.environ:
            _refuse("RANK says that there are several tasks, but not how many", OTHERS[0])
        return None
    own, place = launchers[0], _place(launchers[0])
    # torchrun and mpirun may well run inside srun, and then number their tasks anew.
    is_by_hand = own is OTHERS[0] and "TORCHELASTIC_RUN_ID" not in os.environ
    for other in launchers[1:] if is_by_hand else ():
        if _place(other) != place:
            _refuse("two launchers' variables disagree", own, other)
    if "PADDLE_TRAINER_ENDPOINTS" not in os.environ or _PADDLE.rank in os.environ:
        for name, number in zip((_PADDLE.rank, _PADDLE.size), place, strict=True):
            is_inside = "POD_NAME" in os.environ and "PADDLE_LOCAL_RANK" in os.environ  # fleetrun's
            if os.environ.get(name, str(number)).strip() != str(number) and not is_inside:
                _refuse("two launchers' variables disagree", own, _PADDLE)
    ids = [os.environ.get(name, "") for name in ("PADDLE_JOB_ID", *_JOB_IDS[own.name])]
    name = "a launcher" if is_by_hand else own.name
    return Task(name, *place, _first_host(own), repr([*ids, _proxy(own)]), _shown(own))


def _shown(*launchers: Launcher) -> str:
    names = (name for each in launchers for name in (each.rank, each.size))
    return ", ".join(f"{n}={os.environ[n]}" if n in os.environ else f"no {n}" for n in names)


def _refuse(fault: str, *launchers: Launcher) -> NoReturn:
    raise ValueError(
        f"{fault}: {_shown(*launchers)}. Correct them, or unset those that are left from another "
        "job."
    )


def _place(launcher: Launcher) -> tuple[int, int]:
    rank, size = os.environ[launcher.rank].strip(), int(os.environ[launcher.size])
    if not rank.isdecimal() or not int(rank) < size <= MAX_RANKS:
        _refuse(f"a rank must be below the number of tasks, and that at most {MAX_RANKS}", launcher)
    return int(rank), size


def _is_on_one_host(launcher: Launcher) -> bool:
    return os.environ.get(launcher.on_host, "").strip() == os.environ[launcher.size].strip()


def _first_host(launcher: Launcher) -> str:
    if _is_on_one_host(launcher) or "PADDLE_TRAINER_ENDPOINTS" in os.environ:
        return "127.0.0.1"
    if launcher.name == "srun" and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        return first_node(nodes)
    if address := os.environ.get("MASTER_ADDR", "").strip().strip("[]"):
        return address
    how = "`mpirun -x MASTER_ADDR=HOST`, or -genv" if launcher.name == "mpirun" else "MASTER_ADDR"
    raise ValueError(
        f"this task has {_shown(launcher)}, but nothing says where rank 0 is. Give all tasks the "
        f"name or address of its host, by {how}."
    )


def first_node(nodes: str) -> str:
    """Of a list as SLURM writes it, such as `rack[1-2]n[03,07],other`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _proxy(launcher: Launcher) -> int:
    """MPICH gives a job no name. But on one host, all its tasks talk to one process."""
    if launcher.size == "PMI_SIZE" and _is_on_one_host(launcher):
        with (
            suppress(OSError, KeyError, ValueError),
            socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as line,
        ):
            peer = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
            return int(struct.unpack("3i", peer)[0])
    return 0
