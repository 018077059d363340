"""What ShardedOptimizer decides and refuses, and its arithmetic against NumPy. One rank will do."""

import fed
import models
import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs.checkpoints.checkpoints_ranks import load, save
from training import ALONE, ON_PAPER, Training

from paddle_collective.transpiler import ShardedOptimizer, TranspileError


def planned(optimizer="adam", model="mlp", where=ON_PAPER, **options):
    return Training(model, optimizer).transpile(where, rewriter=ShardedOptimizer, **options)


def refusal(training, **options):
    before = training.text()
    with pytest.raises(TranspileError) as raised:
        training.transpile(ON_PAPER, rewriter=ShardedOptimizer, **options)
    assert training.text() == before
    return str(raised.value)


@pytest.mark.parametrize(
    ("optimizer", "fault"),
    [("lamb", "is updated by Lamb"), ("rmsprop", "by RMSProp"), ("amsgrad", "has amsgrad=True")],
)
def test_another_optimizer_is_refused_with_those_that_work(optimizer, fault):
    message = refusal(Training("mlp", optimizer))
    assert "SGD, Momentum, Adam and AdamW" in message and fault in message


def test_state_that_another_op_reads_is_refused():
    training = Training("mlp", "momentum")
    with training.building():
        training.optimizer._accumulators["velocity"]["linear_0.w_0"].mean()
    assert "`mean` uses `linear_0.w_0_velocity_0`" in refusal(training)


def test_a_moment_that_does_not_start_at_zero_is_refused():
    class Warm(paddle.optimizer.Momentum):
        def _add_accumulator(self, name, parameter):
            return super()._add_accumulator(name, parameter, fill_value=1.0)

    assert "gives `linear_0.b_0_velocity_0` other values" in refusal(Training("mlp", Warm))


def test_the_norm_and_a_users_own_values_are_those_of_grad_all_reduce():
    def fetched(use, **options):
        training = Training("plain", None, "float64")
        with training.building():
            pairs = paddle.static.append_backward(training.loss)
            value, pairs = use(pairs)
            paddle.optimizer.SGD(0.1).apply_gradients(pairs)
        training.transpile(ALONE, accumulate_steps=2 if use is norm else 1, **options).start()
        return [training.run(models.batch(step), [value])[0] for step in range(3)]

    def norm(pairs):
        return paddle._C_ops.squared_l2_norm(pairs[0][1]) * 2, pairs

    def product(pairs):
        value = pairs[0][1] * paddle.full([1], 0.5, "float64")
        return value, [(pairs[0][0], value), *pairs[1:]]

    for use in norm, product, lambda pairs: (pairs[0][1].detach(), pairs):
        np.testing.assert_allclose(fetched(use, rewriter=ShardedOptimizer), fetched(use), 0, 1e-9)


def test_paddles_ops_are_refused():
    assert "needs our own ops" in refusal(Training(), backend="paddle")


@pytest.mark.parametrize("folder", ["", 3, b"swap", "a\0b"])
def test_offload_dir_must_be_a_path(folder):
    with pytest.raises(TranspileError, match="offload_dir must be"):
        ShardedOptimizer(offload_dir=folder)


def test_the_startup_program_makes_no_state_of_full_size():
    training = planned()
    made = [op for op in training.startup.global_block().ops if op.name() == "pd_op.full"]
    assert [op.result(0).shape for op in made if len(op.result(0).shape) > 1] == []
    assert "pd_op.adam" not in str(training.main)
    assert "pd_op.adam" in str(training.minimized) and str(training.optimizer._accumulators)


@pytest.mark.parametrize(
    ("optimizer", "is_folded"), [("everything", True), ("l1_decay", True), ("norm_clip", False)]
)
def test_global_clipping_and_decay_need_no_whole_mean(optimizer, is_folded):
    training = planned(optimizer)
    assert ("need the whole mean" in training.plan.explain()) != is_folded
    assert ("all_reduce_wait" in str(training.main)) != is_folded


def test_only_a_mebibyte_is_swapped_and_its_folder_is_no_part_of_the_fingerprint(tmp_path):
    def plan(count, **options):
        return planned(model=fed.model([(count,)]), **options).plan

    assert f"1.0 MiB of 2.0 MiB of state, swapped to {tmp_path}" in (
        plan(2**18, offload_dir=tmp_path).explain()
    )
    assert "in memory" in plan(2**18 - 1, offload_dir=tmp_path).explain()
    assert plan(2**18, offload_dir=tmp_path).fingerprint == plan(2**18).fingerprint
    assert planned("adam").plan.fingerprint != planned("adamw").plan.fingerprint


def test_a_master_copy_is_saved_as_paddles_own_ops_need_it(tmp_path):
    def started(**options):
        def model():
            start = paddle.nn.initializer.Constant(3)
            return (
                models.weight_of([4], "bfloat16", default_initializer=start).astype("float32").sum()
            )

        training = Training(model, lambda: paddle.optimizer.SGD(multi_precision=True))
        return training.transpile(ALONE, **options).start()

    save(started(rewriter=ShardedOptimizer), tmp_path)
    training = started()
    training.set("weight_0_fp32_master_0", np.ones(4, "float32"))
    load(training, tmp_path)
    assert training.get("weight_0_fp32_master_0").tolist() == [3] * 4


@settings(max_examples=20)
@given(
    st.lists(st.lists(st.integers(1, 21), max_size=2).map(tuple), min_size=1, max_size=4),
    st.sampled_from([0, 0.25]),
    st.sampled_from([0.03125, 64.0]),
    st.integers(1, 2),
)
def test_adamw_with_clipping_matches_numpy(shapes, decay, clip, runs):
    def optimizer():
        clipping = paddle.nn.ClipGradByGlobalNorm(clip)
        return paddle.optimizer.AdamW(2**-6, 0.75, 0.875, 2**-9, None, decay, grad_clip=clipping)

    shapes = [shape or (1,) for shape in shapes]
    training = Training(fed.model(shapes), optimizer, "float64")
    training.transpile(ALONE, rewriter=ShardedOptimizer, accumulate_steps=runs).start()
    values, first, second = np.concatenate(fed.weights(training), None), 0, 0
    for step in range(1, 5):
        given = [
            [g.astype("float64") for g in fed.gradients(step, run, shapes)] for run in range(runs)
        ]
        for gradients in given:
            training.run(fed.feed_for(gradients))
        mean = np.mean([np.concatenate(gradients, None) for gradients in given], axis=0)
        mean *= min(1, clip / np.linalg.norm(mean))
        first, second = 0.75 * first + 0.25 * mean, 0.875 * second + 0.125 * mean**2
        move = first / (1 - 0.75**step) / (np.sqrt(second / (1 - 0.875**step)) + 2**-9)
        values = values - 2**-6 * (move + decay * values)
    np.testing.assert_allclose(np.concatenate(fed.weights(training), None), values, 0, 1e-13)
