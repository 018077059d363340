"""What only legacy programs have. Each function is one rank's part."""

import itertools
import os
from functools import partial
from pathlib import Path

import models
import numpy as np
import paddle
from harness import written
from jobs.grad_all_reduce import equivalence_ranks as equivalence
from jobs.grad_all_reduce import scenarios_ranks as scenarios
from paddle import nn
from paddle.distributed.transpiler import collective
from training import ALONE, Scenarios, ThreadedTraining, Training, error, outcome, own_rank

from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    MultiThread,
    TranspileError,
    synchronize,
)
from paddle_collective.transpiler.ir.writer import RING

ROWS = 100_000

all_of = Scenarios()
scenario = all_of.add


def on_2_6(function):
    """Paddle 3 has lost, for this IR, ops that the function needs."""
    return scenario(function) if paddle.__version__.startswith("2.") else function


def started(*model, **options):
    return Training(*model).transpile(**options).start()


def recommender():
    """One table that is looked up twice, another, and a dense layer."""
    table, other = (nn.Embedding(ROWS, 4, sparse=True) for _ in range(2))
    user, item = (paddle.static.data(name, [-1], "int64") for name in ("user", "item"))
    found = paddle.concat([table(user), table(item), other(item)], axis=1)
    logits = nn.Linear(12, models.CLASSES)(found)
    return nn.functional.cross_entropy(logits, paddle.static.data("y", [-1], "int64"))


def clicks(step, size=12):
    # A few rows come again and again, also on two ranks at once, and most never.
    random = np.random.default_rng(step)
    ids = {name: random.integers(20, size=size) ** 3 for name in ("user", "item")}
    return {**ids, "y": models.batch(step, size)["y"]}


def lazy_adam():
    return paddle.optimizer.Adam(0.01, lazy_mode=True)


def changed_rows(start, end):
    return {name: (np.flatnonzero((start[name] != end[name]).any(axis=-1))) for name in start}


def against_one_process(training, model, batch, runs=1):
    """The error after 20 steps, whether the same rows have moved, and a sample to compare."""
    start, alone = training.parameters(), Training(*model).start()
    for name, value in start.items():
        alone.set(name, value)
    found = training.train(batch=batch, runs=runs).parameters()
    expected = alone.train(batch=batch).parameters()
    moved = [changed_rows(start, each)["embedding_0.w_0"].tolist() for each in (found, expected)]
    return error(found, expected), moved, {name: value[:8000] for name, value in found.items()}


@scenario
def sparse_embeddings():
    model = recommender, lazy_adam, "float64"
    results = [
        against_one_process(started(*model, backend=backend), model, clicks)
        for backend in ("shm", "gloo")
    ]
    results.append(against_one_process(started(*model, accumulate_steps=2), model, clicks, runs=2))
    threaded = ThreadedTraining(*model).transpile(rewriter=MultiThread, threads=2)
    with threaded.started():
        results.append(against_one_process(threaded, model, clicks))
    return results


@scenario
def sparse_under_plain_adam():
    def small_table(*names):
        table = nn.Embedding(20, 6, sparse=True)
        found, *unused = (table(paddle.static.data(name, [-1], "int32")) for name in names)
        logits = nn.Linear(6, models.CLASSES)(found + unused[0] * 0.0 if unused else found)
        return nn.functional.cross_entropy(logits, paddle.static.data("y", [-1], "int64"))

    def batch(step):
        # The highest id varies, so that Paddle would find an earlier step's behind this one's.
        ids = np.random.default_rng(step).integers(20 - step % 4 * 5, size=12)
        return {"ids": ids, "last": np.full(12, 19), "y": models.batch(step)["y"]}

    def adam():
        # Paddle adds it in one place for the rows that it is given, and in another for the rest.
        return paddle.optimizer.Adam(0.01, epsilon=1e-30)

    training = started(lambda: small_table("ids"), adam, "float64")
    # One process is safe if it always looks up the last row too.
    alone = Training(lambda: small_table("ids", "last"), adam, "float64").start()
    for name, value in training.parameters().items():
        alone.set(name, value)
    return [each.train(range(200), batch).parameters() for each in (training, alone)]


