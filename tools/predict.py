"""Predict each rewriter's communication time, for 2 to 1,024 ranks.

PROGRAM is a training program that paddle.static.save() wrote after minimize() and before
transpile(): the path that it was given, or the .json or .pdmodel file. Give a profile or a network:

    paddle-collective predict model --profile profile.json
    paddle-collective predict model --latency 50us --bandwidth 10Gbit
"""

import argparse
from pathlib import Path

from ..ops.cluster import whole_number
from ..ops.cost_model import PROFILE_VARIABLE, CostModel, LinkModel
from ..ops.profile import Profile
from . import units

RANKS = tuple(2**power for power in range(1, 11))
_COLUMNS = 7


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", type=Path, metavar="PROGRAM")
    add("--profile", type=Path, help=f"default: {PROFILE_VARIABLE}")
    add("--latency", help="of one message, such as 50us")
    add("--bandwidth", help="of one host in each direction, such as 10Gbit or 1.25GB/s")
    add("--k-steps", default=16, help="LocalSGD's steps between averages (default: %(default)s)")
    add("--rows", help="that a rank looks up in each embedding table in a step (default: all)")


def run(arguments: argparse.Namespace) -> None:
    cost, basis = _cost_model(arguments)
    k_steps = whole_number("--k-steps", arguments.k_steps, 1, 2**31 - 1)
    rows = 0 if arguments.rows is None else whole_number("--rows", arguments.rows, 1, 2**32)
    # Paddle takes seconds to import, so this comes after the checks.
    from .. import transpiler
    from ..transpiler.codecs.codec import codec_names
    from ..transpiler.frontends.prediction import predict
    from ..transpiler.ir.saved import find_saved, read_saved

    rewriters = {
        ("GradAllReduce", ""): transpiler.GradAllReduce(),
        ("LocalSGD", f"k_steps={k_steps}"): transpiler.LocalSGD(k_steps=k_steps),
        ("SingleProcess", "MultiThread"): transpiler.SingleProcessMultiThread(threads=1),
        **{
            ("MultiThread", mode): transpiler.MultiThread(trans_mode=mode, threads=1)
            for mode in ("all_reduce", "fuse_all_reduce", "all_gather")
        },
        ("Sharded", "Optimizer"): transpiler.ShardedOptimizer(),
        **{
            ("compression", name): transpiler.GradAllReduce(compression=name)
            for name in codec_names()
        },
    }
    file = find_saved(arguments.program)
    predictions = predict(read_saved(file), list(rewriters.values()), cost, RANKS, rows)
    cells = [cell for each in predictions for cell in each.seconds]
    if not any(isinstance(cell, float) for cell in cells):
        raise ValueError(f"no rewriter takes {file}: {cells[0]}")

    print("A PREDICTION, not a measurement: milliseconds of communication a step.")
    print(f"For {file}, from {basis}.")
    for at in range(0, len(rewriters), _COLUMNS):
        titles, columns = [*rewriters][at:][:_COLUMNS], predictions[at:][:_COLUMNS]
        print()
        for first, line in zip(("ranks", ""), zip(*titles, strict=True), strict=True):
            print(f"{first:>6}" + "".join(f"{title:>17}" for title in line))
        for row, ranks in enumerate(RANKS):
            print(f"{ranks:6}" + "".join(f"{_shown(each.seconds[row]):>17}" for each in columns))
    print("\nPart of this time may hide behind computation. Each rank has one thread.")
    firsts = (
        next((str(cell) for cell in each.seconds if not isinstance(cell, float)), "")
        for each in predictions
    )
    for refusal in filter(None, dict.fromkeys(firsts)):
        print(f"-: {refusal}")
    if (tables := predictions[0].tables) and not rows:
        print(f"These count whole, unless --rows says how many are used: {', '.join(tables)}.")
    elif tables:
        print(f"Without a codec, GradAllReduce may send {rows:,} rows of: {', '.join(tables)}.")
    elif rows:
        print("--rows changes nothing: the program has no embedding table that can go by rows.")
    if sparse := sorted({name for each in predictions for name in each.sparse}):
        print(f"Sparse gradients depend on the data, and are not counted: {', '.join(sparse)}.")


def _shown(seconds: float | Exception) -> str:
    return f"{1000 * seconds:,.3f}" if isinstance(seconds, float) else "-"


def _cost_model(arguments: argparse.Namespace) -> tuple[CostModel, str]:
    """With the words for what it rests on."""
    latency, bandwidth = arguments.latency, arguments.bandwidth
    if latency is not None and bandwidth is not None and arguments.profile is None:
        link = units.seconds("--latency", latency), units.rate("--bandwidth", bandwidth)
        basis = f"a latency of {1e6 * link[0]:,g} us and {8e-9 * link[1]:,g} Gbit/s"
        return LinkModel(*link), f"{basis}, with each rank on a host of its own"
    cost = None
    if latency is None and bandwidth is None:
        given = arguments.profile
        cost = CostModel(Profile.load(given)) if given else CostModel.from_env()
    if cost is None:
        raise ValueError("give either --profile, or both --latency and --bandwidth.")
    profile = cost.profile
    layout = "hosts like those" if cost.crosses_hosts else "one host with a core for every rank"
    return cost, f"a profile of {profile.ranks} ranks on {profile.backend}, extended to {layout}"
