"""Compile the ops now, so that training needs no compiler.

Run it while an image is made, after Paddle and this package are in their final place:

    PADDLE_COLLECTIVE_CACHE=/opt/paddle-collective paddle-collective build

It prints the path of each library. Training with the same PADDLE_COLLECTIVE_CACHE only reads them.
"""

import argparse
import sys

from ..ops.loader import build, build_shim
from ..ops.transports import fabric_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", action="store_true", help='also the library for backend="nccl"')
    parser.add_argument("--libfabric", action="store_true", help="also that backend's transport")


def run(arguments: argparse.Namespace) -> None:
    from ..transpiler.ir.own_ops import load_ops

    load_ops()  # a shim that Paddle cannot load should fail here, and not in the job
    print(build_shim(), flush=True)
    if arguments.libfabric:
        print(build(fabric_recipe()), flush=True)
    if arguments.gpu:
        from ..ops import gpu  # it imports Paddle, which takes seconds

        print(gpu.build_gpu_ops())
        # Without the variable, the GPUs in sight decide which library is looked for.
        print(
            f"To use it, train with PADDLE_COLLECTIVE_CUDA_ARCHS={','.join(gpu.architectures())}, "
            "and with CUDACXX and CUDA_HOME as they are now.",
            file=sys.stderr,
        )
