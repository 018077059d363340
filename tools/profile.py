"""Measure every collective on this job's hosts, and write a profile.

Start it with the launcher, as you would the training job:

    fleetrun --host 127.0.0.1 --nproc_per_node 2 paddle-collective profile

Rank 0 prints the tables and writes the files. With PADDLE_COLLECTIVE_PROFILE set to the profile,
buckets and the algorithms between hosts are chosen by it.
"""

import argparse
import importlib.util
import itertools
import os
import sys
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ..ops import Communicator, settings
from ..ops.cluster import Cluster, under_launcher
from ..ops.cost_model import PROFILE_VARIABLE, bus_factor
from ..ops.profile import Curve, Profile
from ..ops.transports import transport_of
from . import units
from .timing import COLLECTIVES, Timer, ladder

PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, default="profile.json", help="default: %(default)s")
    add(
        "--plot",
        type=Path,
        nargs="?",
        const=True,
        metavar="PICTURE",
        help=f"also draw it, as {', '.join(PICTURES)} (default: a .png beside the profile)",
    )
    add("--max-bytes", default="64MiB", help="from 1MiB to 1GiB (default: %(default)s)")
    add(
        "--backend",
        type=str.lower,
        choices=("auto", "shm", "gloo", "libfabric"),
        help="default: PADDLE_COLLECTIVE_BACKEND, then auto",
    )


def run(arguments: argparse.Namespace) -> None:
    largest = units.size("--max-bytes", arguments.max_bytes, 1_000_000, 1 << 30)
    if not under_launcher() or (cluster := Cluster.describe()).size < 2:
        raise ValueError(
            "it needs a job of two ranks or more. Start it with\n"
            "    fleetrun --host 127.0.0.1 --nproc_per_node 2 paddle-collective profile"
        )
    output = arguments.output
    picture = output.with_suffix(".png") if arguments.plot is True else arguments.plot
    if cluster.rank == 0:
        _check_files(output, picture)

    os.environ.pop(PROFILE_VARIABLE, None)  # a curve is read as one of the default algorithms
    backend = settings.choose_backend(arguments.backend)
    groups = settings.memory_groups(backend, cluster)
    with Communicator.from_env(backend=arguments.backend) as comm:
        sizes = ladder(comm.size, largest)
        timer, points = Timer(comm, sizes[-1]), list(itertools.product(COLLECTIVES, sizes))
        # The launcher shows a rank's log line by line, so there each state of the bar gets one.
        bar = "measuring {l_bar}{bar:30}| {elapsed}" + ("" if sys.stderr.isatty() else "\n")
        show = partial(tqdm, disable=comm.rank > 0, bar_format=bar, mininterval=2, miniters=1)
        times = dict(zip(points, timer.seconds(points, show), strict=True))
        machine = timer.machine(cluster.host_of.count(cluster.host_of[cluster.rank]))
    if cluster.rank > 0:
        return

    curves = {
        name: Curve(tuple(sizes), tuple(times[name, size] for size in sizes))
        for name in COLLECTIVES
    }
    profile = Profile(cluster.size, len(set(groups)), machine, curves, transport_of(backend))
    print(tables(profile))
    profile.save(output)
    print(f"\nWrote {output}. To choose buckets by it, set {PROFILE_VARIABLE} on every host.")
    if picture:
        from .plot import draw

        draw(profile, picture)
        print(f"Wrote {picture}.")


def tables(profile: Profile) -> str:
    lines = [f"# {profile.ranks} ranks on {profile.backend}; float32; the slowest rank's median"]
    for name, curve in profile.collectives.items():
        lines += ["#", f"# {name}"]
        lines.append(f"#{'size':>12}{'count':>12}{'time':>13}{'algbw':>10}{'busbw':>10}")
        lines.append(f"#{'(B)':>12}{'(elements)':>12}{'(us)':>13}{'(GB/s)':>10}{'(GB/s)':>10}")
        for nbytes, seconds in zip(curve.bytes, curve.seconds, strict=True):
            rate = nbytes / seconds / 1e9
            bus = rate * bus_factor(name, profile.ranks)
            lines.append(f"{nbytes:13}{nbytes // 4:12}{1e6 * seconds:13.2f}{rate:10.3f}{bus:10.3f}")
    return "\n".join(lines)


def _check_files(output: Path, picture: Path | None) -> None:
    """Before measuring, which takes a while."""
    for path in filter(None, (output, picture)):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise ValueError(f"cannot write {path}. Name a file in a folder that you can write to.")
    if picture is None:
        return
    if picture.suffix.lower() not in PICTURES or picture.resolve() == output.resolve():
        raise ValueError(
            f"--plot needs a file of its own that ends in {' or '.join(PICTURES)}, not {picture}."
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs Matplotlib: `pip install matplotlib`.")
