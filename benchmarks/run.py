"""Measure the speed and memory targets. docs/performance.md has the method and the figures."""

import argparse
import signal
from pathlib import Path

import checks
import codec_kernels
import codec_steps
import collectives
import convergence
import cost_model
import deaths
import dygraph
import elastic
import embedding_rows
import hosts
import line_rate
import local_sgd
import memory
import numpy as np
import overlap
import rendezvous
import sharded
import simulation
import splits
import step_time
import swapping
import threads
import time_to_loss
import timeline
import transpile_time

PARTS = {
    "step": step_time,
    "dygraph": dygraph,
    "checks": checks,
    "splits": splits,
    "overlap": overlap,
    "rows": embedding_rows,
    "threads": threads,
    "localsgd": local_sgd,
    "elastic": elastic,
    "deaths": deaths,
    "collectives": collectives,
    "linerate": line_rate,
    "hosts": hosts,
    "simulation": simulation,
    "kernels": codec_kernels,
    "codecs": codec_steps,
    "convergence": convergence,
    "timetoloss": time_to_loss,
    "sharded": sharded,
    "swap": swapping,
    "costmodel": cost_model,
    "rendezvous": rendezvous,
    "timeline": timeline,
    "memory": memory,
    "transpile": transpile_time,
}


def _ticks() -> np.ndarray:
    """The last is stolen time. A part with more than a few percent of it should be run again."""
    return np.array(Path("/proc/stat").read_text().split()[1:9], int)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--rounds", type=int, default=16)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that namespaces are removed
    for name in args.only or PARTS:
        before = _ticks()
        PARTS[name].measure(args.rounds)
        spent = _ticks() - before
        print(
            f"\n({name}: the hypervisor took {spent[7] / spent.sum():.1%} of the processors' time)"
        )
