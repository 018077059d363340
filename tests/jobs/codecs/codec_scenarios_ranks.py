"""Codecs among faults, odd models and restarts. Each function is one rank's part."""

from functools import partial

import fed
import models
import numpy as np
import paddle
from jobs.codecs.compression_ranks import CODECS, Case
from jobs.grad_all_reduce import equivalence_ranks as equivalence
from jobs.grad_all_reduce import legacy_ranks as legacy
from training import Scenarios, Training, outcome, own_rank

from paddle_collective.transpiler import (
    GradAllReduce,
    OneBit,
    OneBitAdam,
    PowerSGD,
    TopK,
    TranspileError,
)
from paddle_collective.transpiler.rewrite.emitter import CODEC_STATE_KEY, CODEC_STEPS_KEY

IS_PIR = not paddle.__version__.startswith("2.")
WITH_STATE = [
    *(Case(codec) for codec in CODECS[2:]),
    Case("onebit", "momentum"),
    Case("topk", "momentum"),
    Case("onebit", "adamw", "OneBitAdam"),
]

all_of = Scenarios()


def scenario(when=True):
    return all_of.add if when else lambda function: function


def short_warm_ups(steps):
    return OneBit(steps), TopK(0.25, steps), PowerSGD(2, steps)


def residuals(training):
    key = training.plan.key
    return training.get(key + CODEC_STATE_KEY)[training.get(key + CODEC_STEPS_KEY)[0] % 2]


def fed_steps(training, steps):
    for step in steps:
        training.run(fed.feed_for(fed.gradients(step, training.rank)))
    return training


@scenario()
def fp16_keeps_large_and_small():
    training = Training(fed.model([(300,), (300,)]), "sgd")
    training.transpile(compression="FP16 ", bucket_bytes=1).start()
    feed = fed.feed_for([np.full(300, 40000.0), np.full(300, 1e-7)])
    return training.run(feed, [gradient for _, gradient in training.minimized[1]])


@scenario()
def one_infinite_gradient():
    found = {}
    for case in WITH_STATE:
        training = fed_steps(case.training().start(), range(5))
        before, gradients = residuals(training), fed.gradients(5, training.rank)
        # Of the bucket that is sent last.
        last = int(training.plan.buckets[-1][-1].removeprefix("weight_"))
        gradients[last].flat[0] = np.inf if training.rank == 1 else 0
        training.run(fed.feed_for(gradients))
        found[str(case)] = before, residuals(training), fed.weights(training)[last]
    return found


@scenario()
def all_state_is_in_the_scope():
    """A new program that is given the variables of one that has made 7 steps goes on as it does."""

    def variables(training):
        key, decisions = training.plan.key, training.plan.spec
        return [*decisions.state.broadcast, key + CODEC_STEPS_KEY, key + CODEC_STATE_KEY]

    found = {}
    for case in WITH_STATE:
        first, second = fed_steps(case.training().start(), range(7)), case.training().start()
        for old, new in zip(variables(first), variables(second), strict=True):
            second.set(new, first.get(old))
        found[str(case)] = [fed.weights(fed_steps(each, range(7, 12))) for each in (first, second)]
    return found


@scenario()
def warm_up_is_plain_averaging():
    def trained(optimizer, steps, **options):
        training = Training("plain", optimizer, "float64").transpile(**options)
        return training.start().train(range(steps)).parameters()

    def clipped_momentum():
        clip = paddle.nn.ClipGradByGlobalNorm(0.1)
        return paddle.optimizer.Momentum(0.1, weight_decay=0.01, grad_clip=clip)

    runs = [(clipped_momentum, {"compression": each}) for each in short_warm_ups(4)]
    runs += [("momentum", {"compression": OneBit(4)})]
    runs += [("everything", {"rewriter": OneBitAdam, "freeze_step": 4})]
    return [
        [(trained(optimizer, steps, **options), trained(optimizer, steps)) for steps in (4, 5)]
        for optimizer, options in runs
    ]


