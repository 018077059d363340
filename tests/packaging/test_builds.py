"""Compiling, at install time and on first use, with small sources in place of ours."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import filelock
import nanobind
import pytest
from harness import ROOT

from paddle_collective.ops import gpu, loader
from paddle_collective.tools.checks import installation, probe

DAMAGES = {
    "empty": lambda whole: b"",
    "cut in half": lambda whole: whole[: len(whole) // 2],
    "a byte short": lambda whole: whole[:-1],
    "a byte more": lambda whole: whole + b"\0",
    "a page of zeros": lambda whole: whole[:4096] + bytes(4096) + whole[8192:],
    "one bit": lambda whole: whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:],
}
UNUSED_VARIABLE = "void warns() { int unused; }\n"
UNUSED_PARAMETER = "void warns(int unused) {}\n"  # only -Wextra finds it
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_COLLECTIVE_CACHE", str(tmp_path / "cache"))
    source = tmp_path / "small.cc"
    source.write_text('extern "C" int answer() { return 42; }')
    return loader.Recipe("small", ["c++"], ["-shared", "-fPIC", str(source)], "Install one", "")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_library_is_built_again_by_one_of_the_ranks(recipe, damage, capsys):
    library = loader.build(recipe)
    library.write_bytes(DAMAGES[damage](library.read_bytes()))
    with ThreadPoolExecutor() as ranks:
        assert set(ranks.map(loader.build, [recipe] * 3)) == {library}
    assert capsys.readouterr().err.count(f"{library} is damaged") == 1
    assert ctypes.CDLL(str(library)).answer() == 42


def test_a_crash_before_the_rename_leaves_nothing_that_is_loaded_or_in_the_way(recipe):
    script = (
        "import os, pathlib; from paddle_collective.ops import loader\n"
        "pathlib.Path.replace = lambda *_: os._exit(9)\n"
        f"loader.cached_path = lambda _: pathlib.Path({str(loader.cached_path(recipe))!r})\n"
        f"loader.build(loader.{recipe!r})"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 9
    assert not loader.cached_path(recipe).exists()
    assert ctypes.CDLL(str(loader.build(recipe))).answer() == 42


def test_the_compiler_of_an_earlier_attempt_cannot_write_into_the_library(recipe, tmp_path):
    # It notes its output, and after the first time also spoils the output that it noted before.
    script = f"""for output; do :; done; note={tmp_path}/note
        test -e $note || {{ echo $output >$note; exit 1; }}
        c++ "$@" && {{ echo late >$(cat $note); exit 0; }}"""
    recipe = recipe._replace(compiler=["sh", "-c", script, "sh"])
    with pytest.raises(loader.BuildError, match="could not compile"):
        loader.build(recipe)
    assert ctypes.CDLL(str(loader.build(recipe))).answer() == 42


def test_damage_that_cannot_be_mended_is_named_by_the_job_and_the_doctor(recipe, monkeypatch):
    library = loader.build(recipe)
    library.write_bytes(b"")
    recipe = recipe._replace(compiler=["no-such-compiler"])
    with pytest.raises(loader.BuildError, match=f"{library} is damaged, but found no .*Install"):
        loader.build(recipe)
    seen = probe.Library(str(library), recipe.compiler, recipe.missing)
    assert installation.check_compiler(seen).has_failed
    assert not installation.check_cache("cache", seen).has_failed

    # Permissions would not stop root.
    refusal = OSError("Read-only file system")
    monkeypatch.setattr(filelock.FileLock, "acquire", mock.Mock(side_effect=refusal))
    monkeypatch.setattr(installation, "obstacle_to_writing", lambda folder: folder)
    with pytest.raises(loader.BuildError, match=r"is damaged: Read-only.*PADDLE_COLLECTIVE_CACHE"):
        loader.build(recipe)
    finding = installation.check_cache("cache", seen)
    assert finding.has_failed
    assert f"{library} is damaged" in finding.text


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("build", "file", "text"),
    [
        (loader.build_shim, "paddle/ops.cc", UNUSED_PARAMETER),
        pytest.param(gpu.build_gpu_ops, "cuda/all.cu", UNUSED_PARAMETER, marks=needs_nvcc),
        pytest.param(
            gpu.build_gpu_ops, "cuda/all.cu", f"__global__ {UNUSED_VARIABLE}", marks=needs_nvcc
        ),
    ],
    ids=["shim", "nvcc's host code", "a kernel"],
)
def test_a_warning_on_first_use_fails_only_our_checks(tmp_path, monkeypatch, build, file, text):
    sources = tmp_path / "csrc"
    options = (loader.SOURCES / "cuda/nvcc.options").read_text()
    write(sources, {"cuda/nvcc.options": options, "paddle/gpu/support.cc": "", file: text})
    for module in (loader, gpu):
        monkeypatch.setattr(module, "SOURCES", sources)
    monkeypatch.setenv("PADDLE_COLLECTIVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PADDLE_COLLECTIVE_CUDA_ARCHS", "80")
    monkeypatch.delenv("PDC_WERROR", raising=False)
    assert build().exists()
    monkeypatch.setenv("PDC_WERROR", "1")
    with pytest.raises(loader.BuildError, match=r"error.*unused"):
        build()


def test_a_warning_at_install_time_fails_only_our_checks(tmp_path, monkeypatch):
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    write(tmp_path, {"csrc/core/warns.cc": UNUSED_PARAMETER, "csrc/python/module.cc": ""})

    def build():
        found = f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"
        subprocess.run(["cmake", "-B", "build", "-GNinja", *found], cwd=tmp_path, check=True)
        command = ["cmake", "--build", tmp_path / "build", "--target", "paddle_collective_core"]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    monkeypatch.delenv("PDC_WERROR", raising=False)
    assert build().returncode == 0
    monkeypatch.setenv("PDC_WERROR", "1")
    assert "error: unused parameter" in build().stdout


@pytest.mark.parametrize(
    ("header", "is_refused"),
    [("#define _GLIBCXX_RELEASE 9", False), ("#define _GLIBCXX_RELEASE 8", True), ("", True)],
    ids=["g++ 9", "g++ 8", "libc++"],
)
def test_the_doctor_wants_the_standard_library_of_gcc_9(tmp_path, header, is_refused):
    write(tmp_path, {"cstddef": header})
    shim = probe.Library(str(tmp_path / "shim.so"), ["c++", f"-I{tmp_path}"], "")
    finding = installation.check_compiler(shim)
    assert finding.has_failed == is_refused
    assert ("Set CXX to g++ 9 or later" in finding.text) == is_refused


def test_an_install_refuses_gcc_8_and_the_next_one_takes_the_new_compiler(tmp_path):
    for name in ("setup.py", "CMakeLists.txt"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("transpiler", "ops", "tools", "csrc"):
        (tmp_path / name).mkdir()

    def complaint_about(version):
        env = os.environ | {"CXX": f"c++ -U__GNUC__ -D__GNUC__={version}"}
        command = [sys.executable, "setup.py", "build_ext"]
        return subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        ).stderr

    assert re.search(r"g\+\+ 8\S* is too old", complaint_about(8))
    assert re.search(r"g\+\+ 7\S* is too old", complaint_about(7))
