"""Strategies, and what `patch_fleet()` covers. test_fleet_scripts.py has whole scripts."""

import logging
import subprocess
import sys

import numpy as np
import pytest
from harness import clean_env, job_marks, scenarios_of
from jobs.fleet.fleet_ranks import MERGE, STRATEGIES, adam, momentum, strategy_with
from training import Training, assert_identical, error

from paddle_collective.transpiler import TranspileError, distributed_optimizer
from paddle_collective.transpiler.runtime.launch import say_once


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=job_marks(f"fleet {each}", False)) for each in ("pir", "2.6")],
)
def job(request, tmp_path_factory):
    return scenarios_of(tmp_path_factory.mktemp("job"), "fleet", paddle=request.param)


@pytest.fixture
def log(caplog):
    say_once.cache_clear()
    caplog.set_level(logging.WARNING)
    return caplog


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_gives_the_bits_the_plan_and_the_ops_of_its_rewriter(job, name):
    for rank in job.of["strategies"]:
        through_fleet, direct = rank[name]
        assert through_fleet == direct


def test_backward_and_apply_optimize_transpile_as_minimize_does(job):
    for through_fleet, direct in job.of["halves_of_minimize"]:
        assert through_fleet == direct


def test_a_sharded_script_resumes_through_fleets_calls_and_so_does_one_process(job):
    for rank in job.of["saves_under_sharding"]:
        for never_stopped, resumed, alone, names in rank:
            assert_identical([never_stopped, resumed])
            assert error(alone, never_stopped) < 1e-6
            assert not [name for name in names if name.startswith(".")]


def test_a_sharded_save_by_the_first_worker_alone_gives_the_weights_and_no_wrong_resuming(job):
    for rank in job.of["first_worker_saves_under_sharding"]:
        for saved, loaded, messages, hidden in rank:
            assert_identical([saved, loaded])
            assert all(messages) and hidden == 1


def test_the_table_lists_every_field_of_the_strategy(job):
    fates = job.of["fates"][0]
    assert [name for name, fate in fates.items() if fate is None] == []
    assert fates["amp_configs.incr_ratio"] == "carried out"
    assert fates["build_strategy.enable_addto"] == "ignored"
    assert fates["pipeline_configs.micro_batch_size"] == "refused"


def test_paddles_collectives_in_a_program_write_where_paddles_do(job):
    xs = [np.arange(4).reshape(2, 2) + 10 * rank for rank in range(2)]
    for rank, (runs, refusals) in enumerate(job.of["collectives"]):
        sign = -1 if rank else 1
        expected = {
            "sum": sum(xs),
            "max": xs[1],
            "avg": sum(xs) / 2,
            "reduce": sum(xs) if rank else xs[0],
            "broadcast": xs[1],
            "reduce_scatter": sign * sum(xs),
            "scatter": sign * xs[1],
            "all_gather": xs,
            "scalars": [6, 46],
            "alltoall": [sign * x for x in xs],
        }
        for results in runs:
            np.testing.assert_equal(results, expected)
        assert "no send or recv inside a program" in refusals[0]
        assert "from 0 to 1, not 2" in refusals[1]


