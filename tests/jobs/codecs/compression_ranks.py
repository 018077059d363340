"""The runs that test_codecs.py holds against NumPy."""

from typing import NamedTuple

import fed
from oracle import BETA_2, CLIP, DECAY, EPSILON, MOMENTUM, RATE
from paddle import nn, optimizer
from training import ThreadedTraining, Training

from paddle_collective import transpiler

SETTINGS = {"topk": 0.05, "powersgd": 3}
CODECS = ("fp16", "bf16", "int8", "onebit", *SETTINGS)
OUTER = {"k_steps": 2, "outer_lr": 0.75, "outer_momentum": 0.5}
LARGE = ((3,), (1501, 1499), (700, 333))  # more slices than are under way at once


class Case(NamedTuple):
    codec: str
    optimizer: str = "sgd"
    rewriter: str = "GradAllReduce"
    clips: bool = False
    decays: bool = False
    runs: int = 1  # that are accumulated
    threads: int = 1
    backend: str = "auto"
    dtype: str = "float32"
    shapes: tuple = fed.SHAPES

    @property
    def setting(self):
        return SETTINGS.get(self.codec)

    @property
    def warmup_steps(self):
        return 0 if self.codec in ("fp16", "bf16", "int8") or self.shapes is LARGE else 3

    @property
    def steps(self):
        return 2 if self.shapes is LARGE else 8

    def __str__(self):
        changed = (
            "large" if value is LARGE else f"{name}={value}"
            for name, value in self._asdict().items()
            if name != "codec" and value != self._field_defaults[name]
        )
        return "-".join([self.codec, *changed])

    def make_optimizer(self):
        clip = nn.ClipGradByGlobalNorm(CLIP) if self.clips else None
        extras = {"grad_clip": clip, "weight_decay": DECAY * self.decays}
        if self.optimizer == "adamw":
            return optimizer.AdamW(RATE, MOMENTUM, BETA_2, EPSILON, **extras)
        extras["weight_decay"] = extras["weight_decay"] or None
        if self.optimizer == "adam":
            return optimizer.Adam(RATE, MOMENTUM, BETA_2, EPSILON, **extras)
        if self.optimizer == "momentum":
            return optimizer.Momentum(RATE, MOMENTUM, **extras)
        return optimizer.SGD(RATE, **extras)

    def options(self):
        if self.rewriter == "OneBitAdam":
            return {"freeze_step": self.warmup_steps, "backend": self.backend}
        compression = {
            "onebit": transpiler.OneBit(self.warmup_steps),
            "topk": transpiler.TopK(SETTINGS["topk"], self.warmup_steps),
            "powersgd": transpiler.PowerSGD(SETTINGS["powersgd"], self.warmup_steps),
        }.get(self.codec, self.codec)
        own = {
            "GradAllReduce": {"accumulate_steps": self.runs, "bucket_bytes": 8000},
            "LocalSGD": OUTER,
            "MultiThread": {"threads": self.threads, "trans_mode": "fuse_all_reduce"},
        }
        return {"compression": compression, "backend": self.backend, **own[self.rewriter]}

    def training(self, make_optimizer=None):
        kind = ThreadedTraining if self.threads > 1 else Training
        training = kind(fed.model(self.shapes), make_optimizer or self.make_optimizer, self.dtype)
        return training.transpile(rewriter=getattr(transpiler, self.rewriter), **self.options())


CASES = [
    *(Case(codec, backend=backend) for codec in CODECS for backend in ("auto", "gloo")),
    *(Case(codec, rewriter="LocalSGD") for codec in CODECS),
    *(Case(codec, "momentum", "MultiThread", threads=2) for codec in CODECS[2:]),
    Case("int8", "momentum", "MultiThread", threads=2, backend="gloo"),
    *(
        Case(codec, "momentum", **extras)
        for codec in ("onebit", "topk")
        for extras in ({}, {"decays": True, "runs": 2}, {"clips": True, "decays": True})
    ),
    Case("onebit", "momentum", clips=True, runs=2),
    Case("onebit", "momentum", dtype="float64"),
    Case("onebit", "adam", clips=True),
    Case("powersgd", "momentum", clips=True, runs=2),
    Case("onebit", "adam", "OneBitAdam"),
    Case("onebit", "adam", "OneBitAdam", decays=True, backend="gloo"),
    Case("onebit", "adamw", "OneBitAdam", clips=True, decays=True),
]
LARGE_CASES = [Case(codec, backend="gloo", shapes=LARGE) for codec in CODECS[2:]]
LARGE_CASES.append(Case("fp16", shapes=LARGE))


def cases(paddle, hosts):
    """Paddle 3 cannot clip by the global norm in a legacy program."""
    chosen = [case for case in CASES if not (case.clips and paddle == "legacy")]
    return chosen + LARGE_CASES * ((paddle, hosts) == ("pir", (1, 1)))


def train(case):
    """The first replica's start, and the end of each of this rank's replicas."""
    training = case.training()

    def feeds():
        for run in range(case.steps * case.runs):
            replicas = range(training.rank * case.threads, (training.rank + 1) * case.threads)
            own = (fed.gradients(run, replica, case.shapes) for replica in replicas)
            yield [training.typed(fed.feed_for(each)) for each in own]

    if case.threads == 1:
        start = fed.weights(training.start())
        for [feed] in feeds():
            training.run(feed)
        return start, [fed.weights(training)]
    with training.started():
        start = fed.weights(training)
        for each in feeds():
            training.replicas.run(each)
        return start, [fed.weights(training, scope) for scope in training.replicas.scopes]


def train_all(flavour, layout):
    return {str(case): train(case) for case in cases(flavour, layout)}
