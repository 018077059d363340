"""Runs each snippet of the manual in the script that its reader is taken to have."""

import contextlib
import re
import traceback

import manual
import models
import numpy as np
import paddle

from paddle_collective import ops, transpiler
from paddle_collective.ops.cluster import Cluster


def batch(step):
    return {"x": models.batch(step)["x"].astype("float32"), "y": models.batch(step)["y"]}


def surroundings(code, stack):
    """The script has come as far as the snippet needs."""
    scores = paddle.nn.Linear(8, models.CLASSES)(models.x())
    labels = paddle.static.data("y", [-1], "int64")
    loss = paddle.nn.functional.cross_entropy(scores, labels)
    scheduler = paddle.optimizer.lr.StepDecay(0.01, 10)
    cluster, test_program = Cluster.describe(), paddle.static.default_main_program().clone()
    names = {
        **{name: getattr(transpiler, name) for name in transpiler.__all__},
        "paddle": paddle,
        "exe": paddle.static.Executor(paddle.CPUPlace()),
        "startup": paddle.static.default_startup_program(),
        "main": paddle.static.default_main_program(),
        "test_program": test_program,
        "scores": np.ones(3) if "comm." in code else scores,
        "labels": labels.unsqueeze(1),
        "loss": loss,
        "scheduler": scheduler,
        "optimizer": paddle.optimizer.Adam(scheduler),
        "strategy": paddle.distributed.fleet.DistributedStrategy(),
        "rank": cluster.rank,
        "endpoints": cluster.endpoints,
        "current_endpoint": cluster.endpoints[cluster.rank],
        "my_share_of_the_batch": batch(cluster.rank),
        "my_batches": [*map(batch, range(3 + cluster.rank))],
        "held_out": batch(9),
        "batches": [(batch(0), batch(1))],
        "share_of_batch": batch,
        "steps": 101,
        "total_steps": 600,
        "right": 3,
        "seen": 4,
        "momentum": np.ones(100, "float32"),
    }
    if "comm." in code and "Communicator" not in code:
        names["comm"] = stack.enter_context(ops.Communicator.from_env())
    if ".minimize(" not in code:
        names["optimizer"].minimize(loss)
    if "replicas." in code and "Replicas(" not in code:
        names["plan"] = transpiler.SingleProcessMultiThread(threads=2).transpile()
        names["replicas"] = stack.enter_context(transpiler.Replicas(names["plan"]))
    elif re.search(r"\bplan\b", code) and not re.search(r"transpile\(|optimizer\.plan", code):
        names["plan"] = transpiler.GradAllReduce().transpile()
        names["exe"].run(names["startup"])
    return names


def save_as_an_earlier_job():
    with fresh_programs() as stack:
        names = surroundings("", stack)
        names["exe"].run(names["startup"])
        paddle.static.save(names["main"], "checkpoint/model")


@contextlib.contextmanager
def fresh_programs():
    with (
        paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
        paddle.static.scope_guard(paddle.static.Scope()),
        paddle.utils.unique_name.guard(),
        contextlib.ExitStack() as stack,
    ):
        yield stack


def all_of():
    """The traceback of each snippet, or None."""
    results = {}
    with ops.Communicator.from_env() as ranks:
        if ranks.rank == 0:
            save_as_an_earlier_job()
        for place, code in manual.snippets().items():
            is_dygraph = place.startswith("dygraph.md")
            with paddle.base.dygraph.guard() if is_dygraph else fresh_programs() as stack:
                try:
                    is_whole = is_dygraph or "enable_static" in code
                    names = {} if is_whole else surroundings(code, stack)
                    exec(compile(code, place, "exec"), names)
                    results[place] = None
                except Exception:
                    results[place] = traceback.format_exc()
                ranks.barrier()
    return results
