"""Each rewriter computes its algorithm, on every IR, backend and layout of replicas."""

import functools

import models
import oracle
import pytest
from harness import EVERY_IR, job_marks, run
from jobs.grad_all_reduce.rewriters_ranks import runs
from training import STEPS, assert_identical, error

RANKS_IN_CI = {"pir": 2, "legacy": 1, "2.6": 2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def job(paddle, ranks):
        folder = tmp_path_factory.mktemp("job")
        hosts = (1,) * ranks
        return run(folder, "rewriters.train_all", hosts, paddle=paddle, flavour=paddle, ranks=ranks)

    return job


def expected(case, start, replicas):
    given = start, case.optimizer, map(models.batch, range(STEPS)), replicas
    if case.rewriter == "LocalSGD":
        return oracle.local_sgd(*given, **case.options)
    return oracle.share_gradients(
        *given,
        sums="PADDLE_LOSS_SCALE" in (case.env or {}),
        turns=case.options.get("trans_mode") == "all_gather",
        runs=case.options.get("accumulate_steps", 1),
    )


@pytest.mark.parametrize(
    ("paddle", "layout", "case"),
    [
        pytest.param(
            paddle,
            *each,
            marks=job_marks(f"{paddle}-{each[0].ranks}", each[0].ranks > RANKS_IN_CI[paddle]),
        )
        for paddle in EVERY_IR
        for each in runs(paddle)
    ],
    ids=str,
)
def test_replicas_match_numpy(trained, paddle, layout, case):
    ranks = [results[str(layout), str(case)] for results in trained(paddle, layout.ranks)]
    start = ranks[0][0]
    ends = [end for _, threads in ranks for end in threads]
    wanted = expected(case, start, layout.ranks * layout.threads)
    assert error(start, wanted[0]) > 1e-3, "the oracle must really train"
    for found, own in zip(ends, wanted, strict=True):
        assert error(found, own) <= 1e-10
    assert_identical([begun for begun, _ in ranks])
    if error(wanted[0], wanted[-1]) == 0:
        assert_identical(ends)
