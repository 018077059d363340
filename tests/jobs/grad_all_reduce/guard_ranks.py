"""What scripts do to their programs after `transpile()`. Each function is one rank's part."""

import gc
import os
import time
import warnings
from pathlib import Path
from unittest import mock

import models
import numpy as np
import paddle
from paddle import nn
from training import Scenarios, Training, outcome, own_rank

from paddle_collective.ops import Communicator
from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    ShardedOptimizer,
    broadcast_parameters,
    join,
    load_checkpoint,
    plan_of,
    save_checkpoint,
    synchronize,
)

WEIGHT = "linear_0.w_0"
REWRITERS = {
    "plain": {},
    "accumulating": {"accumulate_steps": 2},
    "sharded": {"rewriter": ShardedOptimizer},
    "local": {"rewriter": LocalSGD},
    "paddle": {"backend": "paddle"},
}

on_both, on_legacy, on_pir = Scenarios(), Scenarios(), Scenarios()


def all_of():
    return on_both() | (on_pir if paddle.framework.in_pir_mode() else on_legacy)()


def one_process():
    """The oracle: untranspiled, on the whole batch."""
    gaining = add_total(add_average(plain())).start().train(range(5))
    warming = Training(warming_up, "momentum", "float64").start().train(range(5))
    results = {name: plain(name).start().train().parameters() for name in ("momentum", "sgd")}
    results |= {name: gaining.get(name) for name in ("average", "total")}
    results["one step"] = plain("sgd").start().train([0]).parameters()
    return results | {"warming up": warming.parameters()}


def plain(optimizer="momentum", **options):
    return Training("plain", optimizer, "float64", **options)


def refusal(training, program=None):
    """The error of one step, and whether the parameters are still as they were."""
    before, main = training.parameters(), training.main
    training.main = main if program is None else program
    message = outcome(lambda: training.train([0]))
    training.main = main
    return message, all(np.array_equal(before[name], training.get(name)) for name in before)


@on_both.add
def runs_a_clone_from_before():
    found = {}
    for name, options in REWRITERS.items():
        training = plain()
        copy = training.main.clone()
        # The executor has compiled it already.
        assert refusal(training.start(), copy) == (None, False)
        found[name] = refusal(training.transpile(**options).start(), copy)
    return found


@on_both.add
def runs_a_clone_from_afterwards():
    training = plain().transpile().start()
    training.main, training.startup, training.plan = training.main.clone(), None, None
    training.exe = paddle.static.Executor(paddle.CPUPlace())
    training.optimizer = training.minimized = None
    gc.collect()
    return training.train().parameters(), plan_of(training.main).size


@on_both.add
def starts_and_trains_the_originals():
    training = plain()
    originals = training.startup.clone(), training.main.clone()
    training.transpile()
    training.exe.run(originals[0])
    return outcome(lambda: training.exe.run(originals[1], training.typed(models.batch(0))))


@on_both.add
def minimizes_too_late():
    found = {}
    for name, options in REWRITERS.items():
        training = plain().transpile(**options)
        with training.building(), paddle.utils.unique_name.guard("late_"):
            head = nn.Linear(1, 1)
            loss = head(paddle.static.data("flag", [-1, 1])).mean()
            paddle.optimizer.SGD(0.1, parameters=head.parameters()).minimize(loss)
        training.feeds["flag"] = "float32"
        found[name] = refusal(training.start())
    return found


@on_both.add
def updates_by_hand_in_a_clone():
    training = plain(None)
    with training.building():
        pairs = paddle.static.append_backward(training.loss)
        for parameter, gradient in pairs:
            paddle.assign(paddle.subtract(parameter, gradient), parameter)
    copy = training.main.clone()
    return refusal(training.transpile(params_grads=pairs).start(), copy)


@on_both.add
def fine_tunes_on_one_rank():
    training = plain().transpile().start().train(range(10))
    if training.rank == 1:
        return None
    training.save("trained")
    tuning = plain()
    own_scope, tuning.scope = tuning.scope, training.scope
    refused = refusal(tuning)
    tuning.scope = own_scope
    tuning.start().load("trained")
    return refused, tuning.train(range(10, 20)).parameters()


def persistable(name, shape, dtype, value):
    if not paddle.framework.in_pir_mode():
        return paddle.static.create_global_var(shape, value, dtype, persistable=True, name=name)
    start = nn.initializer.Constant(value)
    return paddle.pir.core.create_persistable_value(dtype, shape, name=name, initializer=start)


def add_average(training, start=0.0, detaches=False):
    """Half of the old one, and half of the weight."""
    [weight] = (p for p in training.main.global_block().all_parameters() if p.name == WEIGHT)
    with training.building():
        average = persistable("average", list(weight.shape), "float64", start)
        weight = weight.detach() if detaches else weight
        paddle.assign(paddle.scale(paddle.add(average, weight), 0.5), average)
    return training


