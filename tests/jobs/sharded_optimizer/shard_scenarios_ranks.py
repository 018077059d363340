"""ShardedOptimizer among loaded files, odd programs and bad disks. Each is one rank's part."""

import errno
import os
from functools import partial
from pathlib import Path
from unittest import mock

import fed
import models
import numpy as np
import paddle
from jobs.checkpoints.checkpoints_ranks import load, save
from jobs.sharded_optimizer.sharding_ranks import large, swap_files
from training import ALONE, Scenarios, Training, outcome, own_rank

from paddle_collective.transpiler import LocalSGD, ShardedOptimizer, broadcast_parameters

IS_PIR = not paddle.__version__.startswith("2.")
all_of = Scenarios()


def sharded(model="mlp", optimizer="adam", dtype="float64", **options):
    training = Training(model, optimizer, dtype)
    return training.transpile(rewriter=ShardedOptimizer, **options).start()


def refusal(training, step=9):
    """The error of a step that must change nothing."""
    before = training.parameters()
    message = outcome(lambda: training.train([step]))
    assert all(np.array_equal(before[name], now) for name, now in training.parameters().items())
    return message


@all_of.add
def bytes_of_moments():
    training = sharded(large, dtype="float32")
    names = [f"{name}_moment{n}_0" for name in training.parameters() for n in (1, 2)]
    at_start = sum(training.get(name).nbytes for name in names)
    whole = 2 * sum(each.nbytes for each in training.train([0]).parameters().values())
    return at_start / whole, sum(training.get(name).nbytes for name in names) / whole


@all_of.add
def one_rank_sets_two_values():
    training = sharded().train(range(9))
    if training.rank == 1:
        weight = training.get("linear_1.w_0")
        weight[3, 1] = weight[29, 7] = 5
        training.set("linear_1.w_0", weight)
    return refusal(training)


@all_of.add
def ranks_clip_differently():
    def start(kind, **options):
        clip = kind(100 if own_rank() == 0 else 0.01)
        training = Training("mlp", lambda: paddle.optimizer.Momentum(0.1, grad_clip=clip))
        return outcome(training.transpile(**options).start)

    by_norm, by_global_norm = paddle.nn.ClipGradByNorm, paddle.nn.ClipGradByGlobalNorm
    ways = {"rewriter": ShardedOptimizer}, {"rewriter": LocalSGD}, {"compression": "onebit"}
    return [start(kind, **way) for kind in (by_norm, by_global_norm) for way in ways]


@all_of.add
def files_of_a_sharded_job():
    training, own = sharded().train(range(3)), f"sharded-{own_rank()}"
    training.save(own)
    save(training, "checkpoints")
    ends, messages = [training.train(range(3, 6)).parameters()], {}
    training = sharded()
    training.load(own)
    ends.append(training.train(range(3, 6)).parameters())
    training.load("sharded-0")
    messages["step"] = refusal(training)
    messages["save"] = outcome(lambda: save(training, "checkpoints"))
    load(training, "checkpoints")
    ends.append(training.train(range(3, 6)).parameters())
    if training.rank == 0:
        training.load(own)
    messages["one rank"] = outcome(
        lambda: broadcast_parameters(training.plan, scope=training.scope)
    )
    return ends, messages


@all_of.add
def files_of_a_single_process():
    """The parameters after it, and after each way of going on from its file."""
    alone, own = Training(large, "adam", "float64"), f"alone-{own_rank()}"
    alone.start().train(range(3)).save(own)
    ends, messages = [alone.train(range(3, 6)).parameters()], []
    for options in {}, {"offload_dir": "swap"}:
        training = sharded(large, **options)
        training.load(own)
        ends.append(training.train(range(3, 6)).parameters())
        if training.rank == 1:
            training.load(own)
        messages.append(refusal(training))
        broadcast_parameters(training.plan, 1, scope=training.scope)
        ends.append(training.train(range(3, 6)).parameters())
    return ends, messages


@all_of.add
def file_of_an_offloaded_job():
    training = sharded(large, offload_dir="swap").train(range(2))
    training.save(f"offloaded-{own_rank()}")
    training.train([2]).load(f"offloaded-{own_rank()}")
    return refusal(training)


@all_of.add
def shard_in_a_single_process():
    """The error of training on from it, and whether the weights alone load."""
    shown = []
    for optimizer in "momentum", "adam":
        training, path = sharded(optimizer=optimizer).train([0]), f"shard-{own_rank()}"
        training.save(path)
        alone, bare = (Training("mlp", each, "float64").start() for each in (optimizer, None))
        bare.load(path)
        raised = outcome(lambda a=alone, path=path: (a.load(path), a.train([1])), Exception)
        saved, never_stopped = training.parameters(), training.train([1]).parameters()
        again = sharded(optimizer=optimizer)
        again.load(path)
        resumed = again.train([1]).parameters()
        shown.append((raised, (saved, bare.parameters()), (never_stopped, resumed)))
    return shown


@all_of.add
def shard_through_save_vars():
    """The first error on the way from there to a single process's step."""
    training, folder = sharded(optimizer="momentum").train([0]), f"vars-{own_rank()}"
    alone = Training("mlp", "momentum", "float64").start()

    def way():
        for each, call in (training, paddle.static.save_vars), (alone, paddle.static.load_vars):
            with paddle.static.scope_guard(each.scope):
                call(each.exe, folder, each.main, predicate=paddle.distributed.io.is_persistable)
        alone.train([1])

    return outcome(way, Exception)


