"""backend="paddle" beyond its arithmetic, which test_rewriters.py checks on the CPU."""

from pathlib import Path

import pytest
from harness import Job, run
from jobs.grad_all_reduce import devices_ranks as devices
from training import ON_PAPER, Training, assert_identical, error

from paddle_collective.transpiler import TranspileError
from paddle_collective.transpiler.ir import adapter_for
from paddle_collective.transpiler.ir.writer import RING
from paddle_collective.transpiler.rewrite.verifier import verify

ENDPOINTS = devices.JOB["endpoints"].split(",")


def op_types(program):
    return [each.type for op in adapter_for(program).read(program).ops for each in op.walk()]


@pytest.mark.parametrize("options", devices.REWRITERS, ids=str)
def test_a_step_has_paddles_collectives_and_no_op_of_ours(options):
    training = Training().transpile(ON_PAPER, backend="paddle", **options)
    types = op_types(training.main)
    assert "coalesce_tensor" in types
    assert ("all_gather" if "trans_mode" in options else "all_reduce") in types
    assert not [name for name in types if name.startswith("pdc_")]
    assert "paddle, on gloo" in training.plan.explain()
    training.main = training.main.clone()
    with pytest.raises(TranspileError, match="already been transpiled"):
        training.transpile(ON_PAPER)


@pytest.mark.parametrize("options", devices.REWRITERS, ids=str)
@pytest.mark.parametrize("which", [0, -1])
def test_the_verifier_refuses_a_collective_on_another_ring(options, which):
    plan = Training().transpile(ON_PAPER, backend="paddle", **options).plan
    graph = adapter_for(plan.main_program).read(plan.main_program)
    collectives = [each for op in graph.ops for each in op.walk() if each.on_our_ring]
    del collectives[0]  # that of the counts, without which the replicas still agree
    collectives[which].on_our_ring = False
    with pytest.raises(TranspileError, match="would drift apart"):
        verify(graph, plan.spec.state)


def assert_plans_were_compared(found: dict) -> None:
    assert "the ranks' plans differ: where rank 0 has" in found["odd plan"]
    assert found["is unchanged"]


@pytest.mark.parametrize(
    ("device", "library"), [("gpu:3", "nccl"), ("xpu:3", "bkcl"), ("npu:3", "xccl")]
)
def test_on_pir_the_devices_ring_is_made_once_and_leaves_the_endpoints_free(
    tmp_path: Path, device: str, library: str
) -> None:
    ranks = run(tmp_path, "devices.pir_job", patience=90, device=device)[::-1]
    for rank, found in enumerate(ranks):
        assert_plans_were_compared(found)
        assert "in a job with other endpoints" in found["other job"]
        made = (f"create_{library}_comm_context", str(RING), rank, 2, "")
        assert found["calls"] == [made, *[("set_device_id", 3)] * (library != "xccl")]
        assert f"paddle, on {library}" in found["backend"]
        assert ("pd_op.all_reduce" if library == "xccl" else "pd_op.broadcast") in found["ops"]
        assert not [name for name in found["ops"] if "pdc_" in name]
        assert (found["extra"], found["everyone"]) == ({"step": 10}, [0, 1])
    assert_identical([found["parameters"] for found in ranks])
    assert error(ranks[0]["parameters"], Training().start().train().parameters()) < 1e-5


@pytest.mark.parametrize(
    ("paddle", "has_launcher"),
    [("legacy", False), pytest.param("2.6", True, marks=pytest.mark.exhaustive)],
)
def test_a_legacy_program_on_a_device_honours_rank_and_endpoints(
    tmp_path: Path, paddle: str, has_launcher: bool
) -> None:
    job = {"paddle": paddle, "patience": 90, "has_launcher": has_launcher}
    ranks = run(tmp_path, "devices.legacy_job", **job)[::-1]
    for rank, found in enumerate(ranks):
        assert_plans_were_compared(found)
        assert found["member"] == [rank, 2, ranks[0]["member"][2]]
        assert found["through store"] == f"rank {1 - rank}".encode()
        assert found["changed"] == ["PADDLE_MASTER"]


