"""Ranks that train, under one launcher or another."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import paddle
from optimizers import OPTIMIZERS
from paddle.distributed import fleet
from training import Training, outcome

from paddle_collective.ops import Communicator
from paddle_collective.transpiler import MultiThread, patch_fleet, save_checkpoint, static

Parameters = dict[str, np.ndarray]


def through_fleet() -> Training:
    patch_fleet()
    fleet.init(is_collective=True)
    training = Training(optimizer=lambda: fleet.distributed_optimizer(OPTIMIZERS["momentum"]()))
    training.rank, training.size = fleet.worker_index(), fleet.worker_num()
    return training


def _static_collective() -> None:
    training = Training(optimizer=None)
    with training.building():
        static.all_reduce(training.loss)


WAYS_IN: dict[str, Callable[[], object]] = {
    "fleet": lambda: through_fleet().start().train([0]),
    "threads": lambda: Training().transpile(rewriter=MultiThread, threads=2),
    "transpile": lambda: Training().transpile(),
    "static": _static_collective,
    "Communicator": Communicator.from_env,
}


def refusals(environments: dict[str, dict[str, str]]) -> dict[str, dict[str, str | None]]:
    """For each environment, what each way into the package says, if anything."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("PADDLE_")}
    found = {}
    for name, variables in environments.items():
        own = {key: value.replace("$$", str(os.getpid())) for key, value in variables.items()}
        with mock.patch.dict(os.environ, plain | own, clear=True):
            found[name] = {way: outcome(enter, ValueError) for way, enter in WAYS_IN.items()}
    return found


def train_both_ways() -> tuple[Parameters, Parameters, bool]:
    return (
        through_fleet().start().train().parameters(),
        Training().transpile().start().train().parameters(),
        "PADDLE_TRAINER_ENDPOINTS" in os.environ,
    )


def beside_paddles_store(is_store_first: bool) -> list[float]:
    """The sums of rank + 1: Paddle's, and ours."""
    endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    os.environ.setdefault("PADDLE_TRAINERS_NUM", str(len(endpoints)))
    os.environ.setdefault("PADDLE_CURRENT_ENDPOINT", endpoints[rank])
    os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
    paddle.disable_static()
    if is_store_first:
        paddle.distributed.init_parallel_env()
    with Communicator.from_env(timeout=20) as ranks:
        if not is_store_first:
            paddle.distributed.init_parallel_env()
        paddles = paddle.to_tensor([rank + 1.0])
        paddle.distributed.all_reduce(paddles)
        return [paddles.item(), ranks.all_reduce(np.array(rank + 1.0)).item()]


def train_and_listen() -> dict[str, Any]:
    print("starting", flush=True)
    training = Training().transpile(timeout=30).start().train()
    with Communicator.from_env(backend="gloo", timeout=30) as ranks:
        everyone = ranks.all_gather(np.array(ranks.rank)).tolist()
        with os.popen("ss --listening --tcp --numeric --no-header") as table:
            listening = {row.split()[3].rpartition(":")[0].strip("[]") for row in table}
        ranks.barrier()
    return {"parameters": training.parameters(), "everyone": everyone, "listening": listening}


def write_everything() -> None:
    training = Training().transpile().start().train(range(3))
    save_checkpoint(training.plan, "saved", scope=training.scope)
    Path(f"programs.{training.rank}").write_text(f"{training.startup}{training.main}")
