"""What transpile() accepts, refuses and reports with a codec. No second process is needed."""

import re

import models
import paddle
import pytest
from paddle import nn, optimizer
from plans import check, refusal, without, x
from training import ON_PAPER, Training

from paddle_collective.transpiler import (
    LocalSGD,
    MultiThread,
    OneBit,
    OneBitAdam,
    PowerSGD,
    TopK,
    TranspileError,
)

FREEZING = {"rewriter": OneBitAdam, "freeze_step": 5}


def plan_of(where=ON_PAPER, model="mlp", how="momentum", **options):
    return Training(model, how).transpile(where, **options).plan


def test_spellings_of_one_codec_give_one_plan_and_settings_give_others():
    def fingerprints(*codecs):
        return {plan_of(compression=each).fingerprint for each in codecs}

    assert len(fingerprints("topk", " TopK\n", TopK(), TopK("0.01", "100"))) == 1
    assert len(fingerprints("fp16", "FP16")) == 1
    others = None, "fp16", "bf16", "topk", TopK(0.02), TopK(warmup_steps=3), PowerSGD(2), "powersgd"
    assert len(fingerprints(*others)) == len(others)


@pytest.mark.parametrize("typed", ["fp8", "", True, 16, OneBit, ["int8"]], ids=repr)
def test_an_unknown_codec_is_refused_with_the_list(typed):
    assert "one of fp16, bf16, int8, onebit, powersgd, topk" in refusal(
        Training(), compression=typed
    )


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (OneBit, "warmup_steps", -1),
        (TopK, "ratio", 0),
        (TopK, "ratio", 5),
        (TopK, "ratio", float("nan")),
        (PowerSGD, "matrix_rank", 0),
        (PowerSGD, "matrix_rank", 2.5),
        (OneBitAdam, "freeze_step", 0),
    ],
)
def test_a_bad_setting_is_refused_by_name(kind, name, value):
    with pytest.raises(TranspileError, match=name):
        kind(**{name: value})


@pytest.mark.parametrize(
    ("how", "options", "words"),
    [
        ("momentum", FREEZING, "updated by Momentum"),
        ("lamb", FREEZING, "updated by Lamb"),
        ("amsgrad", FREEZING, "amsgrad=True"),
        (lambda: optimizer.Adam(beta1=paddle.rand([1])), FREEZING, "a tensor for beta1"),
        ("nesterov", {"compression": "onebit"}, "use_nesterov=True"),
        ("nesterov", {"compression": "topk"}, "use_nesterov=True"),
        (lambda: optimizer.Momentum(rescale_grad=0.5), {"compression": "topk"}, "rescale_grad=0.5"),
        ("sgd", {"compression": "fp16", "backend": "paddle"}, "'fp16' needs our own ops"),
        (
            "sgd",
            {"rewriter": MultiThread, "trans_mode": "all_gather", "compression": "int8"},
            "needs that of each",
        ),
    ],
)
def test_what_we_would_not_carry_out_is_refused_by_name(how, options, words):
    assert words in refusal(Training("mlp", how), **options)


def test_nesterov_is_left_to_paddle_where_the_codec_gives_a_mean_gradient():
    for options in ({"compression": "powersgd"}, {"rewriter": LocalSGD, "compression": "onebit"}):
        assert "our own op updates" not in plan_of(how="nesterov", **options).explain()


def test_a_ratio_that_leaves_little_momentum_draws_a_warning():
    with pytest.warns(RuntimeWarning, match=r"at ratio=0.5 little of momentum=0.9 is left"):
        plan_of(compression=TopK(0.5))


def test_an_update_that_the_next_backward_pass_reads_is_not_moved():
    def twice():
        first = nn.Linear(8, 8)
        optimizer.Momentum(parameters=first.parameters()).minimize(first(x()).mean())
        return nn.Linear(8, 8)(first.weight.detach()).mean()

    assert "between two parameters' updates" in refusal(Training(twice), compression="onebit")


def test_state_that_follows_the_gradient_is_refused_where_no_mean_gradient_exists():
    def with_average_norm():
        training = Training(optimizer=None)
        with training.building():
            momentum = optimizer.Momentum()
            pairs = momentum.backward(training.loss)
            kept = models.weight_of([1], "float32")
            paddle.assign(0.9 * kept + pairs[0][1].abs().sum(), kept)
            momentum.apply_gradients(pairs)
        return training

    assert "no mean gradient exists" in refusal(with_average_norm(), compression="onebit")
    with_average_norm().transpile(ON_PAPER, compression="int8")


@pytest.mark.parametrize(
    ("how", "options"), [("momentum", {"compression": "topk"}), ("everything", FREEZING)]
)
def test_the_verifier_misses_no_op_of_either_phase(how, options):
    plan = plan_of(how=how, **options)
    names = {op.name() for op in plan.main_program.global_block().ops}
    halves = [name for name in names if re.search("pdc_.*_(start|wait)_", name)]
    assert len(halves) == (2 if how == "momentum" else 4)
    check(plan.main_program.clone(), plan)
    for name in halves:
        with pytest.raises(TranspileError):
            check(without(plan.main_program, 0, [name]), plan)


@pytest.mark.parametrize(
    ("codec", "packed"),
    [
        ("fp16", 2 * 513_000 + 4 * (2000 + 4)),
        ("bf16", 2 * 513_000),
        ("int8", 513_000 + 4 * (2000 + 4)),
        ("onebit", 513_000 // 8 + 4 * (2000 + 4)),
        ("topk", 8 * 5120 + 4 * 1000),
        ("powersgd", 4 * (4 * (512 + 1000) + 1000)),
    ],
)
def test_explain_shows_the_bytes_before_and_after(codec, packed):
    def model():
        return nn.Linear(512, 1000)(paddle.static.data("x", [-1, 512])).mean()

    many = {"rank": 3, "endpoints": [f"127.0.{rank // 8}.1:{7000 + rank}" for rank in range(512)]}
    for plan in (
        plan_of(many, model, compression=codec),
        plan_of(ON_PAPER, model, rewriter=LocalSGD, compression=codec),
    ):
        assert f"2,052,000 bytes become {packed:,}" in plan.explain()
