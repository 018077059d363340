"""Train the digit classifier as a fleet script. Only the patch is not plain Paddle.

fleetrun --host 127.0.0.1 --nproc_per_node 2 examples/digits_fleet.py
"""

import argparse

import digits_model
import numpy as np
import paddle
from paddle.distributed import fleet

from paddle_collective.transpiler import patch_fleet

patch_fleet()

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--save", metavar="FOLDER", help="where to save an inference model")
args = parser.parse_args()

paddle.enable_static()
paddle.seed(0)
strategy = fleet.DistributedStrategy()
strategy.fp16_allreduce = True
fleet.init(is_collective=True, strategy=strategy)
rank, ranks = fleet.worker_index(), fleet.worker_num()

labels = paddle.static.data("y", [None], "int64")
loss = paddle.nn.functional.cross_entropy(digits_model.build_logits(), labels)
fleet.distributed_optimizer(paddle.optimizer.Momentum(0.1)).minimize(loss)
evaluation = paddle.static.Program()
with paddle.static.program_guard(evaluation, paddle.static.Program()):
    logits = digits_model.build_logits()

exe = paddle.static.Executor()
exe.run(paddle.static.default_startup_program())
for epoch in range(args.epochs):
    for feeds in digits_model.shares(epoch, 32, ranks):
        exe.run(feed=feeds[rank])

# Each rank scores its share of the held-out images.
[scores] = exe.run(evaluation, feed={"x": digits_model.TEST_X[rank::ranks]}, fetch_list=[logits])
is_right = scores.argmax(axis=1) == digits_model.TEST_Y[rank::ranks]
accuracy = fleet.metrics.acc(np.array([is_right.sum()]), np.array([is_right.size]))
fleet.util.print_on_rank(f"held-out accuracy: {accuracy:.1%}", 0)
if args.save:
    fleet.save_inference_model(exe, args.save, ["x"], [logits], evaluation)
