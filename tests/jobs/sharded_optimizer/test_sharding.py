"""ShardedOptimizer computes what GradAllReduce does, whose updates are Paddle's own ops."""

import functools

import pytest
from harness import job_marks, run
from jobs.sharded_optimizer.sharding_ranks import cases

# With whether it has all the cases, and whether only `make full-test` runs it.
JOBS = {
    ("pir", (1, 1)): (True, False),
    ("pir", (1, 2, 1, 1)): (False, False),
    ("2.6", (1, 1)): (False, False),
    ("2.6", (1, 1, 1)): (True, True),
    ("pir", (1,)): (False, True),
    ("pir", (1, 1, 1)): (False, True),
    ("pir", (1, 2, 3)): (True, True),
    ("pir", (1, 1, 1, 1)): (False, True),
    ("2.6", (1, 2, 2)): (False, True),
    ("legacy", (1, 2)): (False, True),
}
RUNS = [
    pytest.param(job, case, marks=job_marks(f"sharding-{number}", is_slow), id=f"{job}-{case}")
    for number, (job, (is_thorough, is_slow)) in enumerate(JOBS.items())
    for case in cases(job[0], is_thorough)
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def of(paddle, hosts):
        folder, is_thorough = tmp_path_factory.mktemp("job"), JOBS[paddle, hosts][0]
        given = {"paddle": paddle, "flavour": paddle, "is_thorough": is_thorough}
        try:
            return run(folder, "sharding.compare_all", hosts, **given)
        except AssertionError as failure:  # so that the job's other tests fail at once
            return failure

    return of


@pytest.mark.parametrize(("job", "case"), RUNS)
def test_20_steps_match_and_swapping_changes_no_bit(results, job, case):
    assert isinstance(results(*job), list), str(results(*job))
    ranks = [rank[str(case)] for rank in results(*job)]
    for rank in ranks:
        assert rank["error"] < (1e-6 if case.dtype == "float64" else 1e-4)
        assert rank["digest"] == ranks[0]["digest"]
        if case.model == "large":
            assert rank["offloaded"] == (1, True)
