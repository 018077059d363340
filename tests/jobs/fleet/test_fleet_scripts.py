"""Whole fleet scripts under the launcher, with no line of ours but the patch."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from harness import PADDLES, TESTS, clean_env, fleetrun, job_marks, run
from jobs.fleet.scripts import zoo
from sklearn.metrics import roc_auc_score
from training import assert_identical, bits, error

SCRIPTS = TESTS / "jobs/fleet/scripts"


def results_in(folder):
    return [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("result.*"))]


class Runs:
    def __init__(self, folder, paddle):
        self.folder, self.paddle = folder, paddle

    @functools.cache  # noqa: B019
    def of(self, script):
        folder = self.folder / script
        folder.mkdir(exist_ok=True)
        fleetrun(2, folder, SCRIPTS / f"{script}.py", python=PADDLES[self.paddle][0])
        return results_in(folder)

    @functools.cached_property
    def oracles(self):
        self.of("classifier")
        saved = str(self.folder / "classifier")
        return run(self.folder, "fleet_oracles.all_of", (1,), paddle=self.paddle, saved=saved)[0]


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=job_marks(f"fleet {each}", False)) for each in ("pir", "2.6")],
)
def runs(request, tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("scripts"), request.param)


def test_the_classifier_equals_one_process_and_averages_its_accuracy(runs):
    ranks, oracle = runs.of("classifier"), runs.oracles["classifier"]
    assert_identical([rank["weights"] for rank in ranks])
    assert error(ranks[0]["weights"], oracle["weights"]) < 1e-5
    for rank in ranks:
        np.testing.assert_allclose(rank["accuracies"], oracle["accuracies"])


def test_plain_paddle_loads_what_the_classifier_saved_through_fleet(runs):
    oracle = runs.oracles["classifier"]
    assert bits(oracle["loaded"]) == bits(runs.of("classifier")[0]["weights"])
    np.testing.assert_allclose(oracle["served"], oracle["scores"], atol=1e-5)


def test_the_recommender_equals_one_process_and_its_auc_is_that_of_all_data(runs):
    ranks, oracle = runs.of("recommender"), runs.oracles["recommender"]
    assert_identical([rank["weights"] for rank in ranks])
    assert error(ranks[0]["weights"], oracle["weights"]) < 1e-5
    table = "embedding_0.w_0"
    assert np.array_equal(ranks[0]["weights"][table][40:], oracle["before"][table][40:])

    def auc_of(*numbers):
        steps = range(zoo.STEPS)
        clicks = [zoo.share(zoo.clicks(step), n, 2)["click"] for n in numbers for step in steps]
        chances = np.concatenate([each for n in numbers for each in ranks[n]["seen"]])
        return roc_auc_score(np.concatenate(clicks), (chances[:, 1] * 4095).astype(int))

    for number, rank in enumerate(ranks):
        assert rank["auc"] == pytest.approx(auc_of(0, 1), abs=1e-9)
        assert rank["auc"] != pytest.approx(auc_of(number), abs=1e-3)


def test_the_transformer_merges_gradients_and_skips_an_overflow_on_both_ranks(runs):
    ranks = runs.of("transformer")
    for replicas in zip(*(rank["history"] for rank in ranks), strict=True):
        assert_identical(replicas)
    history = ranks[0]["history"]
    assert error(history[-1], runs.oracles["transformer"]["weights"]) < 1e-5
    updates = [
        step for step in range(1, zoo.STEPS) if bits(history[step]) != bits(history[step - 1])
    ]
    if runs.paddle == "pir":
        assert updates == [1, 3, 5, 7, 9, 11]
        return
    assert updates == [1, 3, 7, 9, 11]
    for rank in ranks:
        assert np.ravel(rank["scales"]) == pytest.approx([1024] * 5 + [1024 * 0.8] * 7)
        assert ".subprog_" in rank["program"], "the backward pass computes activations anew"


@pytest.mark.xdist_group("fleet pir")
def test_with_no_launcher_a_patched_script_trains_as_one_rank_and_says_so(tmp_path):
    command = [sys.executable, SCRIPTS / "classifier.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=clean_env(), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("it trains as one rank") == 1
    [oracle] = run(tmp_path / "persistables", "fleet_oracles.all_of", (1,), saved=str(tmp_path))
    [alone] = results_in(tmp_path)
    assert error(alone["weights"], oracle["classifier"]["weights"]) < 1e-5
    assert bits(alone["weights"]) == bits(oracle["classifier"]["loaded"])
    np.testing.assert_allclose(alone["accuracies"], oracle["classifier"]["accuracies"])
