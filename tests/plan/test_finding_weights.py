"""The weight that is found in a loss, and what `explain()` says where there is none."""

import paddle
import pytest
from paddle import nn
from plans import check, refusal, without
from splits import features, floats, ignoring, masked, token_losses
from training import ON_PAPER, Training

from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    TranspileError,
    static,
)

SIZE, COUNT, NONE = "the size of the loss's mean", "the count that divides the loss", "1 for every"


def over(guard):
    def loss():
        mask = floats("mask", 4)
        return (token_losses() * mask).sum() / guard(mask.sum())

    return loss


def with_mask(combine):
    return lambda: combine(token_losses(), floats("mask", 4))


def fed():
    return paddle.static.data("factor", [], "float32")


def learned():
    return paddle.create_parameter([], "float32")


def penalised():
    rows = floats("x", 8)
    rows.stop_gradient = False
    scores = nn.Linear(8, 1)(rows).tanh()
    [slopes] = paddle.static.gradients(scores, rows)
    return scores.mean() + (slopes * slopes).mean()


def two_batches():
    layer = nn.Linear(8, 1)
    return layer(floats("x", 8)).tanh().mean() + layer(floats("other", 8)).tanh().mean()


def two_heads():
    hidden = features()
    return 0.3 * token_losses(hidden).mean() + nn.Linear(4, 1)(hidden).tanh().sum(1).mean()


def tokens_and_rows():
    hidden = nn.Linear(3, 3)(paddle.static.data("sequence", [-1, -1, 3]))
    return hidden.tanh().mean() + hidden.sum(1).tanh().mean()


FOUND = {
    "a mean": (lambda: token_losses().mean(), SIZE),
    "a mean of sums": (lambda: token_losses().sum(1).mean(), SIZE),
    "a sum of means": (lambda: token_losses().mean(0).sum(), SIZE),
    "each row over its own count": (
        with_mask(lambda x, m: ((x * m).sum(1) / m.sum(1)).mean()),
        SIZE,
    ),
    "constant and learned factors": (
        lambda: -2 * token_losses().mean() * learned().exp() + learned(),
        SIZE,
    ),
    "two heads": (two_heads, SIZE),
    "a gradient penalty": (penalised, SIZE),
    "over the rows": (with_mask(lambda x, _: x.sum() / paddle.shape(x)[0].astype(x.dtype)), COUNT),
    "over the values": (with_mask(lambda x, _: x.sum() / x.numel().astype(x.dtype)), COUNT),
    "a mask": (masked, COUNT),
    "ignored labels": (ignoring, COUNT),
    "plus a test": (over(lambda c: c + (c == 0).astype(c.dtype)), COUNT),
    "plus epsilon": (over(lambda c: c + 1e-8), COUNT),
    "clipped": (over(lambda c: c.clip(min=1)), COUNT),
    "a maximum with 1": (over(lambda c: paddle.maximum(c, paddle.ones([]))), COUNT),
    "where": (over(lambda c: paddle.where(c > 0, c, paddle.ones([]))), COUNT),
    "a reciprocal": (with_mask(lambda x, m: (x * m).sum() * (1 / m.sum())), COUNT),
    "a power": (with_mask(lambda x, m: (x * m).sum() * m.sum() ** -1), COUNT),
    "a mean over a mean": (with_mask(lambda x, m: (x * m).mean() / m.mean()), COUNT),
    "divided first": (with_mask(lambda x, m: (x * m / m.sum()).sum()), COUNT),
    "one mask twice": (
        with_mask(lambda x, m: (x * m).sum() / m.sum() + (x.tanh() * m).sum() / m.sum()),
        COUNT,
    ),
}
NOT_FOUND = {
    "a sum": (lambda: token_losses().sum(), "a plain sum"),
    "a sum of each row's mean": (lambda: token_losses().mean(1).sum(), "a plain sum"),
    "a fed factor": (lambda: token_losses().mean() * fed(), "the feed `factor`"),
    "a fed factor inside": (with_mask(lambda x, _: (x * fed()).mean()), "the feed `factor`"),
    "over a maximum": (with_mask(lambda x, m: x.sum() / m.max()), "`max`"),
    "a root": (lambda: token_losses().mean().sqrt(), "`sqrt`"),
    "two counts": (with_mask(lambda x, m: x.mean() + (x * m).sum() / m.sum()), "static.all_reduce"),
    "a count for each class": (
        with_mask(lambda x, m: ((x * m).sum(0) / m.sum(0)).mean()),
        "`divide`",
    ),
    "two batches": (two_batches, "static.all_reduce"),
    "tokens and rows": (tokens_and_rows, "static.all_reduce"),
}
MEETINGS = {
    "centred": (lambda: token_losses((rows := features()) - rows.mean(0)).mean(), "`mean` sees"),
    "a softmax over rows": (lambda: nn.functional.softmax(features(), 0).log().mean(), "`softmax`"),
    "pairs": (lambda: paddle.matmul(rows := features(), rows.T).exp().mean(), "`matmul` sees"),
    "BatchNorm": (lambda: token_losses(nn.BatchNorm1D(4)(features())).mean(), "sync_batch_norm"),
}


