"""One rank's part in same_bits.py."""

import hashlib
import os
import warnings

import paddle
from jobs.gpu import gpu_ranks as gpu
from training import ThreadedTraining, Training, bits

from paddle_collective.transpiler import (
    LocalSGD,
    MultiThread,
    OneBit,
    OneBitAdam,
    PowerSGD,
    ShardedOptimizer,
    SingleProcessMultiThread,
    TopK,
)

IS_LEGACY_ON_3 = "FLAGS_enable_pir_api" in os.environ  # which lacks tanh and sqrt
CODECS = [None, "fp16", "bf16", "int8", OneBit(2), TopK(0.1, 2), PowerSGD(2, 2)]
LOCAL = {"rewriter": LocalSGD, "k_steps": 3, "begin_step": 2}
OUTER = LOCAL | {"outer_lr": 0.7, "outer_momentum": 0.9}
FUSED = {"rewriter": MultiThread, "trans_mode": "fuse_all_reduce", "threads": 2}
ON_ANY_OPS = [
    ("everything", {}),
    ("adam", {"accumulate_steps": 2, "bucket_bytes": 100}),
    ("adam", LOCAL),
    ("momentum", OUTER),
    ("adam", {"rewriter": MultiThread, "trans_mode": "all_gather"}),
]
ON_OWN_OPS = [
    *(("momentum", {"compression": each, "bucket_bytes": 100}) for each in CODECS),
    *(("everything", {"compression": each, "accumulate_steps": 2}) for each in CODECS),
    *(("adam", OUTER | {"compression": each}) for each in CODECS),
    *(("l2_decay", FUSED | {"compression": each}) for each in CODECS),
    *((each, {"rewriter": OneBitAdam, "freeze_step": 3}) for each in ("adam", "everything")),
    *((each, {"rewriter": ShardedOptimizer}) for each in ("sgd", "l2_decay", "adam", "everything")),
    ("everything", {"rewriter": ShardedOptimizer, "accumulate_steps": 2}),
    ("adam", {"rewriter": SingleProcessMultiThread, "threads": 2}),
]


def _after_20_steps(optimizer, options):
    model = "plain" if IS_LEGACY_ON_3 else "mlp"
    optimizer = "adam" if IS_LEGACY_ON_3 and optimizer == "everything" else optimizer
    if "threads" not in options:
        return Training(model, optimizer).transpile(**options).start().train().parameters()
    with ThreadedTraining(model, optimizer).transpile(**options).started() as training:
        return training.train().parameters()


def hashes(backend):
    warnings.simplefilter("ignore")
    paddle.enable_static()
    if backend == "nccl":
        gpu.simulate()
    found = {}
    for optimizer, options in ON_ANY_OPS + ON_OWN_OPS * (backend != "paddle"):
        ends = bits(_after_20_steps(optimizer, options | {"backend": backend}))
        shown = {name: getattr(value, "__name__", value) for name, value in options.items()}
        found[f"{optimizer} {shown}"] = hashlib.sha256(repr(ends).encode()).hexdigest()[:16]
    return found
