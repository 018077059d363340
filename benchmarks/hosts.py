"""An allreduce among many hosts on 1 Gbit: what a host sends, and the time beside peers."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import engines
import numpy as np
from ladder_rank import SIZES, Ladder
from link import BYTES_A_SECOND, can_make_link, slow_link
from pair import Host, interleave, rank_environments, verdict

TIMED = tuple(size for size in SIZES if size <= 16 << 20 and size != 5_000_000)
BATCH_SECONDS = 0.03  # far longer than the burst that a link saves up between two batches
COUNTED = {4: 40, 64 << 10: 40, 16 << 20: 5}  # with the calls of each
# With its engine, and its backend if it is ours.
LIBRARIES = {
    "ours, Gloo": ("ours", "gloo"),
    "ours, libfabric": ("ours", "libfabric"),
    "Open MPI": ("mpi", ""),
    "PyTorch Gloo": ("torch_gloo", ""),
}
OPEN_MPI = Path(sys.prefix, "openmpi")


def _commands(library: str, hosts: Sequence[Host], arguments: list) -> list[tuple[list, dict]]:
    engine, backend = LIBRARIES[library]
    words = [__file__, engine, *arguments]
    if engine != "mpi":
        places = zip(hosts, rank_environments(hosts), strict=True)
        chosen = {"PADDLE_COLLECTIVE_BACKEND": backend}
        return [([*host.prefix, sys.executable, *words], own | chosen) for host, own in places]
    options = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp"
    options += " --mca btl_tcp_if_include link0 --mca mpi_yield_when_idle 1"
    ranks = [
        w for host in hosts for w in (":", "-n", "1", *host.prefix, OPEN_MPI / "bin/python", *words)
    ]
    # Its ranks must reach the launcher, which is on the first host.
    env = {"PMIX_MCA_ptl_base_if_include": "link0", "PMIX_MCA_ptl_tcp_if_include": "link0"}
    env |= {
        "LD_LIBRARY_PATH": str(OPEN_MPI / "lib"),
        "PATH": f"{OPEN_MPI}/bin:{os.environ['PATH']}",
    }
    return [([*hosts[0].prefix, OPEN_MPI / "bin/mpiexec", *options.split(), *ranks[1:]], env)]


def _job(library: str, hosts: Sequence[Host], task: str) -> np.ndarray:
    """The most of any rank."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        log, jobs = Path(folder, "log"), []
        output = {"stdout": stack.enter_context(log.open("w")), "stderr": subprocess.STDOUT}
        for command, env in _commands(library, hosts, [folder, task]):
            jobs.append(
                stack.enter_context(subprocess.Popen(command, env=os.environ | env, **output))
            )
            stack.callback(jobs[-1].terminate)
        if any(job.wait(600) for job in jobs):
            sys.exit(f"{library} failed:\n{log.read_text()[-3000:]}")
        return np.max(
            [json.loads(each.read_text()) for each in Path(folder).glob("*.json")], axis=0
        )


def _traffic() -> None:
    print(f"\n{'hosts':>7}{'TCP segments: 4 bytes':>24}{'64 KiB':>9}{'16 MiB: bytes / least':>24}")
    segments, shares = {}, []
    for count in (4, 11, 32):
        with slow_link(count=count) as hosts:
            (*segments[count], _), (*_, sent) = _job("ours, Gloo", hosts, "count").T
        shares.append(sent / (16 << 20) / (2 * (count - 1) / count))
        print(f"{count:7}{segments[count][0]:24.1f}{segments[count][1]:9.1f}{shares[-1]:24.3f}")
    growth = max(np.divide(segments[32], segments[4]))
    verdict(f"from 4 to 32 hosts they grow at most 3x: {growth:.2f}", growth <= 3)
    verdict(f"at most 1.05x the least bytes: {max(shares):.3f}", max(shares) <= 1.05)


def _times(count: int, libraries: Sequence[str], rounds: int) -> dict[str, np.ndarray]:
    with slow_link(count=count) as hosts:
        trials = {name: partial(_job, name, hosts, "time") for name in libraries}
        runs = interleave(trials, rounds, warm_up=False)
    print(f"\n{f'{count} hosts, us':22}" + "".join(f"{size:12,}" for size in TIMED))
    for name, each in (
        times := {name: np.median(each, axis=0) for name, each in runs.items()}
    ).items():
        print(f"  {name:20}" + "".join(f"{figure:12,.0f}" for figure in each), flush=True)
    return times


def measure(rounds: int) -> None:
    # Not at the top: Open MPI's ranks run this file too, in an environment of their own.
    from paddle_collective.ops.cost_model import CostModel
    from paddle_collective.ops.profile import Curve, Machine, Profile

    if not can_make_link("hosts"):
        return
    _traffic()
    rounds, ours = -(-rounds // 8), [*LIBRARIES][:2]
    pair = _times(2, ours, rounds)
    share = TIMED[-1] / BYTES_A_SECOND / pair[ours[1]][-1] * 1e6
    verdict(f"libfabric reaches 90% of the link: {share:.1%}", share >= 0.9)
    curve = Curve(TIMED, tuple(pair[ours[0]] / 1e6))
    model = CostModel(Profile(2, 2, Machine(0, 0, 0, 0), {"all_reduce": curve}))
    for count in (8, 16):
        times = _times(count, [*LIBRARIES], rounds)
        for name in ours:
            lead = np.minimum(times["Open MPI"], times["PyTorch Gloo"]) / times[name]
            verdict(f"{name} is no slower at any size: {lead.min():.2f}x", lead.min() >= 1)
        if count == 8:
            predicted = [1e6 * model.seconds("all_reduce", size, count) for size in TIMED]
            errors = predicted / times[ours[0]] - 1
            print(f"  {'prediction, off by':20}" + "".join(f"{each:12.0%}" for each in errors))
            worst = np.abs(errors).max()
            verdict(f"a profile of two hosts predicts within 15%: {worst:.0%}", worst <= 0.15)


def _sent() -> np.ndarray:
    """This host's TCP segments, and its bytes, by the kernel's counts."""
    snmp = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    tcp = dict(zip(*(line for line in snmp if line[0] == "Tcp:"), strict=True))
    return np.array(
        [tcp["OutSegs"], Path("/sys/class/net/link0/statistics/tx_bytes").read_text()], int
    )


def _count(engine: engines.Engine, nbytes: int, calls: int) -> list[float]:
    values = np.zeros(max(nbytes // 4, engine.size), "float32")
    call = engine.calls(values[: nbytes // 4], values[: engine.size], values[:1])["allreduce"]
    call()
    before = _sent()
    for _ in range(calls):
        call()
    return list((_sent() - before) / calls)


if __name__ == "__main__":
    ladder = Ladder(getattr(engines, sys.argv[1])(), BATCH_SECONDS)
    if sys.argv[3] == "time":
        found = [ladder.microseconds(size, ["allreduce"])["allreduce"] for size in TIMED]
    else:
        found = [_count(ladder.engine, *each) for each in COUNTED.items()]
    Path(sys.argv[2], f"{ladder.engine.rank}.json").write_text(json.dumps(found))
