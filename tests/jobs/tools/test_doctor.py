"""The commands `paddle-collective doctor` and `build`."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import PADDLES, clean_env, fleetrun, free_ports, run

from paddle_collective.ops.loader import build_shim

NO_COMPILER = {"CXX": "no-such-compiler"}


def command(*words, paddle="pir", **env):
    python, flags = PADDLES[paddle]
    return subprocess.run(
        [python, "-m", "paddle_collective.tools", *words],
        env=clean_env(**flags, **{name: str(value) for name, value in env.items()}),
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def doctor(*words, **options):
    """What passed and what failed, each by subject."""
    done, found = command("doctor", *words, **options), {"ok": {}, "FAIL": {}}
    for line in done.stdout.splitlines():
        texts, subject = found[line[:6].strip()], line[6:21].strip()
        texts[subject] = texts.get(subject, "") + line[21:]
    assert "Traceback" not in done.stderr
    assert done.returncode == bool(found["FAIL"]), done.stderr
    return found["ok"], found["FAIL"]


def ranks_on(*hosts):
    first = free_ports()
    endpoints = ",".join(f"127.0.0.{host}:{first + rank}" for rank, host in enumerate(hosts))
    return [
        {"PADDLE_TRAINER_ENDPOINTS": endpoints, "PADDLE_TRAINER_ID": rank}
        for rank in range(len(hosts))
    ]


def crashing_paddle(folder, *builds):
    """The environment in which it hides the real one."""
    (folder / "paddle.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    for name, version in builds:
        record = folder / f"{name.replace('-', '_')}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, sys.path)])}


def test_two_healthy_hosts_pass_over_gloo_and_need_no_compiler_once_the_shim_is_built():
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda env: doctor(**env, **NO_COMPILER), ranks_on(1, 2)))
    for rank, (passed, failed) in enumerate(reports):
        assert not failed
        assert passed["peers"] == f"rank {rank} has data from all 2 ranks, by Gloo"
        assert passed["Paddle"].endswith("with PIR")
        assert passed["cache"].startswith(f"{build_shim()} is built")
        assert "the cache has what it would compile" in passed["compiler"]
        assert (passed["SIMD"] == "AVX2") == (" avx2 " in Path("/proc/cpuinfo").read_text())


def test_each_fault_is_named_with_its_remedy(tmp_path):
    (tmp_path / "file").touch()
    bad = {"CACHE": tmp_path / "file/cache", "TIMEOUT": "soon", "PROFILE": tmp_path / "file"}
    bad |= {"CUDA_ARCHS": "hopper", "BACKEND": "nccl", "TIMOUT": 5, "TIMELINE": tmp_path / "file"}
    env = {f"PADDLE_COLLECTIVE_{name}": value for name, value in bad.items()}
    _, failed = doctor("--timeout", "0.3", **env, **NO_COMPILER, **ranks_on(1, 1)[0])
    assert list(failed) == ["compiler", "cache", "GPU", "settings", "peers"]
    assert re.search("no-such-compiler.*apt install.*paddle-collective build", failed["compiler"])
    assert "Set PADDLE_COLLECTIVE_CACHE" in failed["cache"]
    assert "paddlepaddle-gpu" in failed["GPU"]
    for words in ("'soon'", "'hopper'", "the profile", "nearest is PADDLE_COLLECTIVE_TIMEOUT"):
        assert words in failed["settings"]
    assert "Set PADDLE_COLLECTIVE_TIMELINE" in failed["settings"]
    assert re.search(r"rank 1 \(127.0.0.1:.*raise --timeout.*on every host", failed["peers"])


def test_two_builds_over_each_other_are_named_though_paddle_crashes(tmp_path):
    env = crashing_paddle(tmp_path, ("paddlepaddle", "3.3.1"), ("paddlepaddle-gpu", "2.6.2"))
    passed, failed = doctor(**env, **ranks_on(1, 2)[0])
    assert "`pip uninstall paddlepaddle paddlepaddle-gpu`" in failed["packages"]
    assert "it crashed: Killed" in failed["Paddle"]
    assert "Mend Paddle first" in failed["peers"]
    assert passed["shared memory"] == "memfd_create works"


def test_paddle_2_6_with_numpy_2_is_named_and_a_hidden_build_is_not(tmp_path):
    _, failed = doctor(**crashing_paddle(tmp_path, ("paddlepaddle-gpu", "2.6.2")))
    assert re.match(r"paddlepaddle-gpu 2.6.2 crashes with NumPy .*'numpy<2'", failed["packages"])


@pytest.mark.parametrize("paddle", ["2.6", pytest.param("legacy", marks=pytest.mark.exhaustive)])
def test_a_cold_cache_passes_and_nothing_is_compiled(tmp_path, paddle):
    passed, failed = doctor(paddle=paddle, PADDLE_COLLECTIVE_CACHE=tmp_path / "new/cache")
    assert not failed
    assert passed["Paddle"].endswith("with the legacy IR")
    assert passed["compiler"].startswith("c++, version ")
    assert "is not built yet" in passed["cache"]
    assert not list(tmp_path.iterdir())


@pytest.mark.exhaustive
def test_the_doctor_runs_under_the_launcher(tmp_path):
    for log in fleetrun(2, tmp_path, Path(sys.executable).with_name("paddle-collective"), "doctor"):
        assert "has data from all 2 ranks, by shared memory" in log


def test_after_build_two_ranks_train_with_no_compiler_and_only_read_the_cache(tmp_path):
    shim, cache = Path(command("build").stdout.strip()), tmp_path / "cache"
    cache.mkdir()
    shutil.copy(shim, cache)
    cache.chmod(0o555)
    # Root may write all the same, so the folder's time shows that nobody did.
    changed = cache.stat().st_mtime_ns
    env = {"PADDLE_COLLECTIVE_CACHE": str(cache), **NO_COMPILER}
    first, second = run(tmp_path, "doctor.train", env=env)
    assert first == second
    assert cache.stat().st_mtime_ns == changed


def test_build_replaces_a_shim_that_is_cut_in_half(tmp_path):
    whole = build_shim()
    cut = tmp_path / whole.name
    cut.write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    copier = f"""sh -c 'for output; do :; done; cp "$0" "$output"' '{whole}'"""  # saves compiling
    built = command("build", PADDLE_COLLECTIVE_CACHE=tmp_path, CXX=copier)
    assert built.stdout.split() == [str(cut)], built.stderr
    assert cut.read_bytes().startswith(whole.read_bytes())


@pytest.mark.exhaustive
def test_build_fills_a_cold_cache_or_says_what_is_missing(tmp_path):
    refused = command("build", PADDLE_COLLECTIVE_CACHE=tmp_path, **NO_COMPILER)
    assert refused.returncode == 1
    assert "Install a C++17 compiler" in refused.stderr
    built = command("build", PADDLE_COLLECTIVE_CACHE=tmp_path)
    assert built.stdout.split() == [str(*tmp_path.glob("shim-*.so"))]


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_build_with_gpu_says_which_setting_finds_the_library_again():
    built = command("build", "--gpu", PADDLE_COLLECTIVE_CUDA_ARCHS="9.0 sm_80")
    _, library = built.stdout.split()
    assert b"-arch sm_90" in Path(library).read_bytes()
    assert "PADDLE_COLLECTIVE_CUDA_ARCHS=80,90," in built.stderr


@pytest.mark.gpu_wheel
@pytest.mark.parametrize(("code", "words"), [(22105, "2.21.5"), (21803, "too old"), (0, "cannot")])
def test_nccl_is_the_one_that_paddle_loads(tmp_path, code, words):
    (tmp_path / "libnccl.so").touch()  # which cannot be loaded
    if code:
        source = f'extern "C" int ncclGetVersion(int* code) {{ *code = {code}; return 0; }}'
        compiler = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libnccl.so"]
        subprocess.run(compiler, input=source, text=True, check=True)
    passed, failed = doctor(paddle="gpu", LD_LIBRARY_PATH=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert words in (passed if code == 22105 else failed)["NCCL"]
    assert "finds no GPU" in failed["GPU"]
