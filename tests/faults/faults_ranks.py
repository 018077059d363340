"""Ranks for test_faults.py, which watches their logs and sends them signals."""

import itertools
import multiprocessing
import os
import time
from pathlib import Path

import models
import numpy as np
import paddle
from harness import shared_memory
from training import Training, own_rank

from paddle_collective.ops import Communicator


def say(line):
    print(line, flush=True)


def train_for_ever(fork=False, sleeper=None, **options):
    training = Training().transpile(**options).start().train([0])
    if fork:
        # As DataLoader does. The worker has a copy of every socket, and outlives a kill -9.
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        worker.daemon = True
        worker.start()
        Path(f"worker.{own_rank()}").write_text(str(worker.pid))
    say("training")
    if training.rank == sleeper:
        time.sleep(120)
    training.train(itertools.count())


def train_until_told(**options):
    training = Training("plain", "sgd", "float64").transpile(**options)
    say("starting")
    training.start().train([0])
    say("training")
    with Communicator.from_env() as ranks:
        for step in itertools.count(1):
            if ranks.broadcast(np.array(Path("enough").exists())):
                return step, training.parameters()
            training.train([step])
            time.sleep(0.005)


def train(steps_by_rank=None, seed=0, **options):
    training = Training(seed=seed).transpile(**options)
    say("starting")
    training.start()
    training.train(range(steps_by_rank[training.rank] if steps_by_rank else 20))
    say("finished")
    return training.parameters()


def pause_on_rank_0(seconds):
    training = Training().transpile().start().train(range(3))
    if training.rank == 0:
        time.sleep(seconds)
    wall, cpu = time.monotonic(), time.process_time()
    training.train([3])
    wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    return wall, cpu, training.train(range(4, 20)).parameters()


def shared_bytes(rows):
    def model():
        table = paddle.nn.Embedding(
            rows, 1024, weight_attr=paddle.nn.initializer.Constant(own_rank())
        )
        return table(paddle.static.data("tokens", [-1, 4], "int64")).mean()

    training = Training(model, "sgd").transpile().start()
    training.run(training.share(models.batch(0)))
    ours = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:paddle" in line
    ]
    sizes = [
        int(end, 16) - int(start, 16) for start, end in (x.split()[0].split("-") for x in ours)
    ]
    table = training.get("embedding_0.w_0")
    return sum(sizes), shared_memory(), table[:: rows // 64].copy()


def train_in_a_forked_child():
    child = multiprocessing.get_context("fork").Process(target=_train_and_linger)
    child.start()
    child.join()
    return child.exitcode


def _train_and_linger():
    train()
    time.sleep(2 * own_rank())


def start_with_own_profile(paths):
    def model():
        layers = paddle.nn.Sequential(*(paddle.nn.Linear(256, 256) for _ in range(4)))
        return layers(paddle.static.data("x", [256, 256])).mean()

    os.environ["PADDLE_COLLECTIVE_PROFILE"] = paths[own_rank()]
    Training(model).transpile().start()
