"""backend="paddle" beyond its arithmetic, which test_rewriters.py checks on the CPU."""

from unittest import mock

import pytest
from harness import run
from training import ON_PAPER, Training, assert_identical
from workers import devices

from paddle_collective.ops import paddle_devices
from paddle_collective.transpiler import LocalSGD, TranspileError
from paddle_collective.transpiler.ir import adapter_for
from paddle_collective.transpiler.ir.writer import RING
from paddle_collective.transpiler.verifier import verify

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
    collectives[which].on_our_ring = False
    with pytest.raises(TranspileError, match="would drift apart"):
        verify(graph, plan._decisions.local, plan._decisions.meeting)


@pytest.mark.parametrize(
    ("device", "library"), [("gpu:3", "nccl"), ("xpu:3", "bkcl"), ("npu:3", "xccl")]
)
def test_on_pir_auto_makes_the_devices_communicator_once(monkeypatch, device, library):
    core = mock.Mock()
    monkeypatch.setattr(paddle_devices, "core", core)
    monkeypatch.setattr(paddle_devices, "_stores", {})
    with devices.on(device):
        first = Training().transpile(devices.JOB, timeout=7.5)
        Training().transpile(devices.JOB, rewriter=LocalSGD)
        with pytest.raises(TranspileError, match="in a job with other endpoints"):
            Training().transpile(ON_PAPER)
    store = core.TCPStore.return_value
    core.TCPStore.assert_called_once_with("127.0.0.2", 6170, False, 3, 8)
    create = getattr(mock.call, f"create_{library}_comm_context")
    assert core.CommContextManager.mock_calls == (
        [create(store, str(RING), mock.ANY, 1, 3, "")]
        if library == "xccl"
        else [mock.call.set_device_id(3), create(store, str(RING), 1, 3, "")]
    )
    assert f"paddle, on {library}" in first.plan.explain()
    started = op_types(first.startup)
    assert ("all_reduce" if library == "xccl" else "broadcast") in started
    assert not [name for name in started + op_types(first.main) if name.startswith("pdc_")]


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
        step = all_gather if "trans_mode" in options else all_reduce
        for ops, expected in ((main, step), (again, broadcast), (average, all_reduce)):
            assert {name for name, attributes in ops if "ring_id" in attributes} == {expected}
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
