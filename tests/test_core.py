"""Builds the C++ tests in tests/core under sanitizers, and runs each."""

import platform
import re
import subprocess

import pytest
from harness import ROOT, TESTS, free_ports

pytestmark = pytest.mark.xdist_group("core")

NAMES = [
    name
    for source in sorted(TESTS.glob("core/*_test.cc"))
    for name in re.findall(r"^TEST\((\w+)\)", source.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module", params=["address,undefined", "thread"])
def program(request):
    build = ROOT / "build" / f"core-{request.param.partition(',')[0]}"
    flags = f"-DCMAKE_CXX_FLAGS=-O0 -fsanitize={request.param} -fno-sanitize-recover=all"
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", build, "-GNinja", "-DPDC_TESTS=ON", flags], check=True
    )
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "core_tests"


@pytest.mark.parametrize("name", NAMES)
def test_core(program, name):
    # The sanitizers of g++ 12 cannot start under the address randomisation of recent kernels.
    command = ["setarch", platform.machine(), "-R", program, name, str(free_ports())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
