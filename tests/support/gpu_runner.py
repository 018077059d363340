"""Runs the tests in tests/cuda on a GPU, for `make gpu-test`. It needs no package."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from ctypes.util import find_library
from pathlib import Path

from harness import TESTS, free_ports

# What each tool of compute-sanitizer runs. NCCL's own kernels do not pass it.
SANITIZED = {
    "memcheck": "packed|conversions|kernels|fused|sums_take|top_k|power_sgd|momentum|averages",
    # These have one thread. With several, racecheck now and then fails to track a launch.
    "racecheck": "top_k|power_sgd_matches",
    "synccheck": "kernels|top_k|power_sgd",
}


def names_in(sources):
    texts = (source.read_text() for source in sorted(sources))
    return [name for text in texts for name in re.findall(r"^TEST\((\w+)\)", text, re.MULTILINE)]


def library(name):
    """The one that the environment names, or that of NVIDIA's wheels, or the system's."""
    wheels = importlib.util.find_spec("nvidia")
    folders = map(Path, wheels.submodule_search_locations if wheels else ())
    found = (str(path) for folder in folders for path in folder.glob(f"*/lib/lib{name}.so*"))
    return os.environ.get(name.upper()) or next(found, None) or find_library(name) or ""


def working_sanitizer(program):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        return None
    command = [sanitizer, program, "conversions_round_as_on_the_cpu", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    return None if "Device not supported" in done.stdout + done.stderr else sanitizer


def passes(command, label, env):
    start = time.monotonic()
    try:
        done = subprocess.run(
            [*command, str(free_ports())],
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        fault = done.returncode != 0 and f"{done.stdout}{done.stderr}exit code {done.returncode}"
    except subprocess.TimeoutExpired as error:
        fault = str(error)
    print(
        f"{'FAILED' if fault else 'passed'}{time.monotonic() - start:7.1f} s  {label}", flush=True
    )
    if fault:
        print(fault[-3000:], flush=True)
    return not fault


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("-k", default="", help="run only the tests whose names have this")
    args = parser.parse_args()
    if not (names := [name for name in names_in(TESTS.glob("cuda/*_test.cc")) if args.k in name]):
        parser.error(f"no test's name has {args.k!r}")
    runs = {name: [args.program, name] for name in names}
    if sanitizer := working_sanitizer(args.program):
        for tool, chosen in SANITIZED.items():
            command = [sanitizer, "--tool", tool, "--error-exitcode", "1", args.program]
            runs |= {
                f"{tool}: {name}": [*command, name] for name in names if re.search(chosen, name)
            }
    else:
        print("compute-sanitizer is not installed, or refuses this GPU, so nothing runs under it.")
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"NCCL": library("nccl"), "CUBLAS": library("cublas"), "TMPDIR": folder}
        env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        failures = sum(not passes(command, label, env) for label, command in runs.items())
    sys.exit(f"{failures} of {len(runs)} failed" if failures else 0)
