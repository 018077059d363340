"""The verifier refuses any program in which a rank's own data reaches a replicated variable."""

import paddle
import pytest
from jobs.grad_all_reduce import scenarios_ranks as scenarios
from paddle import nn
from plans import check, refusal, without, x
from training import ON_PAPER, Training

from paddle_collective.transpiler import TranspileError

START, WAIT = "custom_op.pdc_all_reduce_start_", "custom_op.pdc_all_reduce_wait_"


@pytest.mark.parametrize(
    "removed", [(START, WAIT), (START,), (WAIT,)], ids=["both", "start", "wait"]
)
@pytest.mark.parametrize(
    ("model", "optimizer", "accumulate_steps"),
    [
        ("mlp", "everything", 1),
        ("mlp", "asgd", 2),
        ("batch_norm", "momentum", 1),
        ("lstm", "sgd", 1),
        ("transformer", "adam", 2),
        ("cond", "sgd", 1),
        ("derived_weights", "sgd", 1),
    ],
)
def test_removing_any_one_allreduce_is_refused(model, optimizer, accumulate_steps, removed):
    training = Training(model, optimizer)
    plan = training.transpile(ON_PAPER, bucket_bytes=1, accumulate_steps=accumulate_steps).plan
    check(plan.main_program.clone(), plan)
    assert len(plan.buckets) >= 6
    for bucket in range(len(plan.buckets)):
        with pytest.raises(TranspileError, match=r"drift apart|being averaged|nothing starts"):
            check(without(plan.main_program, bucket, removed), plan)


def after_update(change):
    training = Training(lambda: nn.Linear(8, 8)(x()).mean())
    with training.building():
        change(training.main.global_block().all_parameters()[0], training.loss)
    return training


def test_noise_added_to_a_parameter_is_refused():
    training = after_update(lambda p, _: paddle.assign(p + paddle.randn(p.shape), p))
    assert "writes `linear_0.b_0` from the op `gaussian`" in refusal(training)


def test_a_write_that_depends_on_the_ranks_own_loss_is_refused():
    def halve_if_bad(parameter, loss):
        paddle.static.nn.cond(
            loss > 1, lambda: (paddle.assign(parameter * 0.5, parameter), None)[1]
        )

    assert "writes `linear_0.b_0` from the feed `x`" in refusal(after_update(halve_if_bad))


def test_a_write_from_replicated_values_is_accepted():
    training = after_update(lambda p, _: paddle.assign(p.clip(-1, 1), p))
    assert training.transpile(ON_PAPER).plan.buckets == (("linear_0.b_0", "linear_0.w_0"),)


def test_a_buffer_that_learns_from_local_data_is_refused_until_it_is_declared_local():
    def model():
        data = x()
        centre = paddle.create_parameter(
            [8], "float32", attr=paddle.ParamAttr("centre", trainable=False)
        )
        paddle.assign(0.9 * centre + 0.1 * data.mean(axis=0), centre)
        return nn.Linear(8, 8)(data - centre).square().mean()

    training = Training(model)
    assert "writes `centre` from the feed `x`" in refusal(training)
    training.main.get_parameter_value_by_name("centre").is_distributed = True
    assert "stays local  centre" in training.transpile(ON_PAPER).plan.explain()


def test_a_global_norm_over_a_distributed_parameter_is_refused():
    assert "would drift apart" in refusal(Training(scenarios.with_own_table, "global_clip"))
