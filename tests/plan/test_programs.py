"""A small program before each rewriter, and after it. Our ops are in capitals."""

import paddle
import pytest
from plans import x
from training import ON_PAPER, Training

from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    MultiThread,
    OneBitAdam,
    ShardedOptimizer,
    SingleProcessMultiThread,
)
from paddle_collective.transpiler.ir import adapter_for

FORWARD = "matmul matmul WEIGH(0) mean"
BEFORE = "matmul matmul mean mean_grad matmul_grad matmul_grad adam adam"
ONE_BY_ONE = f"""BEGIN_STEP {FORWARD} mean_grad
    matmul_grad ALL_REDUCE_START(0) FENCE matmul_grad ALL_REDUCE_START(1)
    ALL_REDUCE_WAIT(0) adam ALL_REDUCE_WAIT(1) adam END_STEP"""
BACKWARD = f"BEGIN_STEP {FORWARD} mean_grad matmul_grad matmul_grad"
AFTER = [
    (GradAllReduce, {"bucket_bytes": 1}, ONE_BY_ONE),
    (MultiThread, {"threads": 2}, ONE_BY_ONE),
    (
        SingleProcessMultiThread,
        {"threads": 2},
        f"{BACKWARD} ALL_REDUCE_START(0) ALL_REDUCE_WAIT(0) adam adam END_STEP",
    ),
    (
        GradAllReduce,
        {"accumulate_steps": 2},
        f"{BACKWARD} ALL_REDUCE_START(0) ALL_REDUCE_WAIT(0) UPDATE_IS_DUE if[adam adam] END_STEP",
    ),
    (
        MultiThread,
        {"trans_mode": "all_gather"},
        f"""{BACKWARD} GATHER_TURNS
        TAKE_TURN(0) adam adam TAKE_TURN(1) adam adam TAKE_TURN(2) END_STEP""",
    ),
    (
        OneBitAdam,
        {"freeze_step": 1},
        f"{BACKWARD} UPDATE_START(0) UPDATE_WAIT(0) UPDATE_IS_DUE if[adam adam] END_STEP",
    ),
    (ShardedOptimizer, {}, f"{BACKWARD} ALL_REDUCE_START(0) UPDATE_SHARDS END_STEP"),
    (LocalSGD, {"k_steps": 4}, f"BEGIN_LOCAL_STEP {BEFORE} END_LOCAL_STEP"),
]


def two_layers_of(rows):
    first, second = (paddle.nn.Linear(8, 8, bias_attr=False) for _ in range(2))
    return second(first(rows))


def two_layers():
    return two_layers_of(x()).mean()


def words_of(program):
    graph = adapter_for(program).read(program)

    def word(op):
        if op.body:
            return f"if[{' '.join(words(op.body))}]"
        if not op.own:
            return op.type
        numbers = [graph.describe(op)[1][name] for name in op.own.numbers[:1]]
        return op.own.name.upper() + "".join(f"({number})" for number in numbers)

    def words(ops):
        return [word(op) for op in ops if not op.type.startswith(("full", "yield"))]

    return " ".join(words(graph.ops)).split()


def test_batch_norm_over_all_replicas():
    training = Training(lambda: paddle.nn.BatchNorm1D(8)(two_layers_of(x())).mean(), "sgd")
    after = """BEGIN_STEP matmul matmul STATISTICS_START(0) batch_norm WEIGH(0) STATISTICS_FINISH(0)
        mean SEED mean_grad CLEAR_IF_NO_DATA CHANNEL_SUMS_START(0) batch_norm_grad
        CHANNEL_SUMS_FINISH(0) matmul_grad matmul_grad ALL_REDUCE_START(0) ALL_REDUCE_WAIT(0)
        sgd sgd sgd sgd END_STEP"""
    assert words_of(training.transpile(ON_PAPER, sync_batch_norm=True).main) == after.split()


@pytest.mark.parametrize(
    ("rewriter", "options", "after"), AFTER, ids=[f"{r.__name__}{o}" for r, o, _ in AFTER]
)
def test_a_program_before_and_after(rewriter, options, after):
    training = Training(two_layers, "adam")
    assert words_of(training.main) == BEFORE.split()
    training.transpile(ON_PAPER, rewriter=rewriter, **options)
    assert words_of(training.main) == after.split()
