"""Seeded property tests of planning and rewriting."""

import paddle
from hypothesis import given, settings
from hypothesis import strategies as st
from models import weight_of
from paddle import nn
from training import ON_PAPER, Training, error

from paddle_collective.transpiler.analysis.gradients import Gradient
from paddle_collective.transpiler.ir.graph import TensorType, Var
from paddle_collective.transpiler.plan.buckets import fill_buckets

sizes_and_lifetimes = st.lists(
    st.tuples(st.sampled_from(["float16", "float32"]), st.integers(0, 50), st.integers(0, 30))
)


@given(sizes_and_lifetimes, st.integers(1, 300))
def test_buckets_hold_each_gradient_once_and_are_ready_before_they_are_needed(drawn, limit):
    gradients = [
        Gradient(Var(None), Var(None), TensorType(dtype, (count,)), ready, ready + lifetime)
        for ready, (dtype, count, lifetime) in enumerate(drawn)
    ]
    buckets = fill_buckets(gradients, limit)
    held = [gradient for bucket in buckets for gradient in bucket.gradients]
    assert sorted(held, key=lambda gradient: gradient.ready) == gradients
    assert [bucket.ready for bucket in buckets] == sorted(bucket.ready for bucket in buckets)
    for bucket in buckets:
        assert len({gradient.type.dtype for gradient in bucket.gradients}) == 1
        assert all(each.ready <= bucket.ready <= each.needed for each in bucket.gradients)
        assert sum(gradient.type.nbytes for gradient in bucket.gradients[:-1]) < limit


USES = {
    "plain": lambda hidden, weight: hidden @ weight,
    "scaled": lambda hidden, weight: hidden @ (weight * 0.5),
    "transposed": lambda hidden, weight: hidden @ weight.transpose([1, 0]),
    "reshaped": lambda hidden, weight: hidden @ weight.reshape([64]).reshape([8, 8]),
    "cast": lambda hidden, weight: hidden @ weight.astype("float32").astype("float64"),
    "squared": lambda hidden, weight: hidden @ (weight * weight),
    "detached": lambda hidden, weight: hidden @ (weight * weight.detach()),
    "sliced": lambda hidden, weight: hidden + weight[0],
    "halves": lambda hidden, weight: hidden @ paddle.concat(paddle.split(weight, 2)[::-1]),
    "summed": lambda hidden, weight: hidden @ paddle.add_n([weight, weight_of([8, 8], "float64")]),
    "residual": lambda hidden, weight: hidden + hidden @ paddle.assign(weight),
}
layers = st.lists(
    st.tuples(st.sampled_from(sorted(USES)), st.integers(0, 2)), min_size=1, max_size=5
)
optimizers = st.sampled_from(["sgd", "l1_decay", "global_clip", "own_norm_clip", "everything"])


def network(drawn):
    def model():
        weights = [weight_of([8, 8], "float64") for _ in range(3)]
        hidden = paddle.static.data("x", [-1, 8], "float64")
        for use, index in drawn:
            hidden = USES[use](hidden, weights[index]).tanh()
        return nn.functional.cross_entropy(hidden, paddle.static.data("y", [-1], "int64"))

    return model


@given(layers, optimizers)
def test_the_finder_finds_one_gradient_for_each_used_weight(drawn, optimizer):
    training = Training(network(drawn), optimizer, "float64").transpile(ON_PAPER, bucket_bytes=1)
    used = sorted(parameter.name for parameter, _ in training.minimized[1])
    assert sorted(sum(training.plan.buckets, ())) == used


@settings(max_examples=25)
@given(layers, optimizers, st.sampled_from([2, 3]), st.sampled_from([1, None]))
def test_accumulating_parts_equals_the_whole_batch(drawn, optimizer, runs, bucket_bytes):
    parts, whole = (Training(network(drawn), optimizer, "float64") for _ in range(2))
    parts.transpile(
        {"endpoints": "127.0.0.1:6170"}, accumulate_steps=runs, bucket_bytes=bucket_bytes
    )
    found = parts.start().train(range(3), runs=runs).parameters()
    # Some uses pass through float32.
    assert error(found, whole.start().train(range(3)).parameters()) <= 1e-5