def test_on_a_device_a_missing_rank_is_named(tmp_path: Path) -> None:
    env = {"PADDLE_COLLECTIVE_TIMEOUT": "0.5"}
    with Job(tmp_path, "devices.transpile_on_a_gpu", (1, 1), absent=[1], env=env) as job:
        assert job.exit_code(0) == 1
    assert f"for {job.name(1)} in transpile()" in job.log(0)


def test_a_named_backend_of_ours_is_kept_on_a_device():
    with devices.on("gpu:0"):
        assert "pdc_begin_step" in op_types(Training().transpile(ON_PAPER, backend="shm").main)


def check_legacy_programs(results, library, broadcast, all_reduce, all_gather):
    for options, ((startup, main, again, average), faults) in zip(
        devices.REWRITERS, results, strict=True
    ):
        assert faults == []
        ringed = [(name, attributes) for name, attributes in startup if "ring_id" in attributes]
        (make_id, identity), (init, job), *rest = ringed
        assert (make_id, init) == (f"c_gen_{library}_id", "c_comm_init")
        assert (identity["rank"], identity["endpoint"]) == (1, ENDPOINTS[1])
        assert identity["other_endpoints"] == ENDPOINTS[::2]
        assert (job["rank"], job["nranks"], job["endpoints"]) == (1, 3, ",".join(ENDPOINTS))
        # Four parameters, their velocities, and the rate.
        assert [name for name, _ in rest] == [broadcast] * 9
        step = {all_gather, all_reduce} if "trans_mode" in options else {all_reduce}  # and counts
        for ops, expected in ((main, step), (again, {broadcast}), (average, {all_reduce})):
            assert {name for name, attributes in ops if "ring_id" in attributes} == expected
        for name, attributes in startup + main + again + average:
            assert not name.startswith(("pdc_", "c_sync"))
            assert attributes.get("ring_id", RING) == RING
            assert attributes.get("use_calc_stream", True)


@pytest.mark.parametrize(
    ("paddle", "device", "ops"),
    [
        ("legacy", "npu:0", ("xccl", "all_reduce", "all_reduce", "all_gather")),
        ("2.6", "npu:0", ("xccl", "c_allreduce_sum", "c_allreduce_sum", "all_gather")),
        *(
            pytest.param("gpu", device, ops, marks=pytest.mark.gpu_wheel)
            for device, ops in (
                ("gpu:0", ("nccl", "c_broadcast", "c_allreduce_sum", "all_gather")),
                ("npu:0", ("xccl", "c_allreduce_sum", "c_allreduce_sum", "all_gather")),
            )
        ),
    ],
)
def test_legacy_programs_for_a_device_fit_paddles_op_definitions(tmp_path, paddle, device, ops):
    [results] = run(tmp_path, "devices.legacy_programs", (1,), paddle=paddle, device=device)
    check_legacy_programs(results, *ops)


def test_legacy_programs_for_xpu_have_bkcls_ops(tmp_path):
    [results] = run(tmp_path, "devices.bkcl_programs", (1,), paddle="2.6")
    check_legacy_programs(results, "bkcl", "c_broadcast", "c_allreduce_sum", "c_allgather")


def test_two_programs_on_one_startup_share_the_devices_communicator(tmp_path):
    [types] = run(tmp_path, "devices.two_programs_on_one_startup", (1,), paddle="2.6")
    assert types.count("c_comm_init") == 1


@pytest.mark.gpu_wheel
def test_the_gpu_wheel_trains_on_the_cpu(tmp_path):
    first, second = run(tmp_path, "scenarios.trains_two_programs", paddle="gpu", backend="auto")
    assert_identical([first, second])