def add_total(training):
    with training.building():
        total = persistable("total", [], "float64", 0.0)
        paddle.assign(paddle.add(total, training.loss), total)
    return training


@on_both.add
def gains_variables():
    def built():
        return add_total(add_average(plain().transpile(), start=7.0 * own_rank())).start()

    def state(training):
        return training.get("average"), training.get("total")

    first, second = built().train(range(5)), built()
    save_checkpoint(first.plan, "gained", scope=first.scope)
    load_checkpoint(second.plan, "gained", scope=second.scope)
    found = {"saved": state(first), "loaded": state(second)}
    with join(first.plan, scope=first.scope):
        first.train(range(5, 6 + 3 * first.rank))
    found["joined"] = state(first)
    second.set("average", np.full_like(second.get("average"), second.rank))
    broadcast_parameters(second.plan, 1, scope=second.scope)
    found["broadcast"] = state(second)
    return found, first.plan.fingerprint == plain().transpile().plan.fingerprint


@on_both.add
def gains_an_average_on_one_rank():
    def built():
        training = plain().transpile()
        return (add_average(training) if training.rank == 0 else training).start()

    first, second = built(), built()
    with join(first.plan, scope=first.scope):
        first.train(range(5))
    save_checkpoint(first.plan, "one", scope=first.scope)
    load_checkpoint(second.plan, "one", scope=second.scope)
    return second.get("average") if second.rank == 0 else None


@on_both.add
def loads_a_checkpoint_from_before_the_average():
    old = plain().transpile().start().train(range(5))
    save_checkpoint(old.plan, "older", scope=old.scope)
    new = add_average(plain().transpile()).start()
    with warnings.catch_warnings(record=True) as caught:
        load_checkpoint(new.plan, "older", scope=new.scope)
    save_checkpoint(new.train(range(5, 20)).plan, "older", scope=new.scope)
    return new.parameters(), [str(each.message) for each in caught]


@on_both.add
def averages_once_an_update():
    found = {}
    for name in ("plain", "sharded", "paddle"):
        training = add_average(plain().transpile(**REWRITERS[name], accumulate_steps=2))
        found[name] = training.start().train(range(5), runs=2).get("average")
    return found


@on_both.add
def averages_once_an_update_on_one_rank_and_in_a_clone():
    training = plain().transpile(accumulate_steps=2)
    if training.rank == 0:
        add_average(training)
    programs = training.main, training.main.clone()
    training.start()
    for step in range(5):
        training.main = programs[step % 2]
        training.train([step], runs=2)
    return training.get("average") if training.rank == 0 else None


@on_pir.add
def averages_a_detached_weight():
    def averaged(**options):
        training = add_average(plain(), detaches=True).transpile(**options).start()
        return training.train(range(5), runs=options.get("accumulate_steps", 1)).get("average")

    ways = {"accumulate_steps": 2}, {"rewriter": ShardedOptimizer}
    return [averaged(**options) for options in ways * 3]


@on_both.add
def drifts_while_it_accumulates():
    training = plain("sgd").transpile(accumulate_steps=2).start()
    if training.rank == 1:
        training.set(WEIGHT, training.get(WEIGHT) * np.nan)
    message = outcome(lambda: training.train([0], runs=2))
    broadcast_parameters(training.plan, scope=training.scope)
    return message, training.train([0]).parameters()


def warming_up():
    """The loss reads a counter of steps, which moves before the backward pass."""
    steps = persistable("steps", [], "float64", 0.0)
    paddle.assign(paddle.scale(steps, 1.0, 0.125), steps)
    return paddle.multiply(models.plain(), steps)


@on_both.add
def counts_updates_and_not_runs():
    return {
        name: Training(warming_up, "momentum", "float64")
        .transpile(**REWRITERS[name], accumulate_steps=3)
        .start()
        .train(range(5), runs=3)
        .parameters()
        for name in ("plain", "sharded", "paddle")
    }


@on_both.add
def writes_a_parameter_from_its_own_data():
    training = plain().transpile().start().train([0])
    [weight] = (p for p in training.main.global_block().all_parameters() if p.name == WEIGHT)
    with training.building():
        paddle.assign(paddle.add(weight, training.loss), weight)
    # After this, Paddle's hash of a legacy program is out of date.
    training.save(f"changed-{own_rank()}")
    training.exe = paddle.static.Executor(paddle.CPUPlace())
    return refusal(training)


