"""What transpile() accepts, refuses and reports. No second process is needed."""

import os
import subprocess
import sys

import models
import paddle
import pytest
from jobs.grad_all_reduce import scenarios_ranks as scenarios
from paddle import nn
from plans import refusal, x
from training import ON_PAPER, Training

from paddle_collective.transpiler import (
    Collective,
    GradAllReduce,
    TranspileError,
    broadcast_parameters,
)


def test_paddles_signature_and_attributes_are_kept():
    training = Training()
    before = training.text()
    rewriter = GradAllReduce(3)
    endpoints = ["127.0.0.1:6170", "127.0.0.1:6171", "127.0.0.2:6170"]
    plan = rewriter.transpile(training.startup, training.main, 1, endpoints, endpoints[1], False)
    assert (rewriter.nrings, rewriter.nranks, rewriter.rank) == (3, 3, 1)
    assert (rewriter.endpoints, rewriter.current_endpoint) == (endpoints, endpoints[1])
    assert rewriter.other_endpoints == [endpoints[0], endpoints[2]]
    assert rewriter.mode == "grad_allreduce"
    assert rewriter.main_program is plan.main_program is training.main
    assert rewriter.startup_program is plan.startup_program is training.startup
    assert (str(training.startup._origin_program), str(training.main._origin_program)) == before
    assert (plan.rank, plan.size) == (1, 3)


def test_512_ranks_are_planned_without_a_socket():
    def sockets():
        return sum(
            "socket" in os.path.realpath(f"/proc/self/fd/{fd}")
            for fd in os.listdir("/proc/self/fd")
        )

    before = sockets()
    endpoints = [f"127.0.0.{1 + rank // 8}:{6170 + rank % 8}" for rank in range(512)]
    plan = Training().transpile({"rank": 300, "endpoints": endpoints}).plan
    assert "on 512 ranks" in plan.explain()
    assert "shm in each of 64 hosts" in plan.explain()
    assert sockets() == before


def test_explain_shows_the_buckets_and_what_stays_local():
    text = Training("batch_norm").transpile(ON_PAPER, bucket_bytes=260).plan.explain()
    assert "average 8 gradients" in text
    assert "linear_0.b_0, linear_0.w_0\n" in text
    assert "stays local  batch_norm2d_0.w_1, batch_norm2d_0.w_2 (running statistics)" in text


@pytest.mark.parametrize(("limit", "first"), [(340, 2), (341, 3)])
def test_a_bucket_closes_when_it_reaches_the_limit(limit, first):
    # The last layer's bias and weight have 20 and 320 bytes.
    order = tuple(f"linear_{layer}.{kind}_0" for layer in (2, 1, 0) for kind in "bw")
    buckets = Training().transpile(ON_PAPER, bucket_bytes=limit).plan.buckets
    assert buckets[0] == order[:first]
    assert sum(buckets, ()) == order


def test_each_bucket_starts_before_the_backward_pass_goes_on():
    main = Training().transpile(ON_PAPER, bucket_bytes=300).main
    names = [op.name().split(".")[1] for op in main.global_block().ops]
    order = [name for name in names if name.startswith(("pdc_", "matmul_grad"))]
    layer = ["matmul_grad", "pdc_all_reduce_start_"]
    waits = ["pdc_all_reduce_wait_"] * 3
    fenced = [*layer, "pdc_fence_"]
    begin = "pdc_begin_step_", "pdc_weigh_"
    assert order == [*begin, *fenced, *fenced, *layer, *waits, "pdc_end_step_"]


def test_the_fingerprint_covers_the_plan_and_nothing_else():
    def fingerprint(model="mlp", dtype="float32", where=ON_PAPER, **options):
        return Training(model, dtype=dtype).transpile(where, **options).plan.fingerprint

    assert fingerprint() == fingerprint(timeout=5) == fingerprint(where={**ON_PAPER, "rank": 1})
    others = [fingerprint(lambda: models.mlp(33)), fingerprint(dtype="float64")]
    others += [
        fingerprint(bucket_bytes=9),
        fingerprint(accumulate_steps=2),
        fingerprint(backend="gloo"),
    ]
    assert len({fingerprint(), *others}) == 6


def test_transpile_before_minimize_is_refused():
    assert "call optimizer.minimize(loss) before transpile()" in refusal(Training(optimizer=None))


@pytest.mark.parametrize("where", [ON_PAPER, {"endpoints": "127.0.0.1:6170"}])
def test_transpile_twice_is_refused(where):
    assert "already been transpiled" in refusal(Training().transpile(where), where)


def test_a_clone_of_a_transpiled_program_is_refused():
    training = Training().transpile(ON_PAPER)
    training.main = training.main.clone()
    assert "already been transpiled" in refusal(training)


def test_no_arguments_and_no_launcher_shows_the_launch_command():
    assert "fleetrun --host 127.0.0.1 --nproc_per_node 2" in refusal(Training(), {})


def test_a_startup_program_that_belongs_to_another_model_is_refused():
    with pytest.raises(TranspileError, match="Pass the one that you will run as startup_program"):
        GradAllReduce().transpile(main_program=Training().main, **ON_PAPER)


