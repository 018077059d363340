"""Train a classifier on scikit-learn's handwritten digits.

fleetrun --host 127.0.0.1 --nproc_per_node 2 examples/digits.py
"""

import argparse

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

from paddle_collective.transpiler import GradAllReduce


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch", type=int, default=32, help="images a rank a step")
    args = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        (images / 16).astype("float32"), labels, test_size=0.2, stratify=labels, random_state=0
    )

    paddle.enable_static()
    paddle.seed(0)
    x = paddle.static.data("x", [None, 64], "float32")
    logits = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))(x)
    # A copy made before the loss and the optimizer only predicts, and never communicates.
    test_program = paddle.static.default_main_program().clone()
    test_logits = test_program.global_block().ops[-1].result(0)
    loss = nn.functional.cross_entropy(logits, paddle.static.data("y", [None], "int64"))
    paddle.optimizer.Momentum(0.1).minimize(loss)

    plan = GradAllReduce().transpile()

    whole_batch = args.batch * plan.size
    if not 0 < whole_batch <= len(train_x):
        parser.error(f"--batch must be from 1 to {len(train_x) // plan.size} on {plan.size} ranks")
    if plan.rank == 0:
        print(plan.explain(), flush=True)
    exe = paddle.static.Executor(paddle.CPUPlace())
    exe.run(paddle.static.default_startup_program())

    # All ranks shuffle alike, and each takes its own share of every batch. Dropping the last,
    # short batch gives them equal shares and the same number of steps.
    shuffler = np.random.default_rng(0)
    progress = trange(args.epochs, unit="epoch", disable=plan.rank != 0)
    for _ in progress:
        order = shuffler.permutation(len(train_x))
        for start in range(0, len(order) - whole_batch + 1, whole_batch):
            mine = order[start : start + whole_batch][plan.rank :: plan.size]
            [value] = exe.run(feed={"x": train_x[mine], "y": train_y[mine]}, fetch_list=[loss])
        progress.set_postfix(loss=f"{value:.4f}", refresh=False)

    # The replicas are identical, so one of them evaluates.
    if plan.rank == 0:
        [scores] = exe.run(test_program, feed={"x": test_x}, fetch_list=[test_logits])
        print(f"held-out accuracy: {np.mean(scores.argmax(axis=1) == test_y):.1%}")


if __name__ == "__main__":
    main()