@on_both.add
def runs_on_the_wrong_place():
    training = plain()
    with (
        mock.patch("paddle.device.get_device", lambda: "gpu:0"),
        mock.patch("paddle_collective.ops.gpu.load_gpu_ops"),
        mock.patch("paddle_collective.transpiler.rewriters.collective.is_cpu", lambda _: False),
    ):
        training.transpile(backend="nccl")
    return outcome(training.start)


@on_both.add
def feeds_the_same_data():
    log = Path(f"log.{own_rank()}")
    before = log.read_text().count("were fed the same data")
    plain().transpile().start().train()
    counts = [log.read_text().count("were fed the same data") - before]
    training = plain().transpile().start()
    training.size, training.rank = 1, 0
    for steps in (range(10), range(10, 120)):
        training.train(steps)
        counts.append(log.read_text().count("were fed the same data") - before)
    return counts


@on_both.add
def drops_its_programs():
    def held():
        with Communicator.from_env() as ranks:
            ranks.barrier()
        gc.collect()
        time.sleep(0.2)  # a thread that has been joined takes a moment to leave /proc
        return [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]

    def cycle():
        plain().transpile(backend="gloo").start().train(range(2))

    cycle()
    before = held()
    for _ in range(30):
        cycle()
    return before, held()


@on_pir.add
def goes_back_to_an_older_program():
    first = plain("adam").transpile().start().train(range(3))
    second = plain("adam")
    second.exe, second.scope = first.exe, first.scope
    second.transpile().start()
    after_second = first.train().parameters()
    return after_second, first.start().train(range(3)).start().train().parameters()


def prune_to_the_optimizer(training, ops):
    with paddle.static.scope_guard(training.scope):
        for step in range(20):
            for part in range(runs := training.plan.spec.accumulate_steps):
                feed = {k: np.split(v, runs)[part] for k, v in models.batch(step).items()}
                training.run(training.share(feed), [training.loss, ops])
    return training.parameters()


@on_legacy.add
def fetches_the_optimizer():
    found = {}
    for name, options in REWRITERS.items():
        training = plain("sgd").transpile(**options).start()
        found[name] = prune_to_the_optimizer(training, training.minimized)
    return found


@on_legacy.add
def fetches_part_of_the_optimizer():
    found = {}
    for name, options in REWRITERS.items():
        training = plain("sgd").transpile(**options).start()
        part = training.minimized[0][:1]
        found[name] = outcome(lambda t=training, part=part: prune_to_the_optimizer(t, part))
    return found


@on_legacy.add
def compiles_too_early():
    training = plain()
    compiled = paddle.static.CompiledProgram(training.main)
    return refusal(training.transpile().start().train([0]), compiled)


@on_legacy.add
def keeps_paddles_moving_average():
    found = {}
    for when in ("before", "after"):
        training = Training("plain", lambda: paddle.optimizer.SGD(0.0))
        for now in ("before", "transpile", "after"):
            if now == "transpile":
                training.transpile(accumulate_steps=2)
            elif now == when:
                with training.building(), paddle.utils.unique_name.guard():
                    average = paddle.static.ExponentialMovingAverage(0.99)
                    average.update()
        weight = training.start().train(range(10), runs=2).get(WEIGHT)
        if training.rank == 0:
            with paddle.static.scope_guard(training.scope), average.apply(training.exe):
                found[when] = training.get(WEIGHT) / weight
        training.train(range(2), runs=2)
    return found


def quantized(training, kind):
    """As PaddleSlim's quant_aware makes it."""
    from paddle.static import quantization

    graph = paddle.base.framework.IrGraph(paddle.base.core.Graph(training.main.desc))
    where = {"scope": training.scope, "place": paddle.CPUPlace()}
    options = {"activation_quantize_type": kind, "quantizable_op_type": ["matmul_v2"]}
    quantization.QuantizationTransformPass(**where, **options).apply(graph)
    quantization.OutScaleForTrainingPass(**where).apply(graph)
    return graph


@on_legacy.add
def quantizes():
    found = {}
    for kind in ("moving_average_abs_max", "range_abs_max"):
        for when in ("before", "after"):
            training = Training("plain")
            if when == "before":
                training.main = quantized(training, kind).to_program()
            training.transpile(rewriter=GradAllReduce).start()
            main = training.main
            if when == "after":
                training.main = paddle.static.CompiledProgram(quantized(training, kind).graph)
            feed = training.share(models.batch(0))
            losses = [training.run(feed, [training.loss.name])[0] for _ in range(30)]
            training.main, own = main, training.get("x@scale")
            synchronize(training.plan, scope=training.scope)
            save_checkpoint(training.plan, folder := f"{kind}-{when}", scope=training.scope)
            [manifest] = Path(folder).glob("*/manifest.json")
            is_saved = '"x@scale"' in manifest.read_text()
            scales = own, training.get("x@scale")
            found[kind, when] = training.parameters(), losses, scales, is_saved
    return found
