"""The weight that is found in a loss, and what `explain()` says where there is none."""

import paddle
import pytest
from paddle import nn
from plan.weight_cases import FOUND, MEETINGS, NOT_FOUND, fed
from plans import check, refusal, without
from splits import features, masked
from training import ON_PAPER, Training

from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    TranspileError,
    static,
)


@pytest.fixture(autouse=True)
def _under_a_launcher(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", ON_PAPER["endpoints"])


def explained(model, **options):
    return Training(model, "sgd").transpile(ON_PAPER, **options).plan.explain()


@pytest.mark.parametrize(("model", "weight"), FOUND.values(), ids=list(FOUND))
def test_the_count_is_found(model, weight):
    text = explained(model)
    assert f"weight       {weight}" in text and "unlike one process" not in text


@pytest.mark.parametrize(("model", "reason"), NOT_FOUND.values(), ids=list(NOT_FOUND))
def test_any_other_loss_has_a_weight_of_1_and_a_reason(model, reason):
    text = explained(model)
    assert (
        "weight       1 for every run" in text and reason in text.partition("unlike one process")[2]
    )


@pytest.mark.parametrize(("model", "reason"), MEETINGS.values(), ids=list(MEETINGS))
def test_an_op_that_looks_across_rows_is_named(model, reason):
    assert reason in explained(model).partition("unlike one process")[2]


def test_the_axis_that_is_taken_for_the_batchs_is_named_where_two_could_be():
    assert "the batch is the first -1 of `sequence`" in explained(FOUND["attention"][0])
    assert "the batch is" not in explained(masked)


def test_the_recipe_does_not_reach_across_accumulated_runs():
    assert "sees one run, not all" in explained(FOUND["the recipe"][0], accumulate_steps=2)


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


def test_the_verifier_finds_a_missing_allreduce_behind_a_collectives_gradient():
    names = "custom_op.pdc_all_reduce_start_", "custom_op.pdc_all_reduce_wait_"

    def model():
        shared = static.all_reduce(nn.BatchNorm1D(4)(features()).tanh().mean(0), "mean")
        return (shared * shared).sum()

    plan = Training(model, "sgd").transpile(bucket_bytes=1, sync_batch_norm=True).plan
    check(plan.main_program.clone(), plan)
    for bucket in range(len(plan.buckets)):
        with pytest.raises(TranspileError, match="drift apart"):
            check(without(plan.main_program, bucket, names), plan)