def test_what_is_no_program_is_refused():
    with pytest.raises(TranspileError, match="main_program must be a paddle"):
        GradAllReduce().transpile(None, Training().loss, **ON_PAPER)
    with pytest.raises(TranspileError, match="a legacy program and the other a PIR one"):
        GradAllReduce().transpile(None, paddle.base.framework.Program(), **ON_PAPER)


def test_paddles_hooks_and_the_bare_base_class_are_refused():
    class Old(GradAllReduce):
        def _transpile_main_program(self):
            pass

    training = Training()
    for rewriter, text in (
        (Old(), "_transpile_main_program"),
        (Collective(1), "Use GradAllReduce"),
    ):
        with pytest.raises(TranspileError, match=text):
            rewriter.transpile(training.startup, training.main, **ON_PAPER)


@pytest.mark.parametrize(
    "option",
    [
        *({"nrings": value} for value in (0, 1.5, None, True)),
        *({"timeout": value} for value in (0, -1, "soon", float("nan"), float("inf"))),
        {"bucket_bytes": 0},
        {"accumulate_steps": 0},
        {"backend": "mpi"},
        {"compression": "fp8"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(TranspileError, match=next(iter(option))):
        GradAllReduce(**option)


def test_the_environment_gives_the_defaults(monkeypatch):
    monkeypatch.setenv("PADDLE_COLLECTIVE_BACKEND", " Gloo")
    monkeypatch.setenv("PADDLE_COLLECTIVE_TIMEOUT", "7.5")
    assert (GradAllReduce().backend, GradAllReduce().timeout) == ("gloo", 7.5)
    assert GradAllReduce(backend="shm").backend == "shm"
    monkeypatch.setenv("PADDLE_COLLECTIVE_TIMEOUT", "10m")
    with pytest.raises(TranspileError, match="PADDLE_COLLECTIVE_TIMEOUT"):
        GradAllReduce()


def test_shm_across_hosts_is_refused():
    where = {"rank": 0, "endpoints": "127.0.0.1:6170,127.0.0.2:6170"}
    assert "needs all ranks on one host" in refusal(Training(), where, backend="shm")


def test_a_root_outside_the_job_is_refused():
    with pytest.raises(ValueError, match="root must be a whole number from 0 to 1"):
        broadcast_parameters(Training().transpile(ON_PAPER).plan, root=2)


@pytest.mark.parametrize("model", ["mlp", "lstm", "transformer", "cond", "odd_parameters"])
@pytest.mark.parametrize("part", [slice(None), 1], ids=["whole", "pairs"])
def test_params_grads_gives_the_program_that_the_finder_gives(model, part):
    found, given = Training(model, "everything"), Training(model, "everything")
    found.transpile(ON_PAPER)
    given.transpile(ON_PAPER, params_grads=given.minimized[part])
    assert sorted(*given.plan.buckets) == sorted(*found.plan.buckets)
    assert given.main.num_ops() == found.main.num_ops()


def test_params_grads_is_the_way_out_where_the_finder_gives_up():
    training = Training(lambda: nn.Linear(8, 8)(nn.Linear(8, 8)(x())).mean(), None)
    with training.building():
        pairs = paddle.static.append_backward(training.loss)
        weights = [pair for pair in pairs if len(pair[0].shape) == 2]
        mixed = [(parameter, weights[0][1] * weights[1][1]) for parameter, _ in weights]
        paddle.optimizer.SGD(0.1).apply_gradients(mixed)
    message = refusal(training)
    assert "cannot tell which value is the gradient of `linear_" in message
    assert "params_grads=" in message
    assert len(training.transpile(ON_PAPER, params_grads=weights).plan.buckets[0]) == 2


def test_wrong_params_grads_are_refused():
    training = Training()
    pairs = training.minimized[1]
    assert "would drift apart" in refusal(training, params_grads=pairs[1:])
    assert "not a clone" in refusal(training, params_grads=Training().minimized)
    assert "own shape" in refusal(training, params_grads=[(pairs[0][0], pairs[1][1])])
    for nonsense in ([], "pairs", 3, [pairs[0][0]]):
        assert "what minimize() returns" in refusal(training, params_grads=nonsense)


def test_accumulation_is_refused_where_it_would_be_wrong():
    assert "is_distributed" in refusal(Training(scenarios.with_own_table), accumulate_steps=2)
    assert "program of its own" in refusal(
        Training(scenarios.two_optimizers, None), accumulate_steps=2
    )


def test_the_users_own_ops_still_go_to_the_end_of_their_program():
    training = Training()
    with training.building():
        training.transpile(ON_PAPER)
        paddle.tanh(training.loss)
    assert training.main.global_block().ops[-1].name() == "pd_op.tanh"
    assert not hasattr(sys, "tracebacklimit")


def test_ops_does_not_import_the_transpiler():
    script = "import sys; from paddle_collective.ops import loader, settings; print(*sys.modules)"
    assert "transpiler" not in subprocess.check_output([sys.executable, "-c", script], text=True)
