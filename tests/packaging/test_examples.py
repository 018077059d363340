import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, clean_env, fleetrun, free_ports


def accuracy(log):
    return float(re.search(r"held-out accuracy: ([\d.]+)%", log)[1])


@pytest.mark.exhaustive
def test_the_language_model_learns_under_the_launcher(tmp_path):
    logs = fleetrun(
        2, tmp_path, ROOT / "examples/language_model.py", ROOT / "LICENSE", "--steps", 100
    )
    # Guessing costs 8 bits a byte, and the letters' frequencies alone about 4.5.
    assert float(re.search(r"held-out loss: ([\d.]+)", logs[0])[1]) < 4.4
    assert "100/100" in logs[0]
    assert "100/100" not in logs[1]


def test_contrastive_learning_finds_the_other_half(tmp_path):
    log, _ = fleetrun(2, tmp_path, ROOT / "examples/contrastive.py", "--epochs", 10)
    assert float(re.search(r"nearest 10 of 360: ([\d.]+)%", log)[1]) > 50  # chance is 3%


def test_the_digits_train_on_one_rank_under_the_launcher(tmp_path):
    [log] = fleetrun(1, tmp_path, ROOT / "examples/digits.py", "--epochs", 10)
    assert "nothing is sent" in log
    assert accuracy(log) >= 95


@pytest.mark.exhaustive  # CI has the README's
def test_two_launchers_train_as_two_hosts(tmp_path):
    # The launcher refuses 127.0.0.1 as one of several hosts.
    port = free_ports()

    def host(address):
        (tmp_path / address).mkdir()
        hosts = {"host": address, "ips": "127.0.0.2,127.0.0.3", "port": port}
        return fleetrun(2, tmp_path / address, ROOT / "examples/digits.py", **hosts)

    with ThreadPoolExecutor() as pool:
        [log, _], _ = pool.map(host, ["127.0.0.2", "127.0.0.3"])
    assert "shm in each of 2 hosts, gloo between them" in log
    assert accuracy(log) >= 95


@pytest.mark.exhaustive
def test_the_digits_train_under_local_sgd(tmp_path):
    logs = fleetrun(2, tmp_path, ROOT / "examples/digits_local_sgd.py", "--epochs", 15)
    assert "k_steps=8" in logs[0]
    assert accuracy(logs[0]) >= 95


def test_the_digits_train_on_threads_with_no_launcher():
    script = [sys.executable, ROOT / "examples/digits_threads.py", "--threads=3", "--epochs=15"]
    output = subprocess.check_output(script, env=clean_env(), text=True)
    assert "threads=3" in output
    assert accuracy(output) >= 95


@pytest.mark.exhaustive
def test_the_digits_train_as_a_fleet_script(tmp_path):
    logs = fleetrun(2, tmp_path, ROOT / "examples/digits_fleet.py", "--epochs=15", "--save=out")
    assert accuracy(logs[0]) >= 95
    assert (tmp_path / "out/model.pdiparams").exists()
