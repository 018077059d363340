"""An elastic job ends where one process does, whatever becomes of its ranks."""

import os
import pickle
import re
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import numpy as np
import pytest
from harness import HAS_FABRIC, run
from supervision import SILENCE, ElasticJob
from training import ON_PAPER, Training, bits

from paddle_collective.tools.__main__ import main
from paddle_collective.transpiler import (
    GradAllReduce,
    MultiThread,
    ShardedOptimizer,
    TranspileError,
)

ONE_HOST, APART, MIXED = (1, 1, 1), (1, 2, 3), (1, 2, 1, 2)
slow = pytest.mark.exhaustive


@pytest.mark.parametrize(
    ("kind", "hosts", "paddle"),
    [
        ("plain", MIXED, "pir"),
        ("plain", ONE_HOST, "2.6"),
        ("unfused", APART, "legacy"),
        ("accumulating", ONE_HOST, "pir"),
        ("statistics", ONE_HOST, "pir"),
        ("compiled", ONE_HOST, "pir"),
        pytest.param("unfused", ONE_HOST, "pir", marks=slow),
        pytest.param("accumulating", APART, "2.6", marks=slow),
    ],
)
def test_survivors_go_on_down_to_one(tmp_path, kind, hosts, paddle):
    last = len(hosts) - 1
    deaths = [(place, 7 + 4 * place, int(SIGKILL)) for place in range(last)]
    options = {"kind": kind, "paddle": paddle, "min_ranks": 1, "steps": 24, "signals": deaths}
    with ElasticJob(tmp_path, hosts, **options) as job:
        job.check_end([last], 24)
        line = f"{job.name(0)} has died. {last} of {last + 1} ranks go on from step"
        assert re.search(re.escape(line) + r" [67], after 0\.\d\d s", job.log(last)), job.logs()


@pytest.mark.parametrize(
    ("kind", "hosts"),
    [
        ("topk", MIXED),
        ("local", ONE_HOST),
        ("topk momentum", ONE_HOST),
        *(
            pytest.param(kind, APART, marks=slow)
            for kind in ("int8", "onebit momentum", "powersgd", "local int8")
        ),
    ],
)
def test_inexact_ones_learn_on_and_stay_identical(tmp_path, kind, hosts):
    options = {"kind": kind, "steps": 24, "signals": [(0, 10, int(SIGKILL))]}
    with ElasticJob(tmp_path, hosts, **options) as job:
        first, *others = job.check_end(range(1, len(hosts)), 24)
    assert all(bits(each["weights"]) == bits(first["weights"]) for each in others)
    assert np.isfinite(first["losses"]).all()


@pytest.mark.parametrize("kind", ["plain", "local", pytest.param("accumulating", marks=slow)])
def test_a_member_that_lacks_the_last_round_copies_it(tmp_path, kind):
    with ElasticJob(tmp_path, ONE_HOST, "elastic.missing_a_round", kind=kind, steps=24) as job:
        found = job.check_end(range(3), 24)
        assert "a connection was lost. 3 of 3 ranks go on" in job.log(1)
    assert found[1]["voids"] == 0 and bits(found[1]["weights"]) == bits(found[0]["weights"])


def test_the_same_ranks_do_not_repeat_a_step_for_ever(tmp_path):
    with ElasticJob(tmp_path, (1, 1), "elastic.missing_every_round") as job:
        for place in (0, 1):
            job.exit_code(place)
            raised = pickle.loads((tmp_path / f"result.{place}").read_bytes())
            assert "the same 2 ranks have failed 5 times in a row" in raised, job.logs()


def test_a_rate_and_a_held_list_go_back_and_the_last_save_is_made_up_for(tmp_path):
    with ElasticJob(tmp_path, ONE_HOST, "elastic.failing_before_the_last_save") as job:
        assert job.exit_code(1) == 0, job.logs()
    found = pickle.loads((tmp_path / "result.1").read_bytes())
    assert found == (1 / 3 / 64, {"seen": [*range(6)]})


