"""One rank's part in test_generated.py."""

import warnings

import paddle  # noqa: F401  the harness forks the ranks of a module that imports it
from generated.drawing import draw
from generated.performer import perform

from paddle_collective.ops import Communicator


def scripts(first, count):
    warnings.simplefilter("ignore")
    with Communicator.from_env() as ranks:
        seeds = range(first, first + count)
        return [perform(draw(seed, ranks.size), ranks, f"script-{seed}") for seed in seeds]
