"""Train a small Transformer to predict the next byte of any text file.

    fleetrun --host 127.0.0.1 --nproc_per_node 2 examples/language_model.py LICENSE

It works on bytes, so the language and the encoding do not matter. With --checkpoints, the same
command goes on from where it last stopped. With --min-ranks, the job outlives ranks that die.
"""

import argparse
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from tqdm import tqdm

from paddle_collective.transpiler import (
    GradAllReduce,
    OneBitAdam,
    ShardedOptimizer,
    elastic,
    load_checkpoint,
    save_checkpoint,
)

CONTEXT = 64
WIDTH = 64
MIN_BYTES = 10 * (CONTEXT + 1)  # so that the held-out tenth has one window
MAX_HELD_OUT_WINDOWS = 256
STEPS_A_CHECKPOINT = 25


class LanguageModel(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH, weight_attr=nn.initializer.Normal(std=0.05))
        self.positions = nn.Embedding(CONTEXT, WIDTH, weight_attr=nn.initializer.Normal(std=0.05))
        self.layers = nn.LayerList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, normalize_before=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, windows):
        future = paddle.triu(paddle.full([CONTEXT, CONTEXT], -1e9), diagonal=1)
        hidden = self.bytes(windows[:, :-1]) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, future)
        logits = paddle.matmul(self.norm(hidden), self.bytes.weight, transpose_y=True)
        return nn.functional.cross_entropy(logits, windows[:, 1:])


def build_loss():
    # The same names each time, so that two programs share the parameters.
    with paddle.utils.unique_name.guard():
        return LanguageModel()(paddle.static.data("windows", [None, CONTEXT + 1], "int64"))


def minimize(loss, steps: int):
    """Returns the learning rate's schedule."""
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.003, steps)
    paddle.optimizer.AdamW(schedule, grad_clip=nn.ClipGradByGlobalNorm(1.0)).minimize(loss)
    return schedule


def feed(text: np.ndarray, starts: np.ndarray) -> dict[str, np.ndarray]:
    return {"windows": text[starts[:, None] + np.arange(CONTEXT + 1)].astype("int64")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=8, help="windows a rank a step")
    parser.add_argument("--checkpoints", type=Path, help="a directory that all ranks see")
    parser.add_argument("--min-ranks", type=int, help="go on while there are so many ranks")
    sending = parser.add_mutually_exclusive_group()
    sending.add_argument("--compression", help="fp16, bf16, int8, onebit, topk or powersgd")
    sending.add_argument("--freeze-step", type=int, help="use OneBitAdam after this step")
    sending.add_argument("--sharded", action="store_true", help="use ShardedOptimizer")
    args = parser.parse_args()
    if args.steps < 1 or args.batch < 1:
        parser.error("--steps and --batch must be at least 1")
    if args.min_ranks is not None and (args.sharded or args.freeze_step is not None):
        parser.error("--min-ranks goes with neither --sharded nor --freeze-step")
    if not args.text.is_file() or args.text.stat().st_size < MIN_BYTES:
        parser.error(f"{args.text} must be a file of at least {MIN_BYTES} bytes")
    text = np.memmap(args.text, np.uint8, "r")
    train, held_out = np.split(text, [len(text) - len(text) // 10])

    paddle.enable_static()
    paddle.seed(0)
    loss = build_loss()
    schedule = minimize(loss, args.steps)

    if args.sharded:
        plan = ShardedOptimizer().transpile()
    elif args.freeze_step is None:
        plan = GradAllReduce(compression=args.compression, min_ranks=args.min_ranks).transpile()
    else:
        plan = OneBitAdam(freeze_step=args.freeze_step).transpile()

    test_program = paddle.static.Program()
    with paddle.static.program_guard(test_program):
        test_loss = build_loss()
    if plan.rank == 0:
        print(plan.explain(), flush=True)
    exe = paddle.static.Executor()
    exe.run(paddle.static.default_startup_program())

    done = 0
    if args.checkpoints and (extra := load_checkpoint(plan, args.checkpoints, missing_ok=True)):
        done = extra["steps"]
        print(f"resuming after step {done}", flush=True)

    places = plan.size  # from here on, that counts the ranks that are present
    steps = elastic(plan, args.steps, start=done) if args.min_ranks else range(done, args.steps)
    with tqdm(initial=done, total=args.steps, unit="step", disable=plan.rank != 0) as progress:
        for step in steps:
            # A step's windows do not depend on who is there to share them.
            draws = (np.random.default_rng([place, step + 1]) for place in range(places))
            starts = [each.integers(len(train) - CONTEXT, size=args.batch) for each in draws]
            own = np.array_split(np.concatenate(starts), plan.size)[plan.rank]
            [value] = exe.run(feed=feed(train, own), fetch_list=[loss])
            schedule.step()
            done = step + 1
            progress.set_postfix(loss=f"{value:.3f}", refresh=False)
            progress.update(done - progress.n)
            if args.checkpoints and (done % STEPS_A_CHECKPOINT == 0 or done == args.steps):
                save_checkpoint(plan, args.checkpoints, {"steps": done})

    # The replicas are identical, so one of them evaluates.
    if plan.rank == 0:
        starts = np.arange(0, len(held_out) - CONTEXT, CONTEXT)[:MAX_HELD_OUT_WINDOWS]
        [value] = exe.run(test_program, feed=feed(held_out, starts), fetch_list=[test_loss])
        print(f"held-out loss: {value / np.log(2):.3f} bits a byte")


if __name__ == "__main__":
    main()
