"""Measure the speed and memory targets. docs/performance.md has the method and the figures."""

import argparse

import local_sgd
import memory
import overlap
import step_time
import threads
import transpile_time

PARTS = {
    "step": step_time,
    "overlap": overlap,
    "threads": threads,
    "localsgd": local_sgd,
    "memory": memory,
    "transpile": transpile_time,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--rounds", type=int, default=16)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in args.only or PARTS:
        PARTS[name].measure(args.rounds)
