"""Learn to match the top half of a digit to its bottom half, with negatives from all ranks.

fleetrun --host 127.0.0.1 --nproc_per_node 2 examples/contrastive.py
"""

import argparse
from typing import Any

import numpy as np
import paddle
from digits_model import TEST_X, TRAIN_X
from paddle import nn
from tqdm import trange

from paddle_collective.transpiler import GradAllReduce, static

WIDTH, TEMPERATURE = 16, 0.1

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--batch", type=int, default=128, help="images a step, on all ranks together")
args = parser.parse_args()


def build_towers(is_training: bool) -> list[Any]:
    # The same names each time, so that two programs share the parameters.
    with paddle.utils.unique_name.guard():
        images, towers = paddle.static.data("x", [None, 64]), []
        for half in (images[:, :32], images[:, 32:]):
            norm = nn.BatchNorm1D(128, use_global_stats=not is_training)
            tower = nn.Sequential(nn.Linear(32, 128), norm, nn.ReLU(), nn.Linear(128, WIDTH))
            towers.append(nn.functional.normalize(tower(half)))
        return towers


paddle.enable_static()
paddle.seed(0)
queries, keys = build_towers(is_training=True)
# Gradients flow back through the gather, to the rank that made each key.
all_keys = static.all_gather(keys).reshape([-1, WIDTH])
scores = paddle.matmul(queries, all_keys, transpose_y=True) / TEMPERATURE
loss = nn.functional.cross_entropy(scores, paddle.static.data("own_key", [None], "int64"))
paddle.optimizer.Adam(0.003).minimize(loss)
plan = GradAllReduce(sync_batch_norm=True).transpile()

# A gather needs as many rows on every rank.
if not 0 < args.batch <= len(TRAIN_X) or args.batch % plan.size:
    raise SystemExit(f"--batch must be a multiple of {plan.size}, up to {len(TRAIN_X)}")
own = np.split(np.arange(args.batch), plan.size)[plan.rank]

exe = paddle.static.Executor()
exe.run(paddle.static.default_startup_program())
progress = trange(args.epochs, unit="epoch", disable=plan.rank != 0)
for epoch in progress:
    order = np.random.default_rng(epoch).permutation(len(TRAIN_X))
    for first in range(0, len(order) - args.batch + 1, args.batch):
        feed = {"x": TRAIN_X[order[first + own]], "own_key": own}
        [value] = exe.run(feed=feed, fetch_list=[loss])
    progress.set_postfix(loss=f"{value:.4f}", refresh=False)

if plan.rank == 0:
    with paddle.static.program_guard(program := paddle.static.Program(), paddle.static.Program()):
        towers = build_towers(is_training=False)
    tops, bottoms = exe.run(program, feed={"x": TEST_X}, fetch_list=towers)
    similar = tops @ bottoms.T
    places = (similar > similar.diagonal()[:, None]).sum(axis=1)
    print(f"held-out halves among the nearest 10 of {len(TEST_X)}: {np.mean(places < 10):.1%}")
