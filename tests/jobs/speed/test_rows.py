"""An embedding's dense gradient travels by its rows, and the optimizer sees the same mean."""

import pytest
from harness import job_marks, scenarios_of

JOBS = {
    "2 ranks": ("pir", (1, 1), False),
    "2 + 1 ranks": ("pir", (1, 2, 1), False),
    "2.6, 2 hosts": ("2.6", (1, 2), False),
    "2 x 2 hosts": ("pir", (1, 1, 2, 2), True),
    "2.6, 3 ranks": ("2.6", (1, 1, 1), True),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=job_marks(f"rows {n}", each[-1])) for n, each in JOBS.items()],
)
def job(request, tmp_path_factory):
    paddle, hosts, _ = JOBS[request.param]
    return scenarios_of(tmp_path_factory.mktemp("job"), "rows", hosts, paddle=paddle)


def assert_equals_one_process(ranks):
    errors, hashes, _ = zip(*ranks, strict=True)
    assert max(errors) < 1e-11 and len(set(hashes)) == 1


def test_training_equals_one_process(job):
    for name in job.of["trainings"][0]:
        print(name)
        assert_equals_one_process([rank[name] for rank in job.of["trainings"]])


@pytest.mark.parametrize("scenario", ["unequal_shares", "running_out"])
def test_so_do_unequal_shares_and_ranks_that_run_out(job, scenario):
    assert_equals_one_process(job.of[scenario])


def test_the_size_of_buckets_changes_no_bit(job):
    found = job.of["trainings"][0]
    assert found["plain"][1] == found["one tensor a bucket"][1]


def test_a_table_that_other_ops_read_too_travels_whole(job):
    for name, (_, _, explained) in job.of["trainings"][0].items():
        [line] = (each for each in explained.splitlines() if "by the rows" in each)
        assert "embedding_0" in line and ("embedding_1" in line) == (name != "tied")


def test_a_job_resumes_to_the_bit_between_two_updates(job):
    assert len({each for rank in job.of["resumed_between_updates"] for each in rank}) == 1


def test_a_drift_raises_before_the_first_rows_are_updated(job):
    for raised, is_unchanged, afterwards in job.of["drift"]:
        assert "`embedding_0.w_0` differs" in raised and is_unchanged
        assert afterwards == job.of["drift"][0][2]


def test_only_rows_are_sent(job):
    assert all(1000 < each < 100_000 for each in job.of["written_bytes"])  # of 10 MB
