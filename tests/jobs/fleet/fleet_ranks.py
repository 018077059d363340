"""One rank's part in the tests of strategies and of fleet's helpers."""

import os

import numpy as np
import paddle
from paddle import distributed, incubate
from paddle.distributed import fleet
from paddle.distributed.io import is_persistable
from training import Scenarios, Training, bits, outcome, own_rank

from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    ShardedOptimizer,
    TopK,
    TranspileError,
    distributed_optimizer,
    patch_fleet,
)
from paddle_collective.transpiler.frontends.fleet.fields import fate_of

scenarios = Scenarios()


def all_of():
    patch_fleet()
    patch_fleet()
    fleet.init(is_collective=True, strategy=strategy_with(nccl_comm_num=3))
    return scenarios()


def strategy_with(**fields):
    strategy = fleet.DistributedStrategy()
    for name, value in fields.items():
        setattr(strategy, name, value)
    return strategy


def momentum():
    return paddle.optimizer.Momentum(0.02)


def adam():
    return paddle.optimizer.Adam(0.01, beta1=0.8)


def lamb():
    def is_bias(parameter):
        return parameter.name.endswith(".b_0")

    return paddle.optimizer.Lamb(
        0.01, 0.125, beta1=0.8, epsilon=1e-8, exclude_from_weight_decay_fn=is_bias
    )


def lars():
    return incubate.optimizer.LarsMomentumOptimizer(0.02, 0.9, 0.5, 0.125)


MERGE = {"gradient_merge": True, "gradient_merge_configs": {"k_steps": 3}}
LOCAL = {"localsgd": True, "localsgd_configs": {"k_steps": 3, "begin_step": 2}}
DGC = {"dgc": True, "dgc_configs": {"rampup_begin_step": 2, "sparsity": [0.95]}}
LAMB = {"lamb_weight_decay": 0.125, "exclude_from_weight_decay": [".b_0"]}
# The fields, and the rewriter's class and options. Then the script's optimizer, and its stand-in.
STRATEGIES = {
    "default": ({}, GradAllReduce, {"nrings": 1}),
    "that of fleet.init": (None, GradAllReduce, {"nrings": 3}),
    "unfused": ({"fuse_all_reduce_ops": False}, GradAllReduce, {"nrings": 1, "bucket_bytes": 1}),
    "bucket size": (
        {"fuse_grad_size_in_MB": 2, "nccl_comm_num": 2},
        GradAllReduce,
        {"bucket_bytes": 2 << 20},
    ),
    "gradient_merge": (MERGE, GradAllReduce, {"nrings": 1, "accumulate_steps": 3}),
    "fp16": ({"fp16_allreduce": True}, GradAllReduce, {"nrings": 1, "compression": "fp16"}),
    "dgc": (DGC, GradAllReduce, {"nrings": 1, "compression": TopK(0.05, 2)}),
    "plain dgc": ({"dgc": True}, GradAllReduce, {"nrings": 1, "compression": TopK(0.001, 0)}),
    "localsgd": (LOCAL, LocalSGD, {"nrings": 1, "k_steps": 3, "begin_step": 2}),
    "localsgd in fp16": (
        {"localsgd": True, "fp16_allreduce": True},
        LocalSGD,
        {"nrings": 1, "begin_step": 1, "compression": "fp16"},
    ),
    "sharding": ({"sharding": True}, ShardedOptimizer, {}),
    "sharding and gradient_merge": (
        {"sharding": True, **MERGE},
        ShardedOptimizer,
        {"accumulate_steps": 3},
    ),
    "sharding's own merge": (
        {"sharding": True, "sharding_configs": {"gradient_merge_acc_step": 2}},
        ShardedOptimizer,
        {"accumulate_steps": 2},
    ),
    "lamb": ({"lamb": True, "lamb_configs": LAMB}, GradAllReduce, {"nrings": 1}, adam, lamb),
    "lars": (
        {"lars": True, "lars_configs": {"lars_coeff": 0.5, "lars_weight_decay": 0.125}},
        GradAllReduce,
        {"nrings": 1},
        momentum,
        lars,
    ),
}


def outcome_of(training, plan):
    training.rank, training.size = plan.rank, plan.size
    ops = [op.type if hasattr(op, "desc") else op.name() for op in training.main.global_block().ops]
    return bits(training.start().train(range(7)).parameters()), plan.fingerprint, ops


def both_ways(fields, rewriter, options, given=momentum, meant=momentum):
    strategy = None if fields is None else strategy_with(**fields)
    through_fleet = Training("plain", lambda: fleet.distributed_optimizer(given(), strategy))
    direct = Training("plain", meant).transpile(rewriter=rewriter, **options)
    return outcome_of(through_fleet, through_fleet.optimizer.plan), outcome_of(direct, direct.plan)


@scenarios.add
def strategies():
    return {name: both_ways(*case) for name, case in STRATEGIES.items()}


@scenarios.add
def halves_of_minimize():
    training = Training("plain", None)
    with training.building(), paddle.utils.unique_name.guard():
        optimizer = distributed_optimizer(momentum(), strategy_with())
        optimizer.apply_optimize(training.loss, None, optimizer.backward(training.loss))
    direct = Training("plain", momentum).transpile(nrings=1)
    return outcome_of(training, optimizer.plan)[0], outcome_of(direct, direct.plan)[0]


