"""Train a classifier on handwritten digits, averaging the parameters every few steps.

fleetrun --host 127.0.0.1 --nproc_per_node 2 examples/digits_local_sgd.py
"""

import argparse

import digits_model
import paddle
from tqdm import trange

from paddle_collective.transpiler import LocalSGD, synchronize

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--batch", type=int, default=32, help="images a rank a step")
parser.add_argument("--k-steps", type=int, default=8, help="steps from one average to the next")
args = parser.parse_args()

loss = digits_model.build_training()
# Replicas move apart fastest at the start, so they average after each of the first 20 steps.
plan = LocalSGD(k_steps=args.k_steps, begin_step=20).transpile()
if plan.rank == 0:
    print(plan.explain(), flush=True)

exe = paddle.static.Executor()
exe.run(paddle.static.default_startup_program())
progress = trange(args.epochs, unit="epoch", disable=plan.rank != 0)
for epoch in progress:
    for feeds in digits_model.shares(epoch, args.batch, plan.size):
        [value] = exe.run(feed=feeds[plan.rank], fetch_list=[loss])
    progress.set_postfix(loss=f"{value:.4f}", refresh=False)

# The last step may fall between two averages. Every rank calls this, and then all are identical.
synchronize(plan)
if plan.rank == 0:
    digits_model.print_accuracy()
