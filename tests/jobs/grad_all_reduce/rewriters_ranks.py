"""The runs that test_rewriters.py holds against NumPy."""

import os
from typing import NamedTuple
from unittest import mock

import oracle
from paddle import nn, optimizer
from training import ThreadedTraining, Training

from paddle_collective import transpiler

OPTIMIZERS = {
    "sgd": lambda: optimizer.SGD(oracle.RATE),
    "clipped": lambda: optimizer.SGD(oracle.RATE, grad_clip=nn.ClipGradByGlobalNorm(0.25)),
    "momentum": lambda: optimizer.Momentum(oracle.RATE, oracle.MOMENTUM),
    "adam": lambda: optimizer.Adam(oracle.RATE, oracle.MOMENTUM, oracle.BETA_2, oracle.EPSILON),
}


class Case(NamedTuple):
    rewriter: str
    optimizer: str
    options: dict
    env: dict | None = None

    def __str__(self):
        settings = (f"{key}={value}" for key, value in {**self.options, **(self.env or {})}.items())
        return "-".join([self.rewriter, self.optimizer, *settings])


DILOCO = {"outer_lr": 0.7, "outer_momentum": 0.9}
OF_RANKS = [
    Case("GradAllReduce", "adam", {}),
    Case("GradAllReduce", "momentum", {"bucket_bytes": 1, "accumulate_steps": 4}),
    Case("GradAllReduce", "clipped", {"accumulate_steps": 2}),
    Case("LocalSGD", "momentum", {}),
    Case("LocalSGD", "adam", {"k_steps": 3}),
    Case("LocalSGD", "sgd", {"k_steps": 4, "outer_lr": 1.3}),
    Case("LocalSGD", "momentum", {"k_steps": 3, "begin_step": 5, **DILOCO}),
]
OF_THREADS = [
    Case("SingleProcessMultiThread", "momentum", {}),
    Case("SingleProcessMultiThread", "sgd", {}, {"PADDLE_LOSS_SCALE": "0"}),
    Case("SingleProcessMultiThread", "adam", {}, {"PADDLE_FUSE_ALLREDUCE": "0"}),
    Case("MultiThread", "momentum", {"trans_mode": "all_reduce"}),
    Case("MultiThread", "sgd", {"trans_mode": "all_reduce_xpu"}),
    Case("MultiThread", "adam", {"trans_mode": "fuse_all_reduce"}),
    Case("MultiThread", "adam", {"trans_mode": "all_gather"}),
    Case("MultiThread", "clipped", {"trans_mode": "all_gather"}),
]


class Layout(NamedTuple):
    ranks: int
    threads: int
    backend: str

    def __str__(self):
        return f"{self.ranks}x{self.threads}-{self.backend}"


LAYOUTS = [
    *(Layout(ranks, 1, backend) for ranks in (2, 3) for backend in ("shm", "gloo", "paddle")),
    *(Layout(1, threads, "auto") for threads in (2, 3)),
    *(Layout(2, 2, backend) for backend in ("shm", "gloo")),
]


def runs(paddle):
    """Paddle 3 cannot clip by the global norm in a legacy program."""
    return [
        (layout, case)
        for layout in LAYOUTS
        for case in OF_THREADS + OF_RANKS * (layout.threads == 1)
        if (paddle, case.optimizer) != ("legacy", "clipped")
    ]


def train(layout, case):
    """The first replica's start, and the end of each of this rank's replicas."""
    options = {**case.options, "backend": layout.backend}
    if case in OF_THREADS:
        options["threads"] = layout.threads
    kind = ThreadedTraining if layout.threads > 1 else Training
    training = kind("plain", OPTIMIZERS[case.optimizer], "float64")
    with mock.patch.dict(os.environ, case.env or {}):
        training.transpile(rewriter=getattr(transpiler, case.rewriter), **options)
    if layout.threads == 1:
        return training.start().parameters(), [training.train().parameters()]
    with training.started():
        return training.parameters(), training.train().each_thread()


def train_all(flavour, ranks):
    chosen = (run for run in runs(flavour) if run[0].ranks == ranks)
    return {(str(layout), str(case)): train(layout, case) for layout, case in chosen}