@scenario
def sparse_gradients_that_paddle_misreads():
    """Paddle alone fails these: its Adam reads too far, and the others miss rows that come once."""
    optimizers = paddle.optimizer
    kinds = {
        "adam": lambda: optimizers.Adam(0.01, epsilon=1e-30),
        "momentum": lambda: optimizers.Momentum(0.1),
        "rmsprop": lambda: optimizers.RMSProp(0.01),
    }
    ways = {"local": {"rewriter": LocalSGD, "k_steps": 3}, "shared": {}, "alone": {"where": ALONE}}

    def table(sparse, is_safe=False):
        rows = nn.Embedding(40, 6, sparse=sparse)
        found = rows(paddle.static.data("ids", [-1], "int64"))
        if is_safe:
            found = found + rows(paddle.static.data("last", [-1], "int64")) * 0.0
        return models.classify(nn.Linear(6, models.CLASSES)(found))

    def batch(step):
        ids = np.random.default_rng(step).permutation(40 - step % 4 * 8)[:12]
        return {"ids": ids, "last": np.full(12, 39), "y": models.batch(step)["y"]}

    errors, sparse = {}, partial(table, True)
    for (name, kind), (way, options) in itertools.product(kinds.items(), ways.items()):
        # Paddle's sparse Adam corrects its bias a step ahead of its dense one.
        right = partial(table, name == "adam", name == "adam")
        both = (started(model, kind, "float64", **options) for model in (sparse, right))
        errors[name, way] = error(*(each.train(range(30), batch).parameters() for each in both))
    on_paddles_ops = partial(started, sparse, kinds["adam"], backend="paddle", **ways["local"])
    return errors, outcome(on_paddles_ops, TranspileError)


@scenario
def sparse_on_the_wire():
    training = started(recommender, lazy_adam, backend="gloo").train(range(2), clicks)
    before = written()
    training.train([2], clicks)
    return written() - before, training.plan.explain()


@scenario
def sparse_refusals():
    return [
        outcome(lambda: Training(recommender, lazy_adam).transpile(**options), TranspileError)  # noqa: B023
        for options in (
            {"backend": "paddle"},
            {"rewriter": MultiThread, "trans_mode": "all_gather"},
        )
    ]


@scenario
def evaluates_on_rank_0():
    values = []
    for options in ({}, {"accumulate_steps": 2}, {"rewriter": LocalSGD}, {"backend": "paddle"}):
        training = Training("plain").transpile(timeout=20, **options)
        evaluation = paddle.static.Program()
        with (
            paddle.static.program_guard(evaluation, training.startup),
            paddle.utils.unique_name.guard(),
        ):
            models.plain()
        copy = training.main.clone(for_test=True)
        before = training.start().train(range(4)).parameters()
        feed, loss = training.typed(models.batch(99)), [training.loss.name]
        if training.rank == 0:
            run = training.exe.run
            losses = [run(each, feed, loss, scope=training.scope)[0] for each in (evaluation, copy)]
            values.append((losses, before, training.parameters()))
        training.train(range(2))
    return values


@scenario
def loads_a_file_of_one_process():
    alone = Training("plain", "adam", "float64", seed=4).start().train(range(10))
    alone.save(f"alone{own_rank()}")
    training = started("plain", "adam", "float64")
    training.load(f"alone{own_rank()}")
    return [each.train(range(10, 20)).parameters() for each in (training, alone)]


@scenario
def startup_runs_at_any_time():
    training = Training("plain", "adam")
    training.rank, training.size = own_rank(), 2
    before = training.start().train([0]).start().parameters()
    too_early = outcome(lambda: training.transpile().train([0]), Exception)
    snapshots = [training.start().parameters(), training.train([0]).start().parameters()]
    training.exe = paddle.static.Executor(paddle.CPUPlace())
    snapshots.append(training.start().parameters())
    return before, too_early, snapshots, training.train().parameters()


@scenario
def trains_a_compiled_program():
    training = started("plain", "momentum", "float64")
    alone = Training("plain", "momentum", "float64").start().train().parameters()
    main, training.main = training.main, paddle.static.CompiledProgram(training.main)
    training.train()
    training.main = main
    return training.parameters(), alone


@scenario
def saves_for_inference():
    training = started("plain", accumulate_steps=2).train(range(2))
    block = training.main.global_block()
    [loss_op] = (op for op in block.ops if op.type == "softmax_with_cross_entropy")
    logits, path = block.var(loss_op.input("Logits")[0]), f"inference{training.rank}/model"
    with paddle.static.scope_guard(training.scope):
        paddle.static.save_inference_model(
            path, [block.var("x")], [logits], training.exe, program=training.main
        )
        paddle.distributed.io.save_persistables(training.exe, f"all{training.rank}", training.main)
        program, _, _ = paddle.static.load_inference_model(path, training.exe)
    return [op.type for op in program.global_block().ops], os.listdir(f"all{training.rank}")


