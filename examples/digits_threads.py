"""Train a classifier on handwritten digits, with threads as the replicas.

    python examples/digits_threads.py --threads 2

Under fleetrun, every rank runs that many threads.
"""

import argparse

import digits_model
from tqdm import trange

from paddle_collective.transpiler import Replicas, SingleProcessMultiThread

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--batch", type=int, default=32, help="images a thread a step")
parser.add_argument("--threads", type=int, default=2)
args = parser.parse_args()

loss = digits_model.build_training()
plan = SingleProcessMultiThread(threads=args.threads).transpile()
if plan.rank == 0:
    print(plan.explain(), flush=True)

with Replicas(plan) as replicas:  # runs the startup program
    progress = trange(args.epochs, unit="epoch", disable=plan.rank != 0)
    for epoch in progress:
        for feeds in digits_model.shares(epoch, args.batch, plan.size * args.threads):
            [value], *_ = replicas.run(feeds[plan.rank :: plan.size], fetch_list=[loss])
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)

# The replicas are identical, so one of them evaluates.
if plan.rank == 0:
    digits_model.print_accuracy(replicas.scopes[0])
