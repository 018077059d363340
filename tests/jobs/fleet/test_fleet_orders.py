"""Under the patch, every optimizer that fleet was given trains together, and so does a Model."""

import numpy as np
import pytest
from harness import job_marks, scenarios_of
from jobs.fleet.fleet_orders_ranks import Rows, Sentences
from training import assert_identical, bits, error


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=job_marks(f"fleet {each}", False)) for each in ("pir", "2.6")],
)
def job(request, tmp_path_factory):
    def ran(name, *hosts, **arguments):
        folder = tmp_path_factory.mktemp(name)
        return scenarios_of(folder, "fleet_orders", hosts, paddle=request.param, **arguments)

    job = ran("job", 1, 1, env={"PADDLE_TRAINERS_NUM": "2"})  # which Paddle's sampler reads
    job.alone = {name: ranks[0] for name, ranks in ran("alone", 1, is_oracle=True).of.items()}
    return job


def test_any_order_of_calls_equals_one_process(job):
    for order, expected in job.alone["orders"].items():
        assert_identical([rank[order] for rank in job.of["orders"]])
        assert error(job.of["orders"][0][order], expected) <= 1e-10, order


def test_a_table_and_the_rest_may_have_an_optimizer_each(job):
    name = "two_optimizers_with_a_sparse_table"
    assert_identical(job.of[name])
    assert error(job.of[name][0], job.alone[name]) <= 1e-10


def test_what_cannot_be_mended_afterwards_is_refused(job):
    for messages in job.of["refusals"]:
        assert "strategy.lamb changes what minimize() builds" in messages["lamb"]
        assert "no transpiled main program" in messages["no plan"]
        assert "give every optimizer to fleet.distributed_optimizer()" in messages["forgotten"]


def test_a_fleet_that_is_neither_collective_nor_has_servers_is_refused(job):
    for message in job.of["is_not_collective"]:
        assert "Call fleet.init(is_collective=True)" in message


def test_localsgd_averages_batch_norms_statistics_with_the_parameters(job):
    first, second = job.of["local_sgd_with_batch_norm"]
    assert not np.array_equal(first[0], second[0])
    np.testing.assert_allclose(
        (first[0] + second[0]) / 2, job.alone["local_sgd_with_batch_norm"][0], atol=1e-6
    )
    assert first[1].tobytes() == second[1].tobytes() != first[0].tobytes()


def test_dgc_clips_at_fleets_limit(job):
    for norms in job.of["dgc_with_clipping"]:
        assert norms == pytest.approx([2**0.5, 1], rel=1e-4)


def test_a_model_fits_evaluates_predicts_saves_and_loads_as_one_process_does(job):
    expected, _ = job.alone["trains_a_model"]
    first, first_bias, second, second_bias = expected["weights"].values()
    scores = np.maximum(Rows(29).x @ first + first_bias, 0) @ second + second_bias
    for found, _ in job.of["trains_a_model"]:
        assert found["size"] == 2
        for logs, wanted in zip(found["evaluated"], expected["evaluated"], strict=True):
            assert logs["acc"] == wanted["acc"]
            assert logs["loss"] == pytest.approx(wanted["loss"], rel=1e-4)
        assert list(map(len, found["scores"])) == [6, 6, 6, 6, 5]
        np.testing.assert_allclose(np.concatenate(found["scores"]), scores, atol=1e-5)
        assert bits(found["loaded"]) == bits(found["weights"])
        for name in ("weights", "resumed"):
            assert error(found[name], expected[name]) <= 1e-5
    assert_identical([found["resumed"] for found, _ in job.of["trains_a_model"]])


def test_a_models_ranks_end_identical_in_their_statistics_too(job):
    assert_identical([with_batch_norm for _, with_batch_norm in job.of["trains_a_model"]])


def test_predict_returns_one_processs_batches_whatever_their_shapes(job):
    for outputs in job.of["predicts_for_each_token"]:
        np.testing.assert_equal(list(outputs), [Sentences()[row] for row in range(7)])
