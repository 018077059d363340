"""What is unsent follows the loss scale, on the CPU and on the GPU's simulator."""

import functools

import codec_oracle
import fed
import numpy as np
import pytest
from harness import job_marks, scenarios_of
from jobs.codecs.loss_scales_ranks import OVERFLOWS, UPDATES, cases
from training import assert_identical

# With whether only `make full-test` runs it.
JOBS = {
    ("2.6", "auto"): False,
    ("pir", "nccl"): False,
    ("pir", "auto"): True,
    ("2.6", "nccl"): True,
}


def on(where, *more):
    marks = job_marks(f"loss-scales-{where}", JOBS[where])
    return pytest.param(where, *more, marks=marks, id="-".join(map(str, (*where, *more))))


everywhere = pytest.mark.parametrize("where", [*map(on, JOBS)])
on_old_paddle = pytest.mark.parametrize("where", [on(("2.6", "auto"))])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @functools.cache
    def run(paddle, backend):
        folder = tmp_path_factory.mktemp("job")
        options = {"paddle": paddle, "backend": backend, "env": {"TMPDIR": str(folder)}}
        return scenarios_of(folder, "loss_scales", **options).of

    return run


def assert_same_bits(ends):
    assert_identical([dict(enumerate(end)) for end in ends])


def unscaled_gradients(case, update):
    """By parameter and replica."""
    runs = range(update * case.runs, (update + 1) * case.runs)
    by_run = [[fed.gradients(run, replica) for replica in (0, 1)] for run in runs]
    return [
        np.mean([[fed.as_computed(own[at]) for own in run] for run in by_run], axis=0)
        for at in range(len(fed.SHAPES))
    ]


@pytest.mark.parametrize(
    ("where", "case"), [on(where, case) for where in JOBS for case in cases(where[0] == "2.6")]
)
def test_ten_overflows_growth_and_a_scale_that_is_set_change_nothing(job, where, case):
    (start, end), (_, other) = (rank[str(case)] for rank in job(*where)["halved_doubled_and_set"])
    assert_same_bits([end, other])
    steps = [unscaled_gradients(case, each) for each in range(UPDATES) if each not in OVERFLOWS]
    wanted = codec_oracle.share_gradients(start, steps, [[0], [1]], case)
    codec_oracle.assert_near(start, end, wanted)


@everywhere
@pytest.mark.parametrize("scenario", ["resumed_after_changes", "resumed_from_an_earlier_format"])
def test_a_checkpoint_beside_a_change_of_scale_resumes_to_the_bit(job, where, scenario):
    assert_same_bits([end for rank in job(*where)[scenario] for end in rank])


@everywhere
def test_sums_follow_a_scale_that_is_set_between_the_runs_of_an_update(job, where):
    for rank in job(*where)["sums_without_a_codec"]:
        for ends in rank.values():
            assert_same_bits(ends)


@on_old_paddle
def test_training_goes_on_after_a_scale_that_the_residuals_do_not_fit(job, where):
    for before, after in job(*where)["a_scale_at_the_end_of_float32"]:
        assert np.isfinite(after[0]).all() and (after[0] != before[0]).all()


@on_old_paddle
def test_two_scales_are_refused_unless_the_codec_keeps_nothing(job, where):
    with_residuals, without = job(*where)["two_scales"][0]
    assert "int8 keeps what it has not sent in the units of one loss scale" in with_residuals
    assert without is None
