"""One rank's part in test_generated.py."""

import warnings

import paddle  # noqa: F401  the harness forks the ranks of a module that imports it
from generated.drawing import draw
from generated.performer import IS_LEGACY, perform

from paddle_collective.ops import Communicator


def scripts(first, count):
    warnings.simplefilter("ignore")
    with Communicator.from_env() as ranks:
        drawn = (draw(seed, ranks.size, not IS_LEGACY) for seed in range(first, first + count))
        return [perform(each, ranks, f"script-{each.seed}") for each in drawn]
