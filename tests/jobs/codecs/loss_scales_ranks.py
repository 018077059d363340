"""Codecs and accumulation under a loss scale that changes. Each function is one rank's part."""

from functools import partial
from unittest import mock

import fed
import numpy as np
import paddle
from jobs.checkpoints.checkpoints_ranks import load, save
from jobs.codecs.compression_ranks import CODECS, Case
from jobs.gpu import gpu_ranks as gpu
from oracle import RATE
from training import Scenarios, Training, outcome

from paddle_collective.transpiler import TranspileError

IS_OLD = paddle.__version__ < "3"
CHECKPOINT = "paddle_collective.transpiler.runtime.checkpoint"
CASES = [
    *(Case(codec) for codec in CODECS[2:]),
    Case("int8", "adam", runs=2),
    Case("bf16", runs=2),
    Case("int8", rewriter="MultiThread"),
    # These get gradients that are already unscaled.
    Case("onebit", "momentum"),
    Case("topk", "momentum"),
    Case("onebit", "adam", "OneBitAdam"),
]
UPDATES, OVERFLOWS = 19, range(5, 15)
SET_BEFORE = {16: 2.0**14, 18: 2.0**3}  # the last run of these updates

scenarios = Scenarios()


def all_of(backend):
    if backend == "nccl":
        gpu.simulate()
    return scenarios(backend=backend)


def cases(is_old):
    """Paddle 3 scales no loss on the CPU, so there `ByHand` does."""
    return CASES if is_old else [case for case in CASES if case.optimizer == "sgd"]


class ByHand:
    """SGD behind the op that Paddle's decorator uses, with a scale that only the script changes."""

    def get_loss_scaling(self):
        return self._scale

    def minimize(self, loss):
        start = paddle.nn.initializer.Constant(1024.0)
        attr = paddle.ParamAttr("loss_scale", start, trainable=False)
        self._scale = paddle.create_parameter([1], "float32", attr=attr)
        pairs = paddle.static.append_backward(loss * self._scale[0])
        pairs = [pair for pair in pairs if pair[1] is not None]
        weights, gradients = zip(*pairs, strict=True)
        gradients, _ = paddle._C_ops.check_finite_and_unscale_(list(gradients), self._scale)
        paddle.optimizer.SGD(RATE).apply_gradients(list(zip(weights, gradients, strict=True)))


def scaled(make_optimizer, **settings):
    settings = {
        "init_loss_scaling": 1024.0,
        "incr_every_n_steps": 2,
        "decr_every_n_nan_or_inf": 1,
        "decr_ratio": 0.5,
        **settings,
    }
    return lambda: paddle.static.amp.decorate(make_optimizer(), **settings) if IS_OLD else ByHand()


def _started(case, **settings):
    return case.training(scaled(case.make_optimizer, **settings)).start()


def _scale_name(training):
    return training.optimizer.get_loss_scaling().name


def _set_scale(training, scale):
    training.set(_scale_name(training), np.float32([scale]))


def _run(training, case, run):
    update, part = divmod(run, case.runs)
    gradients = fed.gradients(run, training.rank)
    if update in OVERFLOWS and not IS_OLD:
        _set_scale(training, training.get(_scale_name(training))[0] / 2)
        return
    if update in OVERFLOWS and (training.rank, part) == (1, 0):
        gradients[0][0, 0] = np.inf
    if update in SET_BEFORE and part == case.runs - 1:
        _set_scale(training, SET_BEFORE[update])
    training.run(fed.feed_for(gradients))


def _train(case, stops=(), **settings):
    """Before each run in `stops` it saves, and a new job goes on."""
    training = _started(case, **settings)
    start, folder = fed.weights(training), f"{case}-{len(settings)}"
    for run in range(UPDATES * case.runs):
        if run in stops:
            save(training, folder)
            load(training := _started(case, **settings), folder)
        _run(training, case, run)
    return start, fed.weights(training)


@scenarios.add
def halved_doubled_and_set(backend):
    return {str(case): _train(case._replace(backend=backend)) for case in cases(IS_OLD)}


@scenarios.add
def sums_without_a_codec(backend):
    """By backend: the ends of an update with the scale set between its two runs, and without."""
    found = {}
    for each in (backend, "paddle"):
        for scale in (1024, 16):
            training = Training(fed.model(), scaled(partial(paddle.optimizer.SGD, RATE)))
            training.transpile(backend=each, accumulate_steps=2, bucket_bytes=8000).start()
            for run in range(2):
                _set_scale(training, scale if run else 1024)
                training.run(fed.feed_for(fed.gradients(run, training.rank)))
            found.setdefault(each, []).append(fed.weights(training))
    return found


@scenarios.add
def resumed_after_changes(backend):
    """With ratios that round: the end without a stop, and with stops before and after changes."""
    case, ratios = Case("int8", runs=2, backend=backend), {"incr_ratio": 1.7, "decr_ratio": 0.8}
    return [_train(case, stops, **ratios)[1] for stops in ((), (8, 12, 30, 33, 37))]


@scenarios.add
def resumed_from_an_earlier_format(backend):
    """Those have no word of a scale but its variable. The script sets another after the load."""
    case, ends = Case("int8", backend=backend), []
    for stops in (False, True):
        training = _started(case, use_dynamic_loss_scaling=False)
        _run(training, case, 0)
        if stops:
            with mock.patch(f"{CHECKPOINT}.unsent._unit_tensors", return_value=()):
                save(training, "earlier")
            load(training := _started(case, use_dynamic_loss_scaling=False), "earlier")
        _set_scale(training, 4)
        _run(training, case, 1)
        ends.append(fed.weights(training))
    return ends


@scenarios.add
def a_scale_at_the_end_of_float32(backend):
    """The weights before and after steps with a usual scale again."""
    if not IS_OLD:
        return None
    training = _started(Case("onebit", backend=backend))
    for step, scale in enumerate([1, 1, 1, 1, 2.0**126, 1, 1]):
        _set_scale(training, scale)
        before = fed.weights(training)
        training.run(fed.feed_for([1e4 * each for each in fed.gradients(step, training.rank)]))
    return before, fed.weights(training)


@scenarios.add
def two_scales(backend):
    class Two:
        def minimize(self, loss):
            for weight in loss.block.all_parameters():
                scaled(paddle.optimizer.SGD)().minimize(loss, parameter_list=[weight])

    def refusal(codec):
        training = Training(fed.model([(3, 4), (5,)]), Two)
        return outcome(lambda: training.transpile(compression=codec), TranspileError)

    return [refusal("int8"), refusal("fp16")] if IS_OLD else None
