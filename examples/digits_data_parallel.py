"""Train the digit classifier with Paddle's DataParallel. The script has nothing of this package.

paddle-collective run examples/digits_data_parallel.py
"""

import argparse

import digits_model
import paddle
from paddle import nn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

paddle.distributed.init_parallel_env()
model = paddle.DataParallel(digits_model.classifier())
optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())

rows = range(len(digits_model.TRAIN_X))
sampler = paddle.io.DistributedBatchSampler(rows, batch_size=32, shuffle=True)
print(f"each of {paddle.distributed.get_world_size()} ranks has {len(sampler)} batches an epoch")
for epoch in range(args.epochs):
    sampler.set_epoch(epoch)
    for own in sampler:
        x, y = (
            paddle.to_tensor(each[own]) for each in (digits_model.TRAIN_X, digits_model.TRAIN_Y)
        )
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.clear_grad()

with paddle.no_grad():
    digits_model.print_score(model(paddle.to_tensor(digits_model.TEST_X)).numpy())
