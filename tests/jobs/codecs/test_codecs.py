"""Each codec under each rewriter, and OneBitAdam, against NumPy."""

import codec_oracle
import fed
import numpy as np
import pytest
from harness import job_marks, run
from jobs.codecs.compression_ranks import OUTER, cases

# With whether only `make full-test` runs it.
JOBS = {
    ("pir", (1, 1)): False,
    ("pir", (1, 1, 1)): True,
    ("pir", (1, 2, 1, 1)): False,
    ("2.6", (1, 1)): False,
    ("legacy", (1,)): True,
    ("pir", (1, 1, 1, 1)): True,
    ("2.6", (1, 2, 2)): True,
    ("legacy", (1, 2)): True,
}
RUNS = [
    pytest.param(job, case, marks=job_marks(f"codecs-{number}", JOBS[job]), id=f"{job}-{case}")
    for number, job in enumerate(JOBS)
    for case in cases(*job)
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    done = {}

    def of(paddle, hosts):
        if (paddle, hosts) not in done:
            done.clear()
            done[paddle, hosts] = None  # if the job fails, its other tests fail at once
            folder, given = tmp_path_factory.mktemp("job"), {"flavour": paddle, "layout": hosts}
            done[paddle, hosts] = run(
                folder, "compression.train_all", hosts, paddle=paddle, **given
            )
        return done[paddle, hosts]

    return of


def workers_of(hosts, case):
    """The replicas that each worker speaks for."""
    places = np.repeat(range(len(hosts)) if case.backend == "gloo" else hosts, case.threads)
    if len(set(places)) == 1:
        return [[replica] for replica in range(len(places))]
    return [list(np.flatnonzero(places == place)) for place in dict.fromkeys(places)]


def gradients_of(case, replicas):
    """By step, parameter and replica."""
    runs = [
        [fed.gradients(run, replica, case.shapes) for replica in range(replicas)]
        for run in range(case.steps * case.runs)
    ]
    return [
        [
            np.mean([[fed.as_computed(own[at]) for own in run] for run in together], axis=0)
            for at in range(len(case.shapes))
        ]
        for together in zip(*[iter(runs)] * case.runs, strict=True)
    ]


@pytest.mark.parametrize(("job", "case"), RUNS)
def test_replicas_are_identical_and_match_numpy(results, job, case):
    ranks = [rank[str(case)] for rank in results(*job)]
    start, ends = ranks[0][0], [end for _, own in ranks for end in own]
    assert len({b"".join(each.tobytes() for each in end) for end in ends}) == 1

    given = [each.astype("float32") for each in start], gradients_of(case, len(ends))
    if case.rewriter == "LocalSGD":
        wanted = codec_oracle.local_sgd(*given, workers_of(job[1], case), case, **OUTER)
    else:
        wanted = codec_oracle.share_gradients(*given, workers_of(job[1], case), case)
    codec_oracle.assert_near(start, ends[0], wanted)