def explained(model, **options):
    return Training(model, "sgd").transpile(ON_PAPER, **options).plan.explain()


@pytest.mark.parametrize(("model", "weight"), FOUND.values(), ids=list(FOUND))
def test_the_count_is_found(model, weight):
    text = explained(model)
    assert f"weight       {weight}" in text and "unlike one process" not in text


@pytest.mark.parametrize(("model", "reason"), NOT_FOUND.values(), ids=list(NOT_FOUND))
def test_any_other_loss_has_a_weight_of_1_and_a_reason(model, reason):
    text = explained(model)
    assert f"weight       {NONE}" in text and reason in text.partition("unlike one process")[2]


@pytest.mark.parametrize(("model", "reason"), MEETINGS.values(), ids=list(MEETINGS))
def test_an_op_that_looks_across_rows_is_named(model, reason):
    assert reason in explained(model).partition("unlike one process")[2]


def test_the_variable_gives_the_default_weight(monkeypatch):
    monkeypatch.setenv("PADDLE_COLLECTIVE_WEIGHT", " 1 ")
    assert "weight       1, as given" in explained(masked)
    assert "weight       3, as given" in explained(masked, weight=3)
    assert "weight" not in explained(masked, rewriter=LocalSGD)
    monkeypatch.setenv("PADDLE_COLLECTIVE_WEIGHT", "yes")
    assert "PADDLE_COLLECTIVE_WEIGHT must be a number" in refusal(Training(masked))


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf"), [1, 2], "rows"], ids=str)
def test_a_bad_number_is_refused(weight):
    assert "weight must be a number from 0" in refusal(Training(masked), weight=weight)


def test_a_bad_value_is_refused():
    training, other = Training(masked), Training(masked)
    with training.building():
        vector, late = paddle.ones([2]), paddle.ones([]).exp()
    assert "must be one real number" in refusal(training, weight=vector)
    assert "before the first minimize()" in refusal(training, weight=late)
    assert "not a value of the main program" in refusal(training, weight=other.loss)
    assert "nothing to weigh" in refusal(training, rewriter=LocalSGD, weight=2)


def test_ranks_may_differ_in_a_given_number_but_not_in_whether_they_give_one():
    plans = [Training(masked).transpile(ON_PAPER, weight=each).plan for each in (1, 5, None)]
    assert plans[0].fingerprint == plans[1].fingerprint != plans[2].fingerprint


def test_sync_batch_norm_is_refused_where_it_cannot_serve():
    def in_a_branch():
        hidden, norm = features(), nn.BatchNorm1D(4)
        return paddle.static.nn.cond(fed() > 0, lambda: norm(hidden), lambda: hidden).mean()

    assert "inside `if`" in refusal(Training(in_a_branch), sync_batch_norm=True)
    assert "on the CPU" in refusal(Training("batch_norm"), sync_batch_norm=True, backend="paddle")
    with pytest.raises(TranspileError, match="True or False"):
        GradAllReduce(sync_batch_norm="no")


def test_the_verifier_finds_a_missing_allreduce_behind_a_collectives_gradient(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", ON_PAPER["endpoints"])
    names = "custom_op.pdc_all_reduce_start_", "custom_op.pdc_all_reduce_wait_"

    def model():
        shared = static.all_reduce(nn.BatchNorm1D(4)(features()).tanh().mean(0), "mean")
        return (shared * shared).sum()

    plan = Training(model, "sgd").transpile(bucket_bytes=1, sync_batch_norm=True).plan
    check(plan.main_program.clone(), plan)
    for bucket in range(len(plan.buckets)):
        with pytest.raises(TranspileError, match="drift apart"):
            check(without(plan.main_program, bucket, names), plan)
