"""The package works when it is installed outside the checkout."""

import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from harness import ROOT, clean_env, fleetrun

pytestmark = pytest.mark.xdist_group("gloo")


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A repository with the working tree's files, and a wheel made from its sdist."""
    folder = tmp_path_factory.mktemp("sources")
    repository = folder / "repository"
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    call("git", "init", cwd=repository)
    call("git", "add", ".", cwd=repository)
    call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test", cwd=repository)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return {
        "wheel": next(folder.glob("*.whl")),
        "git": f"git+{repository.as_uri()}",
    }


def environment_with(source, folder):
    """A new environment that borrows Paddle from this one, and has its own copy of the package."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    own = Path(call(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    (own / "borrowed.pth").write_text(site.getsitepackages()[0])
    where = call(
        python, "-c", "import paddle_collective.ops as ops; print(ops.__file__)", cwd=folder
    )
    assert where.startswith(str(own))
    return python


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "ranks"), [("wheel", 4), ("git", 2)])
def test_an_install_trains_the_digits_and_compiles_the_shim_once(sources, tmp_path, kind, ranks):
    python = environment_with(sources[kind], tmp_path / "an environment")
    cold = {"PADDLE_COLLECTIVE_CACHE": str(tmp_path / "cache")}
    logs = fleetrun(ranks, tmp_path, ROOT / "examples/digits.py", python=python, env=cold)
    assert f"on {ranks} ranks" in logs[0]
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", logs[0])[1]) >= 95
    assert sum(log.count("compiling the ops") for log in logs) == 1


def test_with_no_compiler_the_message_says_what_to_install(tmp_path):
    env = clean_env(PADDLE_COLLECTIVE_CACHE=str(tmp_path), PATH=str(tmp_path), CXX="")
    env |= {"PADDLE_TRAINER_ID": "0", "PADDLE_TRAINER_ENDPOINTS": "127.0.0.1:6170,127.0.0.1:6171"}
    script = [sys.executable, ROOT / "examples/digits.py"]
    done = subprocess.run(script, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "Install a C++17 compiler (`apt install g++`" in done.stderr
