"""Check that this machine can train, and say what to do where it cannot.

Under the launcher, started as the training job would be, it also checks that the ranks reach each
other:

    paddle-collective doctor
    fleetrun --host 127.0.0.1 --nproc_per_node 2 paddle-collective doctor

The exit status is 1 if any check fails.
"""

import argparse
import sys
from collections.abc import Iterator

from ..ops import settings
from .checks import cuda, fabric, host, installation, key, peers, probe, variables
from .checks.finding import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        default=30,
        metavar="SECONDS",
        help="how long to wait for the other ranks (default: %(default)s)",
    )


def run(arguments: argparse.Namespace) -> None:
    failed = []
    for finding in _findings(settings.choose_timeout(arguments.timeout)):
        print(finding, flush=True)
        if finding.has_failed:
            failed.append(finding.subject)
    if failed:
        sys.exit(f"paddle-collective doctor: failed: {', '.join(failed)}.")


def _findings(timeout: float) -> Iterator[Finding]:
    yield installation.check_packages()
    try:
        facts = probe.ask_paddle()
    except probe.ProbeError as error:
        facts = None
        yield installation.broken_paddle(error)
    if facts:
        yield installation.check_paddle(facts)
        if facts.shim:
            yield installation.check_compiler(facts.shim)
            yield installation.check_cache("cache", facts.shim)
        yield from cuda.check_all(facts)
        yield from (Finding(*each) for each in facts.tuning.items())
    yield host.check_simd()
    yield host.check_shared_memory()
    yield host.describe_dev_shm()
    if facts:
        yield fabric.check()
    yield from variables.check_all(facts.bad_variables if facts else [])
    yield key.check()
    yield peers.check(timeout, has_paddle=facts is not None)
