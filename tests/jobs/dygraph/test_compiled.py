"""A compiled step computes what its script computes in dygraph mode, in one process."""

import numpy as np
import paddle
import pytest
from dygraph import classifying, mlp
from harness import run, scenarios_of

from paddle_collective.transpiler import GradAllReduce, TranspileError

pytestmark = pytest.mark.xdist_group("compiled")
# In a program, Paddle's Adam has its betas in float32.
EXACT, WITH_ADAM = 1e-9, 1e-5


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return scenarios_of(tmp_path_factory.mktemp("job"), "compiled")


def test_optimizers_with_their_groups_clipping_and_decay(job):
    for rank in job.of["optimizers"]:
        assert "ASGD never writes its state back" in rank.pop("ASGD")
        for name, missed in rank.items():
            assert missed < (WITH_ADAM if "Adam" in name or name == "by name" else EXACT), name


@pytest.mark.parametrize(
    ("scenario", "limit"),
    [
        ("changes_between_steps", WITH_ADAM),
        ("python_values", EXACT),
        ("what_the_first_batch_does_not_show", EXACT),
        ("exact_rewriters", WITH_ADAM),
    ],
)
def test_every_case_equals_one_process(job, scenario, limit):
    for rank in job.of[scenario]:
        assert {name: missed for name, missed in rank.items() if not missed < limit} == {}


@pytest.mark.parametrize(
    "scenario",
    [
        "lengths_that_change_and_differ",
        "two_steps_of_a_gan",
        "batch_norm_and_weight_norm",
        "given_weights",
    ],
)
def test_a_model_equals_one_process(job, scenario):
    assert max(job.of[scenario]) < WITH_ADAM


def test_new_tensors_and_what_is_not_read_need_no_new_capture(job):
    for captures, said_before, [said] in job.of["what_needs_no_new_capture"]:
        assert captures == 1 and said_before == []
        assert "`self.factor` has changed, so the step is captured again" in said


def test_a_layers_buffers_and_attributes_change_as_in_dygraph(job):
    for missed, kept in job.of["layers_with_state"]:
        assert missed < WITH_ADAM
        assert kept[:5] == kept[5:] == [(calls, 4, False) for calls in range(1, 6)]


def test_a_step_returns_what_loss_fn_does_and_leaves_its_arguments(job):
    for loss, expected, scores, rows, text, is_kept in job.of["results_and_arguments"]:
        assert loss == pytest.approx(expected) and (rows, text, is_kept) == (7, "text", True)
        np.testing.assert_allclose(*scores)


def test_every_rewriter_and_codec_resumes_to_the_bit(job):
    for rank in job.of["resuming"]:
        assert len(rank) == 11
        assert [name for name, (expected, found) in rank.items() if found != expected] == []


def test_state_dicts_and_jit_save_have_every_update(job):
    assert np.max(job.of["paddles_own_files"]) < WITH_ADAM


def test_a_sharded_optimizer_takes_whole_state_but_gives_none(job):
    for missed, refusal in job.of["whole_state_under_sharding"]:
        assert missed < WITH_ADAM and "save_checkpoint(step.plan" in refusal


def test_the_plan_serves_join_broadcast_and_synchronize(job):
    for joined, drift, mended, early, _, frozen, explained in job.of["between_steps"]:
        assert joined < EXACT and mended == 0
        assert "drifted apart" in drift and "input_spec=[x, y]" in early
        assert "LocalSGD would lose the state that it keeps" in frozen
        assert "one fused kernel for 4 parameters" in explained
    assert job.of["between_steps"][0][4] == job.of["between_steps"][1][4]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("by_numpy", ["compiled_ranks.py", "np.median(x.numpy())", "DataParallel"]),
        ("by_chance", ["draws from `random`", "x * random.random()"]),
        ("by_iterator", ["the iterator `draws`", "next(draws)"]),
        ("hook", ["`linear_0.w_0` has a hook on its gradient"]),
        ("late hook", ["has a hook on its gradient"]),
        ("eager gradient", ["a gradient from an eager backward()"]),
        ("no rows", ["a batch of no rows", "join("]),
        ("view", ["through a view", "flat[flat > 99] = 0.0"]),
        ("sets_a_global", ["sets the variable `SMOOTHING`", "SMOOTHING = loss_of"]),
        ("appends", ["it changes `history`", "history.append("]),
        ("counts_calls", ["it changes `counts.calls`", "counts.calls += 1"]),
        ("rows", ["not a tensor of shape [-1, 4]"]),
        ("other model", ["depends on none of the optimizer's parameters"]),
        ("own step", ["Own has a step() of its own"]),
        ("threads", ["not threads"]),
    ],
)
def test_what_cannot_be_captured_is_refused_with_its_line(job, case, words):
    found = job.of["refusals"][0][0][case]
    assert [each for each in words if each not in found] == []


def test_a_refusal_leaves_the_scripts_objects_as_they_were(job):
    _, is_unchanged, history, calls = job.of["refusals"][0]
    assert is_unchanged and history == ["Tensor"] * 2 and calls == 2


def test_no_checkpoint_lacks_state_that_the_step_carries(job):
    for in_attribute, in_place in job.of["state_outside_buffers"]:
        assert ".calls` for the next" in in_attribute and "register_buffer" in in_attribute
        assert "changes `total`" in in_place


def test_static_mode_is_refused():
    paddle.enable_static()
    with pytest.raises(TranspileError, match=r"call transpile\(\)"):
        GradAllReduce().compile(classifying(mlp), None)


def test_paddle_2_is_refused(tmp_path):
    [refusal] = run(tmp_path, "compiled.refusal_at_once", (1,), paddle="2.6")
    assert "compile() needs Paddle 3" in refusal
