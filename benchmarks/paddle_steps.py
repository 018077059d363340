"""Training steps in Paddle: ours on a static program, and DataParallel in dygraph."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import paddle
from workloads import CLASSES, WARMUP_STEPS, Workload

from paddle_collective import transpiler
from paddle_collective.ops.cluster import ALONE
from paddle_collective.ops.process import tune_process

RATE = 0.001

_until_exit = ExitStack()


def _network(workload: Workload):
    return workload.network(paddle.nn, partial(paddle.vision.models.resnet18, num_classes=CLASSES))


def static_programs(workload: Workload, optimizer: Callable | None, varies: bool = False):
    """The startup program, the main program and its loss. With no optimizer, forward only."""
    paddle.enable_static()
    startup, main = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup):
        batch = workload.batch_for(0).items()
        x, y = (
            paddle.static.data(name, [-1 if varies else len(each), *each.shape[1:]], each.dtype)
            for name, each in batch
        )
        loss = paddle.nn.functional.cross_entropy(_network(workload)(x), y)
        if optimizer:
            optimizer(RATE).minimize(loss)
    return startup, main, loss


def static_step(workload: Workload, rank: int, variant: str) -> Callable[[], object]:
    """A variant may begin with an optimizer's name and a colon. Before that, "short " means unequal
    shares, and "varying " batches of random sizes.
    """
    varies, variant = variant.startswith("varying "), variant.removeprefix("varying ")
    if variant.startswith("short "):
        workload, variant = workload._replace(batch=workload.batch - rank), variant[6:]
    name, _, variant = variant.rpartition(": ")
    optimizer = getattr(paddle.optimizer, name or workload.optimizer)
    whole = variant not in ("forward", "no update")
    startup, main, loss = static_programs(workload, optimizer if whole else None, varies)
    if variant == "no update":
        with paddle.static.program_guard(main, startup):
            pairs = paddle.static.append_backward(loss)
        transpiler.GradAllReduce().transpile(startup, main, 0, ALONE, params_grads=pairs)
    if variant == "forward":
        tune_process()
    if variant == "two threads":
        plan = transpiler.SingleProcessMultiThread(threads=2).transpile(startup, main)
        replicas = _until_exit.enter_context(transpiler.Replicas(plan))
        feeds = [workload.batch_for(thread) for thread in range(2)]
        return lambda: replicas.run(feeds, [loss])
    plan = _transpile(startup, main, variant)
    exe, scope = paddle.static.Executor(paddle.CPUPlace()), paddle.static.Scope()
    exe.run(startup, scope=scope)
    feed = workload.batch_for(rank)
    if varies:
        random = np.random.default_rng(rank)

        def with_some_rows():
            rows = random.integers(workload.batch) + 1
            exe.run(main, {name: each[:rows] for name, each in feed.items()}, [loss], scope=scope)

        return with_some_rows
    step = partial(exe.run, main, feed=feed, fetch_list=[loss], scope=scope)
    step.plan = plan
    if variant.startswith("min_ranks"):
        loop = transpiler.elastic(plan, 2**50, scope=scope)
        return lambda: (next(loop), step(), plan)
    return step


def _transpile(startup, main, variant: str) -> transpiler.Plan | None:
    option, _, value = variant.partition("=")
    if option == "alone":
        return transpiler.GradAllReduce().transpile(startup, main, rank=0, endpoints=ALONE)
    if option == "k_steps":
        return transpiler.LocalSGD(k_steps=value).transpile(startup, main)
    if option == "weight":
        return transpiler.GradAllReduce().transpile(startup, main, weight=value)
    if option == "sync_batch_norm":
        return transpiler.GradAllReduce(sync_batch_norm=True).transpile(startup, main)
    if option == "min_ranks":
        ranks, _, limit = value.partition(", bucket_bytes=")
        rewriter = transpiler.GradAllReduce(min_ranks=ranks, bucket_bytes=limit or None)
        return rewriter.transpile(startup, main)
    if option == "bucket_bytes":
        return transpiler.GradAllReduce(bucket_bytes=value).transpile(startup, main)
    if option == "compression":
        kinds = {
            "onebit": transpiler.OneBit,
            "topk": transpiler.TopK,
            "powersgd": transpiler.PowerSGD,
        }
        compression = kinds[value](warmup_steps=WARMUP_STEPS) if value in kinds else value
        return transpiler.GradAllReduce(compression=compression).transpile(startup, main)
    if option == "sharded":
        return transpiler.ShardedOptimizer(offload_dir=value or None).transpile(startup, main)
    if option in ("together", "profile"):
        os.environ["PADDLE_COLLECTIVE_PROFILE"] = value
        return transpiler.GradAllReduce().transpile(startup, main)
    return None


def dygraph_step(workload: Workload, rank: int, variant: str) -> Callable[[], object]:
    """Paddle's own is "together". A "tuned" one has our tuning, and no communication."""
    if variant == "patched":
        transpiler.patch_fleet()
    if variant == "tuned":
        tune_process()
    network = _network(workload)
    if variant in ("together", "patched"):
        paddle.distributed.init_parallel_env()
        network = paddle.DataParallel(network)
    optimizer = getattr(paddle.optimizer, workload.optimizer)(RATE, parameters=network.parameters())
    x, y = map(paddle.to_tensor, workload.batch_for(rank).values())

    def loss_fn(x, y):
        return paddle.nn.functional.cross_entropy(network(x), y)

    def step() -> float:
        loss = loss_fn(x, y)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return loss.item()

    if variant != "compiled":
        return step
    compiled = transpiler.GradAllReduce().compile(loss_fn, optimizer)
    return lambda: compiled(x, y).item()