def paddles_own(name):
    """Paddle's transpiler, with the repairs without which it cannot run on a CPU."""
    training = Training("plain", "momentum")
    endpoints = os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")
    training.rank, training.size = own_rank(), len(endpoints)
    theirs = getattr(collective, name)(nrings=1)
    theirs._init_communicator = lambda *_: None
    theirs.transpile(training.startup, training.main, own_rank(), endpoints, endpoints[0], False)
    for block in (training.startup.global_block(), training.main.global_block()):
        for index, op in reversed(list(enumerate(block.ops))):
            if op.type.startswith("c_sync_"):
                block._remove_op(index)
            elif op.type == "c_allreduce_sum":
                # The same sum. On a CPU, 2.6.2's own op for it does not use the Gloo context.
                ends = {"inputs": {"x": op.input("X")}, "outputs": {"out": op.output("Out")}}
                block._remove_op(index)
                block._insert_op(index, type="all_reduce", attrs={"ring_id": RING}, **ends)
            elif op.has_attr("ring_id"):
                op._set_attr("ring_id", RING)
    return training


@scenario
def matches_paddles_classes():
    # This makes the Gloo context, on loopback alone, that Paddle's classes do not.
    started("plain", backend="paddle")
    return [
        (
            started("plain", "momentum", rewriter=ours).train().parameters(),
            paddles_own(ours.__name__).start().train().parameters(),
        )
        for ours in (GradAllReduce, LocalSGD)
    ]


@on_2_6
def whole_batch():
    results = {}
    for number, case in enumerate(LEGACY_CASES):
        backend = ("shm", "gloo")[number % 2]
        training = case.build().transpile(backend=backend, accumulate_steps=case.accumulate_steps)
        found = training.start().train(batch=case.batch, runs=case.accumulate_steps).parameters()
        if number % training.size == training.rank:
            expected = case.build().start().train(batch=case.batch).parameters()
            results[str(case)] = error(found, expected)
    return results


# Paddle 2.6 cannot build the others, and merges updates only in float32.
LEGACY_CASES = [
    case._replace(dtype="float32") if case.optimizer.startswith("merged") else case
    for case in equivalence.WHOLE_BATCH
    if case.optimizer not in ("amsgrad", "asgd", "nadam", "radam", "rprop", "own_norm_clip")
    and case.model != "odd_parameters"
    and (case.model == "mlp" or case.optimizer == "momentum")
]


def with_auc():
    logits = nn.Linear(8, 2)(paddle.static.data("x", [-1, 8], "float32"))
    labels = paddle.static.data("y", [-1], "int64") % 2
    _, _, with_auc.counters = paddle.static.auc(nn.functional.softmax(logits), labels.unsqueeze(1))
    return nn.functional.cross_entropy(logits, labels)


@on_2_6
def counts_auc_locally():
    results = []
    for rewriter in (GradAllReduce, LocalSGD):
        training = started(with_auc, rewriter=rewriter).train()
        synchronize(training.plan, scope=training.scope)
        results.append(training.get(with_auc.counters[2].name).sum())
    return results


@on_2_6
def shares_no_mean_through_memory():
    return scenarios.gradient_shares_memory("auto")


@on_2_6
def trains_two_programs():
    return scenarios.trains_two_programs("auto"), scenarios.train_gan(None)[1]


def from_dataset(threads):
    def model():
        model.feeds = [paddle.static.data("x", [-1, 8]), paddle.static.data("y", [-1, 1], "int64")]
        return nn.functional.cross_entropy(nn.Linear(8, 5)(model.feeds[0]), model.feeds[1])

    training, files = started(model, timeout=20), []
    for thread in range(threads):
        shares = [training.share(models.batch(step)) for step in range(20)]
        rows = (row for share in shares for row in zip(share["x"], share["y"], strict=True))
        files.append(Path(f"rows.{training.rank}.{thread}"))
        files[-1].write_text("".join(f"8 {' '.join(map(str, x))} 1 {y}\n" for x, y in rows))
    dataset = paddle.distributed.QueueDataset()
    dataset.init(batch_size=6, thread_num=threads, use_var=model.feeds)
    dataset.set_filelist(list(map(str, files)))
    training.exe.train_from_dataset(training.main, dataset, training.scope)
    alone = Training(model).start()
    for step in range(20):
        alone.run({"x": models.batch(step)["x"], "y": models.batch(step)["y"][:, None]})
    return training.parameters(), alone.parameters()


@on_2_6
def trains_from_a_dataset():
    return outcome(lambda: from_dataset(2)), from_dataset(1)


def save_a_program():
    Training().start().save("model")