@all_of.add
def weights_set_on_one_rank_between_checks():
    training = sharded().train(range(5))
    if training.rank == 1:
        training.set("linear_1.w_0", 2 * training.get("linear_1.w_0"))
    return refusal(training)


@all_of.add
def fetched_gradients():
    """The errors of a raw one and a clipped one; and a copy, with that of one process."""
    errors, copies = [], []
    for optimizer in "sgd", "global_clip":
        training = Training("plain", optimizer, "float64")
        raw = training.minimized[1][0][1]
        given = training.minimized[0][-1]
        given = given.operand_source(2) if IS_PIR else given.input("Grad")[0]
        training.transpile(rewriter=ShardedOptimizer).start()
        feed = training.share(models.batch(0))
        for fetched in raw, given:
            errors.append(outcome(partial(training.run, feed, [fetched, training.loss])))
        training.run(feed, [training.loss])
    for is_sharded in True, False:
        training = Training("plain", "sgd", "float64")
        with training.building():
            fetched = paddle.assign(training.minimized[1][0][1])
        if is_sharded:
            training.transpile(rewriter=ShardedOptimizer)
        training.start()
        copies.append([training.run(training.share(models.batch(n)), [fetched])[0] for n in (0, 1)])
    return errors, copies


@all_of.add
def file_that_fails_on_its_second_reading():
    training = sharded().train(range(3))
    save(training, "read twice")
    expected, read_bytes, readings = training.train([3]).parameters(), Path.read_bytes, []

    def failing(path):
        readings.append(path)
        if own_rank() == 1 and len(readings) == last:
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(path)

    with mock.patch.object(Path, "read_bytes", failing):
        last = None
        load(training, "read twice")
        last = 2 * len(readings)
        messages = [outcome(lambda: load(training, "read twice"))]
    messages += [refusal(training), outcome(lambda: save(training, "read twice"))]
    training.save(f"spoiled-{own_rank()}")
    fresh = sharded()
    fresh.load(f"spoiled-{own_rank()}")
    of_the_file = refusal(fresh)
    load(training.start(), "read twice")
    return messages, of_the_file, expected, training.train([3]).parameters()


@all_of.add
def half_precision():
    """Weights from 1 and then from 2, after steps that are each too small to show in them."""
    found = {}
    # In PIR, Paddle builds no other update of half floats for the CPU than SGD in bfloat16.
    for dtype, keeps_master in ("bfloat16", False), ("bfloat16" if IS_PIR else "float16", True):

        def model(dtype=dtype):
            weight = models.weight_of(
                [64], dtype, default_initializer=paddle.nn.initializer.Constant(1)
            )
            return paddle.mean(weight.astype("float32") * paddle.static.data("g", [64]))

        def optimizer(keeps_master=keeps_master):
            kind = (
                paddle.optimizer.SGD if IS_PIR else partial(paddle.optimizer.Momentum, momentum=0.0)
            )
            return kind(2**-13, multi_precision=keeps_master)

        def steps(training, count):
            for _ in range(count):
                training.run({"g": np.full(64, 64.0 + 128 * training.rank)})
            return training.get("weight_0")

        first = sharded(model, optimizer, "float32")
        steps(first, 7)
        save(first, f"{dtype}-{keeps_master}")
        training = sharded(model, optimizer, "float32")
        load(training, f"{dtype}-{keeps_master}")
        found[dtype, keeps_master] = [steps(training, 25)]
        two = np.full(64, 2, "float16") if dtype == "float16" else np.full(64, 0x4000, "uint16")
        training.set("weight_0", two)
        found[dtype, keeps_master].append(steps(training, 32))
    return found


@all_of.add
def loss_scaling():
    """Sharded and not, with a step that overflows on rank 1 alone."""

    def optimizer():
        return paddle.static.amp.decorate(paddle.optimizer.Adam(0.01), init_loss_scaling=64.0)

    ends = []
    for options in ({}, {"rewriter": ShardedOptimizer}) if not IS_PIR else ():
        training = Training(fed.model(), optimizer).transpile(**options).start()
        for step in range(5):
            gradients = fed.gradients(step, training.rank)
            gradients[0][0, 0] = np.inf if (own_rank(), step) == (1, 2) else 0
            training.run(fed.feed_for(gradients))
        ends.append(training.parameters())
    return ends


@all_of.add
def no_folder_on_one_rank():
    Path("a file").touch()
    folder = "a file/swap" if own_rank() else "swap"
    return outcome(lambda: sharded(large, offload_dir=folder).train([0]))


@all_of.add
def flipped_bit_in_a_swap_file():
    """Two jobs share the folder, and the other goes on."""
    folder = Path.cwd() / "shared"
    training = sharded(large, offload_dir=folder).train([0])
    [link] = swap_files(folder)
    other = sharded(large, offload_dir=folder, where=ALONE).train([0])
    if training.rank == 1:
        with link.open("r+b") as file:
            [byte] = os.pread(file.fileno(), 1, 3_000_000)
            os.pwrite(file.fileno(), bytes([byte ^ 16]), 3_000_000)
    messages = outcome(lambda: save(training, "never")), outcome(lambda: training.train([1]))
    other.train([1])
    return messages, f"/proc/{os.getpid()}/fd/{link.name}", os.listdir(folder) + os.listdir("never")


def on_small_disks():
    """Under a mount namespace of its own: see the test."""
    return [outcome(lambda f=each: sharded(large, offload_dir=f).train([0, 1])) for each in "ab"]
