"""Legacy programs, on Paddle 2.6.2 and on 3.x. test_rewriters.py has their arithmetic."""

import models
import numpy as np
import pytest
from harness import scenarios_of
from training import STEPS, assert_identical, bits, error


def on(*flavours):
    marked = (pytest.param(name, marks=pytest.mark.xdist_group("legacy")) for name in flavours)
    return pytest.mark.parametrize("job", list(marked), indirect=True)


ON_BOTH, ON_2_6 = on("2.6", "legacy"), on("2.6")


@pytest.fixture(scope="module")
def job_on_2_6(tmp_path_factory):
    return scenarios_of(tmp_path_factory.mktemp("job"), "legacy", paddle="2.6")


@pytest.fixture(scope="module")
def job_on_3(tmp_path_factory):
    return scenarios_of(tmp_path_factory.mktemp("job"), "legacy", paddle="legacy")


@pytest.fixture
def job(request):
    return request.getfixturevalue("job_on_2_6" if request.param == "2.6" else "job_on_3")


@ON_BOTH
def test_both_rewriters_match_paddles_own_classes(job):
    for rank in job.of["matches_paddles_classes"]:
        (gradients, _), (parameters, _) = rank
        assert error(gradients, parameters) > 1e-7, "the two differ in their rounding"
        for ours, paddles in rank:
            assert error(ours, paddles) <= 1e-6


@ON_BOTH
def test_sparse_embeddings_under_lazy_adam_equal_one_process(job):
    for runs in zip(*job.of["sparse_embeddings"], strict=True):
        for difference, (moved, moved_alone), _ in runs:
            assert difference <= 1e-10
            assert moved == moved_alone == [row**3 for row in range(20)]
        assert_identical([sample for *_, sample in runs])


@ON_BOTH
def test_a_sparse_gradient_is_read_rightly_also_where_it_is_not_sent(job):
    for errors, refusal in job.of["sparse_gradients_that_paddle_misreads"]:
        assert max(errors.values()) <= 1e-6, errors
        assert "sparse=False" in refusal


@ON_BOTH
def test_a_sparse_embedding_under_plain_adam_equals_one_process(job):
    (found, expected), (other, _) = job.of["sparse_under_plain_adam"]
    assert error(found, expected) <= 1e-10
    assert_identical([found, other])


@ON_BOTH
def test_sparse_gradients_stay_sparse_on_the_wire(job):
    for sent, explanation in job.of["sparse_on_the_wire"]:
        # Each of the two tables has 1,600,000 bytes.
        assert 500 < sent < 10_000
        assert "only the rows that were used of embedding_" in explanation


@ON_BOTH
def test_what_cannot_send_rows_is_refused(job):
    for message in job.of["sparse_refusals"][0]:
        assert "the gradient of `embedding_" in message
        assert "is sparse" in message


@ON_BOTH
def test_rank_0_alone_runs_a_later_program_and_a_clone_for_test(job):
    runs = job.of["evaluates_on_rank_0"][0]
    assert len(runs) == 4
    for (later, clone), before, after in runs:
        assert later == clone > 0
        assert_identical([before, after])


@ON_BOTH
def test_a_file_of_the_single_process_script_loads(job):
    for found, expected in job.of["loads_a_file_of_one_process"]:
        assert error(found, expected) <= 1e-10


@ON_BOTH
def test_every_run_of_the_startup_program_gives_all_ranks_rank_0s_values(job):
    first, second = job.of["startup_runs_at_any_time"]
    assert bits(first[0]) != bits(second[0])
    assert_identical([first[0], *first[2], *second[2]])
    assert_identical([first[3], second[3]])


@ON_BOTH
def test_a_step_before_the_startup_program_says_so(job):
    for _, message, *_ in job.of["startup_runs_at_any_time"]:
        assert "startup program has not run in this scope since transpile()" in message


@ON_BOTH
def test_a_compiled_program_trains(job):
    (found, expected), (other, _) = job.of["trains_a_compiled_program"]
    assert error(found, expected) <= 1e-10
    assert_identical([found, other])


@ON_BOTH
def test_nothing_of_ours_is_saved(job):
    ops, files = job.of["saves_for_inference"][0]
    assert "relu" in ops
    assert "linear_0.w_0" in files
    assert not [name for name in ops + files if name.startswith(("pdc_", "paddle_collective"))]


@ON_2_6
def test_models_and_optimizers_match_one_process_on_the_whole_batch(job):
    first, second = job.of["whole_batch"]
    errors = first | second
    assert len(errors) > 30
    allowed = {case: 1e-5 if "float32" in case else 1e-10 for case in errors}
    assert not {case: found for case, found in errors.items() if not found <= allowed[case]}


@ON_2_6
def test_aucs_counters_stay_local_through_synchronize(job):
    # Each rank counts its own positives.
    labels = [models.batch(step)["y"] % 2 for step in range(STEPS)]
    own = [sum(np.split(each, 2)[rank].sum() for each in labels) for rank in range(2)]
    assert own[0] != own[1]
    assert job.of["counts_auc_locally"] == [[count, count] for count in own]


@ON_2_6
def test_the_mean_does_not_show_in_a_tensor_that_shares_the_gradients_memory(job):
    rows = models.batch(0)["x"]
    results = job.of["shares_no_mean_through_memory"]
    for share, (own, mean) in zip(np.split(rows, 2), results, strict=True):
        np.testing.assert_allclose(own, share.mean(axis=0), atol=1e-6)
        np.testing.assert_allclose(mean, rows.mean(axis=0), atol=1e-6)


@ON_2_6
def test_both_programs_of_a_gan_train(job):
    for found, expected in job.of["trains_two_programs"]:
        assert error(found, expected) <= 1e-5


@ON_2_6
def test_train_from_dataset_trains_with_one_thread_and_points_to_replicas_with_two(job):
    for message, (found, expected) in job.of["trains_from_a_dataset"]:
        assert "Replicas" in message
        assert error(found, expected) <= 1e-5