def test_fleets_helpers_take_in_every_rank(job):
    for rank, results in enumerate(job.of["helpers"]):
        assert "has only workers" in results.pop("server")
        assert results == {
            "sum": [3, 7],
            "min": [0, 4],
            "mixed": 0.5,
            "gather": [7, 8],
            "metrics": [[3, 7], [2, 4], [1, 3]],
            "acc": 3 / 7,
            "own": [1, 4] if rank else [2, 3],
        }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pipeline": True}, "strategy.pipeline = True changes"),
        (
            {"sync_batch_norm": True, "localsgd": True},
            "strategy.sync_batch_norm cannot be combined",
        ),
        ({"hybrid_configs": {"mp_degree": 2}}, "strategy.hybrid_configs.mp_degree = 2"),
        ({"gradient_scale_configs": {"scale_strategy": "sum"}}, "scale the loss instead"),
        ({**MERGE, "gradient_merge_configs": {"avg": False}}, "multiply the loss by k_steps"),
        ({**MERGE, "gradient_merge_configs": {"k_steps": 0}}, "k_steps must be 1 or more, not 0"),
        ({"sharding": True, "sharding_configs": {"pp_degree": 2}}, "sharding_configs.pp_degree"),
        ({"sharding": True, "localsgd": True}, "sharding and strategy.localsgd cannot be combined"),
        ({**MERGE, "localsgd": True}, "localsgd and strategy.gradient_merge cannot be combined"),
        (
            {**MERGE, "sharding": True, "sharding_configs": {"gradient_merge_acc_step": 2}},
            "Set only one of them",
        ),
        ({"dgc": True, "dgc_configs": {"sparsity": [0.9, 0.99]}}, r"not \[0.9, 0.99\]"),
        ({"lamb": True}, "lamb works on paddle.optimizer.Adam, not on Momentum"),
        ({"amp": True}, "strategy.amp needs"),
    ],
)
def test_what_we_do_not_carry_out_is_refused_by_name(fields, message):
    with pytest.raises(TranspileError, match=message):
        distributed_optimizer(momentum(), strategy_with(**fields))


def test_what_cannot_change_the_result_is_logged_and_a_default_is_not(log):
    distributed_optimizer(momentum(), strategy_with(a_sync=True, pipeline=False, qat=False))
    assert "pipeline" not in log.text
    fields = {"use_hierarchical_allreduce": True, "localsgd_configs": {"k_steps": 4}}
    distributed_optimizer(momentum(), strategy_with(**fields, recompute=True))
    assert "use_hierarchical_allreduce, localsgd_configs.k_steps (localsgd is off)" in log.text
    assert "strategy.recompute is ignored" in log.text


def test_the_result_is_the_optimizer_with_a_plan(log):
    inner = adam()
    training = Training("plain", lambda: distributed_optimizer(inner))
    optimizer, (ops, pairs) = training.optimizer, training.minimized
    assert sum("adam" in op.name() for op in ops) == len(pairs) == 4
    assert optimizer.plan.main_program is training.main
    assert optimizer.plan.size == 1
    assert "it trains as one rank" in log.text
    optimizer.note = "kept"
    assert (optimizer._beta1, inner.note) == (0.8, "kept")
    assert not hasattr(optimizer, "get_loss_scaling")


@pytest.mark.parametrize(("first", "second"), [({}, {"localsgd": True}), (MERGE, MERGE)])
def test_a_second_optimizer_that_cannot_join_the_first_is_refused_before_it_adds_an_op(
    first, second
):
    training = Training("plain", lambda: distributed_optimizer(momentum(), strategy_with(**first)))
    before = training.text()
    with training.building(), pytest.raises(TranspileError, match="a program of its own"):
        distributed_optimizer(adam(), strategy_with(**second)).minimize(training.loss)
    assert training.text() == before


LEFT_ALONE = """
import paddle
from paddle.distributed import fleet
before = paddle.distributed.all_reduce.__code__
import paddle_collective.transpiler
assert paddle.distributed.all_reduce.__code__ is before
paddle_collective.transpiler.patch_fleet()

fleet.init(is_collective=True)
model = paddle.nn.Linear(2, 2)
optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(parameters=model.parameters()))
model(paddle.ones([1, 2])).sum().backward()
optimizer.step()
print(type(optimizer).__module__)

paddle.enable_static()
role = fleet.UserDefinedRoleMaker(
    current_id=0, role=fleet.Role.WORKER, worker_num=1, server_endpoints=["127.0.0.1:6170"]
)
fleet.init(role)
print(type(fleet.distributed_optimizer(paddle.optimizer.SGD())).__module__)
"""


def test_importing_patches_nothing_and_dygraph_and_parameter_servers_stay_paddles():
    output = subprocess.check_output([sys.executable, "-c", LEFT_ALONE], env=clean_env(), text=True)
    assert [line.partition(".")[0] for line in output.splitlines()[-2:]] == ["paddle", "paddle"]
