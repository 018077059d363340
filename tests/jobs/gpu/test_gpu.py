"""The nccl backend under Paddle, as far as that goes without a GPU. test_core.py has the rest."""

import functools
import re
import shutil
import signal
import subprocess
import time
from unittest import mock

import paddle
import pytest
from harness import PADDLES, ROOT, Job, fleetrun, job_marks, run, scenarios_of
from jobs.gpu.gpu_ranks import ABORTS, CASES
from jobs.grad_all_reduce import devices_ranks as devices
from training import ON_PAPER, Training, assert_identical, error

from paddle_collective.ops import Communicator, gpu
from paddle_collective.ops.loader import BuildError
from paddle_collective.transpiler import (
    LocalSGD,
    MultiThread,
    OneBitAdam,
    ShardedOptimizer,
    TranspileError,
    static,
)

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
PIR = pytest.param("pir", marks=job_marks("gpu", False))
OLD = pytest.param("2.6", marks=job_marks("gpu-2.6", True))


@pytest.fixture(scope="module")
def jobs_on(tmp_path_factory):
    @functools.cache
    def job(flavour):
        folder = tmp_path_factory.mktemp("job")
        return scenarios_of(folder, "gpu", paddle=flavour, env={"TMPDIR": str(folder)}).of

    return job


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("flavour", [PIR, OLD])
def test_a_run_that_moves_between_cpu_and_gpu_ends_as_one_on_the_cpu(jobs_on, flavour, name):
    ranks = [rank[name] for rank in jobs_on(flavour)["handovers"]]
    for expected, found, explanation in ranks:
        assert "nccl" in explanation
        # These two add up products in another order.
        assert error(found, expected) <= (1e-5 if name in ("powersgd", "sharded") else 0)
    if "local" not in name:
        assert_identical([found for _, found, _ in ranks])


@pytest.mark.parametrize("flavour", [PIR, OLD])
def test_drift_is_found_and_mended(jobs_on, flavour):
    drifts, ends = zip(*jobs_on(flavour)["drift_and_its_remedy"], strict=True)
    assert all("have drifted apart" in each for each in drifts)
    assert_identical(ends)


@pytest.mark.parametrize("flavour", [OLD])
def test_loss_scaling_gives_the_cpus_bits_and_sparse_gradients_are_refused(jobs_on, flavour):
    for (sharded, frozen), refusal in jobs_on(flavour)["loss_scaling_and_sparse"]:
        assert_identical(sharded)
        assert_identical(frozen)
        assert "adds up its rows in no fixed order" in refusal


@pytest.mark.parametrize("flavour", [PIR, OLD])
def test_a_shard_takes_no_state_from_paddles_own_files(jobs_on, flavour):
    for whole, stub in jobs_on(flavour)["files_of_paddles_own"]:
        assert "takes state only from load_checkpoint" in whole
        assert "or on a GPU, and has none of them" in stub


@pytest.mark.parametrize(
    ("flavour", "aborts"),
    [
        pytest.param("pir", ABORTS[::2], marks=PIR.marks),
        pytest.param("2.6", ABORTS, marks=OLD.marks),
    ],
)
def test_a_step_in_which_nccl_is_aborted_raises_and_spoils_no_parameter(tmp_path, flavour, aborts):
    options = {"paddle": flavour, "env": {"TMPDIR": str(tmp_path)}, "aborts": aborts}
    for rank in run(tmp_path, "gpu.abort_in_a_step", **options):
        for abort, (errors, before, after, unharmed) in zip(aborts, rank, strict=True):
            assert all("the network failed for rank 1" in str(each) for each in errors), abort
            for name, values in after.items():
                assert ((values == before[name]) | (values == unharmed[name])).all(), abort


@pytest.mark.xdist_group("gpu")
def test_a_killed_rank_is_named_within_5_seconds(tmp_path):
    with Job(tmp_path, "gpu.train_for_ever", (1, 1), env={"TMPDIR": str(tmp_path)}) as job:
        job.await_log(1, "training")
        job.processes[1].send_signal(signal.SIGKILL)
        killed = time.monotonic()
        job.await_log(0, f"{job.name(1)} died while rank 0 waited for it")
        assert time.monotonic() - killed < 5
        assert job.exit_code(0) == 1


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "load_gpu_ops", mock.Mock())
    with devices.on("gpu:0"):
        yield gpu.load_gpu_ops


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "int8"},
        {"rewriter": LocalSGD, "compression": "fp16"},
        {"rewriter": OneBitAdam, "freeze_step": 5},
        {"rewriter": ShardedOptimizer},
        {"rewriter": MultiThread, "threads": 2},
        {"backend": " NCCL "},
    ],
    ids=str,
)
def test_auto_takes_our_ops_for_what_paddles_cannot_do(on_a_gpu, options):
    assert "nccl" in Training("plain", "adam").transpile(ON_PAPER, **options).plan.explain()
    on_a_gpu.assert_called()


