"""Start a training script on all cores, with patch_fleet() applied and no edit.

    paddle-collective run train.py --epochs 3
    paddle-collective run -n 4 --restarts 2 train.py
    srun -n 8 paddle-collective run train.py

Under srun, mpirun, torchrun, or with RANK, WORLD_SIZE and MASTER_ADDR, it starts nothing: the
tasks meet, and each becomes one rank.
"""

import argparse
import os
import sys
from pathlib import Path

from ...ops import settings
from ...ops.cluster import MAX_RANKS, whole_number
from ...ops.launcher import stated_endpoints
from . import tasks
from .job import RANK_COMMAND, run_job
from .meeting import meet

_FLEETRUN_OPTIONS = """host ips start_port master rank nnodes sort_ip job_id log_dir log_level
    log_overwrite devices gpus xpus npus run_mode server_num trainer_num servers trainers
    max_restart elastic_level elastic_timeout"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.add_argument(
        "-n",
        "--nproc_per_node",
        "--nproc-per-node",
        metavar="RANKS",
        help="on this host (default: one for each physical core that this process may use)",
    )
    parser.add_argument(
        "--restarts", default=0, metavar="N", help="start a failed job again, up to N times"
    )
    passed_on = parser.add_argument_group("fleetrun's options, which are passed on")
    for name in _FLEETRUN_OPTIONS.split():
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        passed_on.add_argument(*spellings, metavar="X")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def run(arguments: argparse.Namespace) -> None:
    ranks = arguments.nproc_per_node
    ranks = None if ranks is None else whole_number("-n", ranks, 1, MAX_RANKS)
    restarts = whole_number("--restarts", arguments.restarts, 0, 2**31 - 1)
    given = ((name, getattr(arguments, name)) for name in _FLEETRUN_OPTIONS.split())
    options = {name: value for name, value in given if value is not None}
    if not Path(arguments.script).is_file():
        hint = " Leave out `python`." * Path(arguments.script).name.startswith("python")
        raise ValueError(f"there is no script {arguments.script}.{hint}")
    script = [arguments.script, *arguments.arguments]
    task = tasks.own_task()
    if task is None and not stated_endpoints():
        sys.exit(run_job(script, ranks, restarts, options))
    unused = [*(["-n"] if ranks else []), *(["--restarts"] if restarts else [])]
    if unused := unused + [f"--{name}" for name in options]:
        by = task.launcher if task else "another launcher"
        raise ValueError(
            f"{by} has started this process as one rank, so {unused[0]} can have no effect. Leave "
            "it out, and tell that launcher instead."
        )
    variables = {} if stated_endpoints() or not task else meet(task, settings.choose_timeout(None))
    os.execve(sys.executable, [*RANK_COMMAND, "", *script], os.environ | variables)