def test_a_job_that_breaks_in_a_void_step_fails(tmp_path):
    with ElasticJob(tmp_path, (1, 1), "elastic.breaking_in_a_void_step") as job:
        assert job.exit_code(0) == 1 and "was left in a void step" in job.log(0)


@pytest.mark.parametrize("saves_again", [False, True])
def test_a_job_that_breaks_without_its_last_save_fails(tmp_path, saves_again):
    with ElasticJob(
        tmp_path, (1, 1), "elastic.breaking_after_a_lost_save", saves_again=saves_again
    ) as job:
        assert job.exit_code(0) == (not saves_again), job.logs()
        assert ("Save once more after the loop" in job.log(0)) != saves_again
    assert (tmp_path / "saved").exists() == saves_again


@pytest.mark.parametrize("hosts", [(1, 1, 2), pytest.param(ONE_HOST, marks=slow)])
def test_what_a_codec_owes_is_delivered_whole_although_a_rank_joins(tmp_path, hosts):
    with ElasticJob(tmp_path, hosts, "elastic.owing_through_a_join", absent=[0]) as job:
        job.await_log(1, "step 1")
        job.start(0)
        for weights in job.results():
            np.testing.assert_allclose(*weights.values(), -1, rtol=1e-6)


def test_sigterm_makes_no_step_void(tmp_path):
    with ElasticJob(tmp_path, ONE_HOST, steps=12, signals=[(0, 5, int(SIGTERM))]) as job:
        assert [each["voids"] for each in job.check_end([1, 2], 12)] == [0, 0]
        assert job.exit_code(0) == 143 and not (tmp_path / "result.0").exists()
        assert f"{job.name(0)} has left. 2 of 3 ranks go on from step 6" in job.log(1)


@pytest.mark.parametrize(
    "kind", ["plain", *(pytest.param(k, marks=slow) for k in ("compiled", "local"))]
)
def test_every_first_member_is_replaced(tmp_path, kind):
    """With min_ranks=3 the others wait each time, and at last all resume from a checkpoint."""
    with ElasticJob(tmp_path, ONE_HOST, kind=kind, min_ranks=3, save_every=48) as job:
        for place in range(3):
            job.await_training(range(3))
            job.kill(place)
            job.start(place)
        job.await_training(range(3), steps=100)
        assert f"{job.name(2)} has died, {job.name(2)} has joined" in job.log(0)
        for act in (job.kill, job.start):
            list(map(act, range(3)))
        job.await_training(range(3))
        job.check_end(range(3), job.end_soon())
    assert len(os.listdir(tmp_path / "saved")) == 2


def test_a_silent_rank_is_dropped_and_comes_back_as_a_newcomer(tmp_path):
    with ElasticJob(tmp_path, APART, pause=0.002) as job:
        job.await_training(range(3))
        job.processes[0].send_signal(SIGSTOP)
        job.await_training([1, 2])
        job.processes[0].send_signal(SIGCONT)
        job.await_training(range(3))
        job.check_end(range(3), job.end_soon())
        assert f"{job.name(0)} was cut off. 2 of 3" in job.log(1)


@pytest.mark.skipif(not HAS_FABRIC, reason="needs libfabric-dev")
def test_ranks_die_and_come_back_over_libfabric(tmp_path):
    with ElasticJob(tmp_path, MIXED, env={"PADDLE_COLLECTIVE_BACKEND": "libfabric"}) as job:
        for place, number in [(0, SIGKILL), (1, SIGTERM)]:
            job.await_training(range(4))
            job.processes[place].send_signal(number)
            assert job.exit_code(place) in (-9, 143)
            job.start(place)
        job.await_training(range(4))
        assert "libfabric.so" in Path(f"/proc/{job.processes[0].pid}/maps").read_text()
        job.check_end(range(4), job.end_soon())


def test_one_of_two_does_not_outlast_the_others_silence(tmp_path):
    env = {"PADDLE_COLLECTIVE_TIMEOUT": str(2 * SILENCE + 5)}
    with ElasticJob(tmp_path, (1, 2), env=env, min_ranks=1, signals=[(1, 3, int(SIGSTOP))]) as job:
        assert job.exit_code(0) == 1 and job.position(0)[0] == 3
        assert "for a group: 1 of 2 ranks is present, but no majority" in job.log(0)


