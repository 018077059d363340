"""Jobs for test_sharding.py: the same training under GradAllReduce, sharded and offloaded."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

import models
import paddle
from optimizers import OPTIMIZERS
from paddle import nn
from training import Training, bits, error

from paddle_collective.transpiler import ShardedOptimizer


class Case(NamedTuple):
    model: str
    optimizer: str
    dtype: str = "float64"
    runs: int = 1

    def __str__(self):
        return "-".join(map(str, self))


def large():
    """Even a quarter of one moment is worth swapping, and there are two buckets."""
    # Adam on ReLUs makes more than 1e-4 of any rounding, but Paddle 3 has no legacy tanh.
    bend = nn.Tanh if paddle.framework.in_pir_mode() or paddle.__version__ < "3" else nn.ReLU
    layers = nn.Linear(8, 1031), bend(), nn.Linear(1031, 1033), bend()
    return models.classify(nn.Sequential(*layers, nn.Linear(1033, models.CLASSES))(models.x()))


def own_settings():
    """Each parameter has its own rate or decay, or is left out of the clipping."""
    decays = paddle.regularizer.L1Decay(0.01), paddle.regularizer.L2Decay(0.1)
    attributes = [{"learning_rate": 0.5, "need_clip": False}, {"learning_rate": 2.0}]
    attributes += ({"regularizer": decay} for decay in decays)
    first, first_bias, second, second_bias = (paddle.ParamAttr(**each) for each in attributes)
    layers = nn.Linear(8, 16, first, first_bias), nn.ReLU(), nn.Linear(16, 5, second, second_bias)
    return models.classify(nn.Sequential(*layers)(models.x()))


def scalar():
    start = nn.initializer.Constant(1.5)
    factor = models.weight_of([], paddle.get_default_dtype(), default_initializer=start)
    return models.classify(nn.Linear(8, models.CLASSES)(models.x()) * factor)


def _some_decay():
    return paddle.optimizer.AdamW(0.01, weight_decay=0.1, apply_decay_param_fun=lambda n: "w_" in n)


def cases(flavour, is_thorough):
    found = [Case("large", "adam"), Case("large", "momentum", "float32", 2)]
    if flavour == "legacy":  # Paddle 3 has no clipping there
        return [*found, Case("plain", "adamw"), Case("plain", "sgd")]
    found += [Case("mlp", "everything"), Case("large", "adamw", "float32")]
    if not is_thorough:
        return found
    optimizers = "sgd nesterov adam adamw some_decay global_clip l1_decay l2_decay step_scheduler"
    found += (Case("mlp", name) for name in optimizers.split())
    found += [Case("mlp", "everything", runs=3), Case("mlp", "norm_clip", "float32", 3)]
    found += (Case("own_settings", name) for name in ("everything", "l2_decay"))
    found.append(Case("scalar", "global_clip"))
    others = ["batch_norm", "transformer"]
    others += ["lstm", "cond", "odd_parameters", "derived_weights"] * (flavour == "pir")
    return found + [Case(model, "l2_decay", "float32") for model in others]


def swap_files(folder):
    links = Path("/proc/self/fd").iterdir()
    return [each for each in links if os.path.realpath(each).startswith(f"{folder}/")]


def build(case):
    model = globals().get(case.model, case.model)
    return Training(model, OPTIMIZERS.get(case.optimizer, _some_decay), case.dtype)


def _compare(case, folder):
    def trained(**options):
        training = build(case).transpile(accumulate_steps=case.runs, **options).start()
        training.train(batch=lambda step: models.batch(step, 12 * case.runs), runs=case.runs)
        return training.parameters(), len(swap_files(folder))

    expected, _ = trained()
    sharded, _ = trained(rewriter=ShardedOptimizer)
    found = {"error": error(sharded, expected)}
    replicated = (values for name, values in bits(sharded).items() if "batch_norm" not in name)
    found["digest"] = hashlib.sha256(b"".join(replicated)).digest()
    if case.model == "large":
        offloaded, files = trained(rewriter=ShardedOptimizer, offload_dir=folder)
        found["offloaded"] = files, bits(offloaded) == bits(sharded)
    return found


def compare_all(flavour, is_thorough):
    chosen = cases(flavour, is_thorough)
    return {str(case): _compare(case, Path.cwd() / "swap" / str(case)) for case in chosen}
