"""Train an ordinary dygraph Layer on the digits, with its whole step compiled.

paddle-collective run examples/digits_compiled.py
"""

import argparse

import digits_model
import paddle
from paddle import nn

from paddle_collective.transpiler import GradAllReduce, load_checkpoint, save_checkpoint

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--checkpoints", metavar="FOLDER", help="save after each epoch, and resume")
args = parser.parse_args()

model = digits_model.classifier()
schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.2, args.epochs)
optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters())


def loss_fn(x, y):
    return nn.functional.cross_entropy(model(x), y)


example = [digits_model.TRAIN_X[:2], digits_model.TRAIN_Y[:2]]
step = GradAllReduce().compile(loss_fn, optimizer, input_spec=example)
plan = step.plan

saved = args.checkpoints and load_checkpoint(plan, args.checkpoints, missing_ok=True)
for epoch in range(saved["epochs"] if saved else 0, args.epochs):
    for feeds in digits_model.shares(epoch, 32, plan.size):
        loss = step(feeds[plan.rank]["x"], feeds[plan.rank]["y"])
    schedule.step()
    print(f"epoch {epoch}: loss {loss.item():.4f}")
    if args.checkpoints:
        save_checkpoint(plan, args.checkpoints, {"epochs": epoch + 1})

# The Layer has every update, and is evaluated as always.
digits_model.print_score(model(paddle.to_tensor(digits_model.TEST_X)).numpy())
