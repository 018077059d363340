"""Builds the C++ tests in tests/core and tests/cuda under sanitizers, and runs each."""

import functools
import os
import platform
import subprocess

import pytest
from gpu_runner import names_in
from harness import ROOT, TESTS, free_ports

SANITIZERS = [
    pytest.param(each, marks=pytest.mark.xdist_group(each))
    for each in ("address,undefined", "thread")
]
IN_DEPTH = ("membership_test.cc", "elastic_job_test.cc", "hosts_test.cc")
CUDA = [name for name in names_in(TESTS.glob("cuda/**/*_test.cc")) if "nccl_itself" not in name]


@functools.cache
def built(target, sanitizers):
    """With none, it is optimised."""
    build = ROOT / "build" / f"core-{(sanitizers or 'optimised').partition(',')[0]}"
    # -Og compiles faster than -O0 here, and so does a compiler that tidies its memory less often.
    checked = (
        f"-Og -fsanitize={sanitizers} -fno-sanitize-recover=all --param=ggc-min-heapsize=1500000"
    )
    flags = f"-DCMAKE_CXX_FLAGS={checked if sanitizers else '-O2'}"
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", build, "-GNinja", "-DPDC_TESTS=ON", flags], check=True
    )
    subprocess.run(["cmake", "--build", build, "--target", target], check=True)
    return build / target


def check(program, name, folder, seconds=300):
    # The sanitizers of g++ 12 cannot start under the address randomisation of recent kernels.
    command = ["setarch", platform.machine(), "-R", program, name, str(free_ports())]
    env = os.environ | {"TMPDIR": str(folder)}
    done = subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=seconds, check=False
    )
    assert done.returncode == 0, done.stderr[:3000] + done.stderr[-3000:]


@pytest.mark.parametrize("name", names_in(TESTS.glob("core/*_test.cc")))
@pytest.mark.parametrize("sanitizers", SANITIZERS)
def test_core(sanitizers, name, tmp_path):
    check(built("core_tests", sanitizers), name, tmp_path)


@pytest.mark.parametrize("name", CUDA)
@pytest.mark.parametrize("sanitizers", SANITIZERS)
def test_cuda_on_the_simulator(sanitizers, name, tmp_path):
    check(built("cuda_tests", sanitizers), name, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.xdist_group("optimised")
@pytest.mark.parametrize("name", names_in(TESTS / "core" / each for each in IN_DEPTH))
def test_in_depth(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PDC_FULL_TEST", "1")
    check(built("core_tests", None), name, tmp_path, 3000)