def test_other_devices_have_only_paddles_ops():
    with devices.on("xpu:0"), pytest.raises(TranspileError, match="uses Paddle's collective ops"):
        Training().transpile(ON_PAPER, compression="int8")


def test_what_needs_the_cpu_is_refused(on_a_gpu, monkeypatch):
    with pytest.raises(TranspileError, match="offload_dir serves only the CPU"):
        Training().transpile(ON_PAPER, rewriter=ShardedOptimizer, offload_dir="swap")
    with pytest.raises(ValueError, match="serves only programs"):
        Communicator(**ON_PAPER, backend="nccl")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", ON_PAPER["endpoints"])
    training = Training()
    with training.building():
        static.all_reduce(training.loss.detach())
    with pytest.raises(TranspileError, match="runs only on the CPU"):
        training.transpile(backend="nccl")


def test_nccl_is_refused_without_a_gpu_or_nvcc_and_nothing_changes(tmp_path, monkeypatch):
    training = Training()
    before = training.text()
    with pytest.raises(TranspileError, match="needs an NVIDIA GPU, but Paddle's device is 'cpu'"):
        training.transpile(ON_PAPER, backend="nccl")
    monkeypatch.setenv("PADDLE_COLLECTIVE_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDACXX", str(tmp_path / "nvcc"))
    with devices.on("gpu:0"), pytest.raises(BuildError, match="Install the CUDA toolkit"):
        training.transpile(ON_PAPER, backend="nccl")
    monkeypatch.setenv("PADDLE_COLLECTIVE_CUDA_ARCHS", "hopper")
    with devices.on("gpu:0"), pytest.raises(BuildError, match='must be like "80,90"'):
        training.transpile(ON_PAPER, backend="nccl")
    assert training.text() == before


def test_each_thread_gets_a_gpu_of_its_own():
    with mock.patch.object(paddle.static, "cuda_places", return_value=["first", "second"]):
        assert [gpu.place_of(thread, 2) for thread in range(2)] == ["first", "second"]
        with pytest.raises(RuntimeError, match="each of 3 threads needs a GPU of its own"):
            gpu.place_of(0, 3)


@needs_nvcc
def test_nvcc_builds_and_links_everything_for_sm_80_and_sm_90(monkeypatch):
    monkeypatch.setenv("PADDLE_COLLECTIVE_CUDA_ARCHS", "sm_80; 9.0")
    library = gpu.build_gpu_ops()
    assert set(re.findall(rb"-arch (sm_\d+)", library.read_bytes())) == {b"sm_80", b"sm_90"}
    with pytest.raises(BuildError, match="Install paddlepaddle-gpu"):
        gpu.load_gpu_ops()


@needs_nvcc
@pytest.mark.exhaustive
def test_nvcc_builds_the_programs_for_a_machine_with_a_gpu():
    core = gpu.SOURCES.with_name("libpaddle_collective_core.so")
    command = ["make", "gpu-programs", "CUDA_TARGETS=-arch=sm_90", f"CORE={core}"]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.mark.gpu_wheel
def test_the_gpu_wheel_registers_the_gpu_ops_and_trains_the_demo_on_the_cpu(tmp_path):
    script = tmp_path / "demo.py"
    script.write_text(
        "import runpy, sys\n"
        "from paddle_collective.ops.gpu import load_gpu_ops\n"
        "load_gpu_ops()\n"
        f"sys.path.insert(0, {str(ROOT / 'examples')!r})\n"
        "runpy.run_module('digits', run_name='__main__')\n"
    )
    logs = fleetrun(2, tmp_path, script, python=PADDLES["gpu"][0])
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", logs[0])[1]) >= 95


@pytest.mark.gpu_wheel
def test_our_declarations_agree_with_nvidias_headers_and_libraries(tmp_path):
    [wheels] = PADDLES["gpu"][0].parents[1].glob("lib/*/site-packages/nvidia")
    program = tmp_path / "declarations"
    includes = (f"-isystem={wheels / name / 'include'}" for name in ("nccl", "cublas"))
    source = ROOT / "tests/cuda/outside/declarations.cu"
    subprocess.run(
        ["nvcc", "-std=c++17", f"-I{ROOT / 'csrc'}", *includes, source, "-o", program], check=True
    )
    libraries = wheels / "nccl/lib/libnccl.so.2", wheels / "cublas/lib/libcublas.so.12"
    subprocess.run([program, *libraries], check=True)
