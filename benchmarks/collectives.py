"""Communicator on one host, beside the other libraries, all called from Python."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ladder_rank import SIZES
from pair import Host, interleave, rank_environments, verdict

RANK = Path(__file__).with_name("ladder_rank.py")
ROOT = Path(sys.prefix)


class Library(NamedTuple):
    engine: str  # in engines.py
    folder: str = ""  # of its own environment, which `make bench` makes
    launcher: str = ""  # options of its mpiexec
    env: str = ""
    when_crowded: str = ""  # what it needs with more ranks than cores


# An mpiexec listens on every interface, so it gets a network that has only loopback.
ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
HYDRA = "-launcher fork -iface lo -localhost 127.0.0.1 -hosts 127.0.0.1"
LIBRARIES = {
    "ours": Library("ours"),
    "Open MPI": Library(
        "mpi",
        "openmpi",
        "--allow-run-as-root --oversubscribe --mca btl self,sm",
        when_crowded="OMPI_MCA_mpi_yield_when_idle=1",
    ),
    "MPICH": Library("mpi", "mpich", HYDRA, "FI_PROVIDER=shm UCX_TLS=self,sm"),
    "oneCCL": Library(
        "oneccl",
        "oneccl",
        HYDRA,
        # It is faster without its worker thread, which has no core here.
        "I_MPI_FABRICS=shm CCL_KVS_IFACE=lo CCL_WORKER_OFFLOAD=0 CCL_LOG_LEVEL=error",
        when_crowded="I_MPI_WAIT_MODE=1 I_MPI_THREAD_YIELD=2 CCL_YIELD=sched_yield",
    ),
    "DeepSpeed": Library("deepspeed", env="DS_ACCELERATOR=cpu"),
    "PyTorch Gloo": Library("torch_gloo"),
    "Paddle Gloo": Library("paddle_gloo"),
}
PEERS = list(LIBRARIES)[1:]


def _commands(library: Library, ranks: int, arguments: list[str]) -> list[tuple[list, dict]]:
    home = ROOT / library.folder
    settings = f"{library.env} {library.when_crowded if ranks > os.cpu_count() else ''}"
    env = dict(each.split("=") for each in settings.split())
    command = [home / "bin/python", RANK, library.engine, *arguments]
    if not library.launcher:
        # DeepSpeed names its shared memory by these.
        env |= {"LOCAL_SIZE": str(ranks), "MASTER_ADDR": "pdc", "MASTER_PORT": str(os.getpid())}
        return [(command, env | own) for own in rank_environments([Host()] * ranks)]
    env |= {"LD_LIBRARY_PATH": str(home / "lib"), "PATH": f"{home}/bin:{os.environ['PATH']}"}
    launcher = [home / "bin/mpiexec", *library.launcher.split(), "-n", str(ranks)]
    return [([*ISOLATED, *launcher, *command], env)]


def _remove_deepspeeds_memory() -> None:
    for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_pdc_{os.getpid()}_*"):
        file.unlink()


def _ladder(name: str, ranks: int, *only: str) -> dict[str, np.ndarray]:
    """The slowest rank's microseconds, by collective and size. An idle MPI spins, so jobs end."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stack.callback(_remove_deepspeeds_memory)
        log = Path(folder, "log")
        output = {"stdout": stack.enter_context(log.open("w")), "stderr": subprocess.STDOUT}
        jobs = []
        for command, env in _commands(LIBRARIES[name], ranks, [folder, *only]):
            job = stack.enter_context(subprocess.Popen(command, env=os.environ | env, **output))
            stack.callback(job.terminate)
            jobs.append(job)
        if any(job.wait(600) for job in jobs):
            sys.exit(f"{name} failed:\n{log.read_text()[-3000:]}")
        found = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
    return {each: np.max([rank[each] for rank in found], axis=0) for each in found[0]}


def _times(rounds: int, ranks: int, *only: str) -> dict[str, dict[str, np.ndarray]]:
    """By collective, and then by library."""
    trials = {name: partial(_ladder, name, ranks, *only) for name in LIBRARIES}
    times: dict[str, dict[str, np.ndarray]] = {}
    for name, runs in interleave(trials, rounds, warm_up=False).items():
        for each in runs[0]:
            times.setdefault(each, {})[name] = np.median([run[each] for run in runs], axis=0)
    return times


def _table(title: str, rows: dict[str, np.ndarray]) -> np.ndarray:
    """Returns how much faster we are than the best peer, by size."""
    lead = np.min([rows[name] for name in PEERS if name in rows], axis=0) / rows["ours"]
    print(f"\n{title + ', us':24}" + "".join(f"{size:12,}" for size in SIZES))
    for name, figures in rows.items():
        print(f"  {name:22}" + "".join(f"{figure:12,.1f}" for figure in figures))
    print(f"  {'best peer / ours':22}" + "".join(f"{figure:12.2f}" for figure in lead))
    return lead


def measure(rounds: int) -> None:
    times = _times(-(-rounds // 4), 2)
    allreduce, memcpy = times.pop("allreduce"), times.pop("memcpy")["ours"]
    large = np.array(SIZES) >= 64 << 10
    lead = _table("allreduce", allreduce | {"memcpy": memcpy})
    copies = (allreduce["ours"] / memcpy)[np.array(SIZES) >= 16 << 20].max()
    verdict(f"no slower at any size: {lead.min():.2f}x", lead.min() >= 1)
    verdict(f"1.5x faster from 64 KiB: {lead[large].min():.2f}x", lead[large].min() >= 1.5)
    verdict(f"at most 1.6 memcpys from 16 MiB: {copies:.2f}", copies <= 1.6)
    for name, rows in times.items():
        lead = _table(name, rows)
        small = (rows["ours"] / allreduce["ours"])[~large].max()
        verdict(f"no slower from 64 KiB: {lead[large].min():.2f}x", lead[large].min() >= 1)
        verdict(f"below that, at most 1.1x our allreduce: {small:.2f}x", small <= 1.1)
    lead = _table("allreduce, 4 ranks", _times(-(-rounds // 8), 4, "allreduce")["allreduce"])
    verdict(f"no slower at any size: {lead.min():.2f}x", lead.min() >= 1)
