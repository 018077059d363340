"""The gradient finder refuses no layer or model of Paddle's, and finds the right values."""

import numpy as np
import pytest
from harness import job_marks, run, scenarios_of
from jobs.grad_all_reduce.layers_ranks import LAYERS
from training import assert_identical, error

# By name: the Paddle, and whether gradient ops are decomposed.
KINDS = {
    "pir": ("pir", False),
    "decomposed": ("pir", True),
    "2.6": ("2.6", False),
    "2.6 decomposed": ("2.6", True),
    "legacy": ("legacy", False),
}
WHOLE = ("pir", "decomposed", "2.6")  # in the others, Paddle cannot build weight_norm's gradient
# Those that Paddle cannot train on the CPU, even without us. Its legacy IR in 3.3 lacks many ops.
UNTRAINABLE = {"SyncBatchNorm", "AdaptiveLogSoftmaxWithLoss"}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=job_marks(f"layers {name}", name not in WHOLE)) for name in KINDS
    ],
)
def job(request, tmp_path_factory):
    paddle, decomposed = KINDS[request.param]
    options = {"paddle": paddle, "decomposed": decomposed, "whole_runs": request.param in WHOLE}
    job = scenarios_of(tmp_path_factory.mktemp("job"), "layers", **options)
    job.kind = request.param
    return job


def test_the_list_has_every_layer_with_parameters(job):
    _, classes = job.of["layers"][0]
    assert {"Linear", "GRUCell", "Transformer"} <= classes <= LAYERS.keys()


def test_each_layers_update_is_the_mean_of_the_ranks_own(job):
    (first, _), (second, _) = job.of["layers"]
    failed = {name for name in LAYERS if isinstance(first[name], str)}
    if job.kind in ("pir", "2.6"):
        assert failed == UNTRAINABLE, {name: first[name] for name in failed}
    assert "Linear" not in failed
    for name in LAYERS.keys() - failed:
        (before, alone, together, frozen), (_, other, theirs, _) = first[name], second[name]
        assert any(not np.array_equal(alone[key], other[key]) for key in before), name
        for key in before.keys() - frozen:
            assert together[key].tobytes() == theirs[key].tobytes(), (name, key)
            mean = (alone[key] + other[key]) / 2
            np.testing.assert_allclose(together[key], mean, atol=2e-6, err_msg=f"{name} {key}")


def test_weight_norm_and_an_mlp_equal_one_process_with_no_argument(job):
    if job.kind not in WHOLE:
        pytest.skip("Paddle cannot train these models")
    for case, (found, expected) in job.of["whole runs"][0].items():
        assert error(found, expected) <= 1e-10, case
        assert_identical([rank[case][0] for rank in job.of["whole runs"]])


@pytest.mark.parametrize(
    ("kind", "names"),
    [("decomposed", ["LeNet", "resnet18"])]
    + [pytest.param(kind, None, marks=pytest.mark.exhaustive) for kind in list(KINDS)[:4]],
)
def test_vision_models_have_each_trained_parameter_in_a_bucket(kind, names, tmp_path):
    paddle, decomposed = KINDS[kind]
    options = {"paddle": paddle, "decomposed": decomposed, "names": names}
    [found] = run(tmp_path, "layers.transpile_vision_models", (1,), patience=3600, **options)
    assert len(found) == (len(names) if names else 39)
    assert {name: result for name, result in found.items() if result is not True} == {}