@scenarios.add
def saves_under_sharding():
    results = []
    for optimizer in adam, momentum:
        training, resumed, folder = sharded(optimizer), sharded(optimizer), optimizer.__name__
        for step in range(3):
            for _ in range(step):  # also twice after the same step
                save_persistables(training, folder)
            training.train([step])
        save_persistables(training, folder)
        with paddle.static.scope_guard(resumed.scope), resumed.building():
            fleet.load_model(folder, 0)
        alone = load_persistables(Training("plain", optimizer).start(), folder)
        ends = [each.train(range(3, 6)).parameters() for each in (training, resumed, alone)]
        results.append((*ends, os.listdir(folder)))
    return results


@scenarios.add
def first_worker_saves_under_sharding():
    results = []
    for optimizer in adam, momentum:
        training, folder = sharded(optimizer), f"first {optimizer.__name__}"
        for step in range(3):
            training.train([step])
            if training.rank == 0:
                save_persistables(training, folder)
        fleet.barrier_worker()
        bare = load_persistables(Training("plain", None).start(), folder)
        messages = [
            outcome(lambda e=each, f=folder: load_persistables(e, f).train([3]), Exception)
            for each in (sharded(optimizer), Training("plain", optimizer).start())
        ]
        hidden = sum(name.startswith(".") for name in os.listdir(folder))
        results.append((training.parameters(), bare.parameters(), messages, hidden))
    return results


def sharded(optimizer):
    strategy = strategy_with(sharding=True)
    training = Training("plain", lambda: fleet.distributed_optimizer(optimizer(), strategy))
    training.rank, training.size = own_rank(), fleet.worker_num()
    return training.start()


def save_persistables(training, folder):
    with paddle.static.scope_guard(training.scope):
        fleet.save_persistables(training.exe, folder, training.main)


def load_persistables(training, folder):
    with paddle.static.scope_guard(training.scope):
        paddle.static.load_vars(training.exe, folder, training.main, predicate=is_persistable)
    return training


def fields_of(descriptor, group=""):
    for field in descriptor.fields:
        if field.message_type:
            yield from fields_of(field.message_type, f"{group}{field.name}.")
        else:
            yield group + field.name


@scenarios.add
def fates():
    names = fields_of(fleet.DistributedStrategy().strategy.DESCRIPTOR)
    return {name: (fate := fate_of(name)) and fate.value for name in names}


@scenarios.add
def collectives():
    """Each gets `x`, which is [[0, 1], [2, 3]] plus ten times the rank."""
    rank, results = own_rank(), {}

    def build():
        x = paddle.static.data("x", [2, 2], "float32")

        def in_place(name, call, *arguments, **options):
            results[name] = x * 1
            call(results[name], *arguments, **options)

        in_place("sum", distributed.all_reduce)
        in_place("max", distributed.stream.all_reduce, distributed.ReduceOp.MAX, sync_op=True)
        in_place("avg", distributed.all_reduce, op=getattr(distributed.ReduceOp, "AVG", 4))
        in_place("reduce", distributed.reduce, dst=1)
        in_place("broadcast", distributed.broadcast, src=1)
        in_place("reduce_scatter", distributed.reduce_scatter, tensor_list=[x, -x])
        in_place("scatter", distributed.scatter, [x, -x] if rank == 1 else None, src=1)
        distributed.wait(x)
        distributed.all_gather(gathered := [], x)
        distributed.all_gather(scalars := [], x.sum())
        distributed.alltoall(in_tensor_list=[x, -x], out_tensor_list=(swapped := []))
        lists = {"all_gather": gathered, "scalars": scalars, "alltoall": swapped}
        results.update({name: paddle.stack(parts) for name, parts in lists.items()})
        refusals.append(outcome(lambda: distributed.send(x, 1 - rank), TranspileError))
        refusals.append(outcome(lambda: distributed.broadcast(x, 2), TranspileError))
        return x.mean()

    refusals = []
    program = Training(build, None).start()
    x = np.arange(4).reshape(2, 2) + 10 * rank
    runs = [program.run({"x": x}, results.values()) for _ in range(50)]
    return [dict(zip(results, each, strict=True)) for each in runs], refusals


@scenarios.add
def helpers():
    rank, util, metrics = own_rank(), fleet.util, fleet.metrics
    own = np.array([1.0, 4.0]) if rank else np.array([2.0, 3.0])
    fleet.barrier_worker()
    util.barrier()
    distributed.barrier()
    return {
        "sum": util.all_reduce(own).tolist(),
        "min": util.all_reduce((rank, 5 - rank), "min", "all").tolist(),
        "mixed": util.all_reduce(0.5 if rank else 0).tolist(),
        "gather": util.all_gather(rank + 7),
        "metrics": [each(own).tolist() for each in (metrics.sum, metrics.max, metrics.min)],
        "acc": metrics.acc(own[:1], own[1:]),
        "own": own.tolist(),
        "server": outcome(lambda: util.barrier("server"), ValueError),
    }