@scenario(IS_PIR)
def odd_models():
    """The first and last loss on one batch, and the last parameters."""
    runs = [("odd_parameters", "momentum", each) for each in (*CODECS[:3], *short_warm_ups(2))]
    runs += [("batch_norm", "step_scheduler", OneBit(2))]
    runs += [("cond", "momentum", TopK(0.25, 2)), ("lstm", "momentum", OneBit(2))]
    runs += [(model, "everything", None) for model in ("odd_parameters", "transformer")]
    found = {}
    for model, optimizer, codec in runs:
        options = {"compression": codec} if codec else {"rewriter": OneBitAdam, "freeze_step": 4}
        training = Training(model, optimizer).transpile(**options).start()
        feed, losses = training.share(models.batch(0)), []
        for _ in range(20):
            losses += training.run(feed, [training.loss])
            if hasattr(training.main, "lr_scheduler"):
                training.main.lr_scheduler.step()
        trained = {name: training.get(name) for bucket in training.plan.buckets for name in bucket}
        found[model, str(codec)] = losses[0], losses[-1], trained
    return found


@scenario(IS_PIR)
def all_four_dtypes():
    """One step's gradients through int8, and without a codec."""
    found = []
    for codec in ("int8", None):
        training, gradients = equivalence.mixed_gradients(True, compression=codec)
        found.append(training.run(training.share(models.batch(0)), gradients))
    return found


@scenario()
def each_parameter_follows_its_own_rate():
    """Each weight's change in two compressed steps. Equal gradients are sent without loss."""

    def model():
        rates = [paddle.ParamAttr(f"weight_{n}", learning_rate=r) for n, r in enumerate((1, 0.25))]
        weights = [paddle.create_parameter([4, 4], "float32", attr=each) for each in rates]
        first, second = (paddle.static.data(f"g{number}", [4, 4]) for number in (0, 1))
        return (weights[0] * first + weights[1] * second).mean()

    def optimizer():
        return paddle.optimizer.Momentum(paddle.optimizer.lr.StepDecay(1.0, 1, 0.5), 0.5)

    training = Training(model, optimizer).transpile(compression=OneBit(0)).start()
    start = fed.weights(training)
    for _ in range(2):
        training.run(fed.feed_for([np.ones((4, 4))] * 2))
        training.main.lr_scheduler.step()
    return np.subtract(start, fed.weights(training))


@scenario()
def fetched_gradients():
    """What the first run raises, with and without an update of our own."""
    errors = []
    for case in (Case("onebit", "momentum"), WITH_STATE[-1]._replace(clips=True), Case("int8")):
        training = case.training().start()
        feed, [(_, gradient), *_] = fed.feed_for(fed.gradients(0, 0)), training.minimized[1]
        errors.append(outcome(partial(training.run, feed, [training.loss, gradient])))
        training.run(feed, [training.loss])
    return errors


@scenario(not IS_PIR)
def sparse_rows_go_as_they_are():
    """The table after one step with a codec, and without."""
    tables = []
    for codec in ("int8", OneBit(0), None):
        training = Training(legacy.recommender, "momentum").transpile(compression=codec).start()
        tables.append(training.train(range(1), legacy.clicks).get("embedding_0.w_0")[:8000])
    return tables


@scenario(not IS_PIR)
def refusals():
    def refusal(*model, **options):
        return outcome(lambda: Training(*model).transpile(**options), TranspileError)

    return [
        refusal(legacy.recommender, "adam", rewriter=OneBitAdam, freeze_step=2),
        refusal(legacy.recommender, "momentum", compression="topk", accumulate_steps=2),
        refusal("plain", "momentum", "float16", compression="onebit"),
    ]


@scenario(not IS_PIR)
def loss_scaling_skips_everywhere():
    """The parameters, residuals and loss scale around a step that overflows on rank 1 alone."""

    def scaled(inner):
        settings = {"init_loss_scaling": 64.0, "decr_every_n_nan_or_inf": 1, "decr_ratio": 0.5}
        return lambda: paddle.static.amp.decorate(inner(0.01), **settings)

    found = []
    for inner, rewriter, options in [
        (paddle.optimizer.Adam, GradAllReduce, {"compression": "int8"}),
        (paddle.optimizer.Momentum, GradAllReduce, {"compression": OneBit(2)}),
        (paddle.optimizer.Adam, OneBitAdam, {"freeze_step": 2}),
    ]:
        training = Training(fed.model(), scaled(inner)).transpile(rewriter=rewriter, **options)
        fed_steps(training.start(), range(4))
        scale, moments = training.optimizer.get_loss_scaling().name, []
        for step in (4, 5, 6):
            moments.append((fed.weights(training), residuals(training), training.get(scale)))
            gradients = fed.gradients(step, training.rank)
            gradients[0][0, 0] = np.inf if (own_rank(), step) == (1, 4) else 0
            training.run(fed.feed_for(gradients))
        found.append(moments)
    return found
