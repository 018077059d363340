"""OneBitAdam once its second moments have gone stale, on the CPU and on the GPU's simulator."""

import functools

import codec_oracle
import fed
import numpy as np
import pytest
from harness import job_marks, scenarios_of
from jobs.codecs.stale_moments_ranks import (
    FED,
    FED_STEPS,
    LATE_ROW,
    ROW_TARGETS,
    changing_gradients,
)
from training import assert_identical

from paddle_collective.tools.timeline.traces import find_runs, read_trace

PLACES = [
    pytest.param(where, marks=job_marks(f"stale-{where}", where[0] != "pir"), id="-".join(where))
    for where in (("pir", "auto"), ("pir", "nccl"), ("2.6", "auto"))
]
everywhere = pytest.mark.parametrize("where", PLACES)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @functools.cache
    def run(paddle, backend):
        folder = tmp_path_factory.mktemp("job")
        env = {"TMPDIR": str(folder), "PADDLE_COLLECTIVE_TIMELINE": str(folder / "timeline")}
        found = scenarios_of(folder, "stale_moments", paddle=paddle, backend=backend, env=env).of
        return found | {"timeline": folder / "timeline"}

    return run


@everywhere
def test_a_row_that_is_first_used_after_the_freeze_learns(job, where):
    (_, parameters), _ = job(*where)["changes"][0]["a late row"]
    [row], target = (each[LATE_ROW] for each in parameters.values()), ROW_TARGETS[LATE_ROW]
    assert np.linalg.norm(row - target) < 0.25 * np.linalg.norm(target)


@everywhere
def test_the_loss_stays_near_plain_adams_and_replicas_stay_identical(job, where):
    first, second = job(*where)["changes"]
    for name, ((loss, parameters), (adams, _)) in first.items():
        (other_loss, other_parameters), _ = second[name]
        assert (loss + other_loss) / 2 < 1.5 * adams, name
        assert_identical([parameters, other_parameters])


@pytest.mark.parametrize("where", PLACES[:1])
def test_only_the_schedule_adds_transfers_while_no_tensor_is_stale(job, where):
    """The job's first run is that of the late row."""
    trace, _ = read_trace(0, min(find_runs(job(*where)["timeline"]).items())[1][0], 10**6)
    channel = next(iter(trace.channels.values()))
    exact = [each.begin for each in channel.collectives if each.name == "all_reduce"]
    steps = [step.number for step in channel.steps for at in exact if step.begin <= at <= step.end]
    assert steps == [*range(1, 21), 40, 80, 160, 243]


@everywhere
def test_refreshes_match_numpy(job, where):
    start, end, _ = job(*where)["fed_gradients"][0]
    steps = [
        [
            np.stack([*map(fed.as_computed, own)])
            for own in zip(*(changing_gradients(step, rank) for rank in (0, 1)), strict=True)
        ]
        for step in range(FED_STEPS)
    ]
    codec_oracle.assert_near(
        start, end, codec_oracle.share_gradients(start, steps, [[0], [1]], FED)
    )


@everywhere
def test_a_job_resumed_after_every_step_has_the_bits_of_one_that_never_stopped(job, where):
    ends = (end for _, *ends in job(*where)["fed_gradients"] for end in ends)
    assert_identical([dict(enumerate(end)) for end in ends])