def test_the_report_shows_each_change_and_calls_ranks_by_their_places(tmp_path, capsys):
    env, signals = (
        {"PADDLE_COLLECTIVE_TIMELINE": "timeline"},
        [(0, 5, int(SIGKILL)), (2, 9, int(SIGTERM))],
    )
    with ElasticJob(tmp_path, MIXED, env=env, steps=40, signals=signals) as job:
        job.check_end([1, 3], 40)
    main(["report", str(tmp_path / "timeline")])
    changes = re.findall(r"rank \d \(.* go on from step \d+, after", job.log(3))
    assert len(changes) == 2
    for text in (capsys.readouterr().out, (tmp_path / "timeline/report.html").read_text()):
        assert all(each in text for each in changes) and "no file here" not in text
        assert "Job of 2 ranks, regrouped" in text and "The folder has 3 runs" in text
        assert re.search("slowest rank is rank [13],", text)


@pytest.mark.parametrize(
    ("kind", "times"),
    [("plain", 40), *(pytest.param(kind, 500, marks=slow) for kind in ("plain", "topk", "local"))],
)
def test_regroups_leave_nothing_behind(tmp_path, kind, times):
    env = {"PADDLE_COLLECTIVE_TIMELINE": "timeline"}
    for before, after in run(
        tmp_path, "elastic.regrouping", (1, 2, 1), env=env, kind=kind, times=times
    ):
        # In KiB. The heap rises and falls by 900, and the kernel gives it 2 MiB at a time.
        assert after["heap"] < before["heap"] + 1000 and after["VmRSS"] < before["VmRSS"] + 4608
        assert after["Threads"] <= before["Threads"] and after["files"] <= before["files"]
    assert len(os.listdir(tmp_path / "timeline")) == 3 * 8


def test_a_job_starts_with_most_ranks_and_turns_away_another_model(tmp_path):
    with ElasticJob(tmp_path, ONE_HOST, "elastic.with_another_model", absent=[2]) as job:
        job.await_training([0, 1])
        (tmp_path / "odd").touch()
        job.start(2)
        assert job.exit_code(2) == 1 and "the ranks' plans differ: where rank 2" in job.log(2)
        job.await_training([0, 1])


def test_weights_that_one_rank_has_set_are_taken_or_raise(tmp_path):
    for values in run(tmp_path, "elastic.set_on_one_rank", broadcasts=True):
        assert (values == 7).all()
    for message in run(tmp_path, "elastic.set_on_one_rank", broadcasts=False):
        assert "before elastic(), `linear_" in message and "broadcast_parameters" in message


def test_what_a_newcomer_could_not_repeat_is_refused(tmp_path):
    expected = {
        "run before": "trains only inside",
        "run after": "trains only inside",
        "save before": "save_checkpoint() cannot come before elastic()",
        "communicator": "cannot have a Communicator",
        "state": "dict of JSON values",
        "twice": "at most once in each step",
        "load inside": "load_checkpoint() cannot be called inside",
        "second loop": "one elastic() loop",
    }
    for found in run(tmp_path, "elastic.misuse"):
        assert [case for case, words in expected.items() if words not in found[case]] == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_ranks": 3}, "needs from 3 to 256 ranks, and this one has 2"),
        ({"min_ranks": 0}, "min_ranks must be a whole number from 1 to 256"),
        ({"min_ranks": 1, "backend": "paddle"}, "min_ranks cannot serve the backend paddle"),
        ({"min_ranks": 1, "rewriter": ShardedOptimizer}, "cannot serve ShardedOptimizer"),
        ({"min_ranks": 1, "rewriter": MultiThread}, "cannot serve MultiThread"),
    ],
)
def test_what_is_not_served_is_refused_by_name(options, words):
    with pytest.raises(TranspileError, match=words):
        Training().transpile(ON_PAPER, **{"rewriter": GradAllReduce} | options)
