"""The command `paddle-collective`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import profiles
import pytest
from harness import PADDLES, clean_env, fleetrun, run
from matplotlib.image import imread
from training import ON_PAPER, Training

from paddle_collective.ops.profile import Profile
from paddle_collective.tools import units
from paddle_collective.tools.__main__ import main

pytestmark = pytest.mark.xdist_group("tools")

LINK = ("--latency", "1ms", "--bandwidth", "8Mbit")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    def call(*words):
        main(list(map(str, words)))
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return call


def table(text):
    rows = [line.split() for line in text.splitlines() if re.match(r" +\d+ ", line)]
    return {
        int(ranks): [None if cell == "-" else float(cell.replace(",", "")) for cell in cells]
        for ranks, *cells in rows
    }


def test_profile_measures_prints_and_draws_under_the_launcher(tmp_path):
    program = Path(sys.executable).with_name("paddle-collective")
    log, *others = fleetrun(3, tmp_path, program, "profile", "--max-bytes", "1M", "--plot")
    profile = Profile.load(tmp_path / "profile.json")
    assert (profile.ranks, profile.backend, len(profile.collectives)) == (3, "shm", 9)
    assert "100%" in log
    assert not any("busbw" in each for each in others)
    for name, factor in {"all_reduce": 4 / 3, "all_gather": 2 / 3, "broadcast": 1}.items():
        curve, rows = profile.collectives[name], table(log.split(f"# {name}\n")[1].split("#\n")[0])
        assert list(rows) == list(curve.bytes)
        size, seconds = curve.bytes[-1], curve.seconds[-1]
        wanted = [size / 4, 1e6 * seconds, size / seconds / 1e9, factor * size / seconds / 1e9]
        assert rows[size] == pytest.approx(wanted, abs=0.006)
        assert 0 <= 2**20 - size < 12
    assert np.ptp(imread(tmp_path / "profile.png")) > 0


def test_predict_gives_the_times_of_the_cost_model(command):
    training = Training().start()
    training.save("model")
    sizes = [value.nbytes for value in training.parameters().values()]
    printed = command("predict", "model", *LINK, "--k-steps", 4)
    assert printed.startswith("A PREDICTION")
    rows, codecs = map(table, printed.split("\n\n")[1:3])
    assert list(rows) == list(codecs) == [2**power for power in range(1, 11)]
    # Milliseconds, at a thousand bytes in each. Two ranks need one message for an allreduce.
    fused, apart = 1 + sum(sizes) / 1000, len(sizes) + sum(sizes) / 1000
    expected = [fused, fused / 4, fused, apart, fused, fused, fused + 1]
    assert rows[2] == pytest.approx(expected, abs=0.1)
    names = printed.split("\n\n")[2].splitlines()[1].split()
    assert codecs[2][names.index("bf16")] == pytest.approx(2 + sum(sizes) / 2000, abs=0.6)
    assert rows[1024][0] <= 10 + 10 * sum(sizes) / 1000 + 0.01 and rows[1024][5] is None
    assert '-: trans_mode="all_gather" serves up to' in printed


def test_predict_counts_hosts_and_not_ranks_if_the_profile_crossed_them(command, tmp_path):
    Training().start().save("model")
    path = profiles.saved(tmp_path, latency=0.001, bandwidth=1e15, ranks=8, hosts=2)
    rows = table(command("predict", "model.json", "--profile", path).split("\n\n")[1])
    assert [rows[ranks][0] for ranks in (8, 16, 1024)] == [1, 2, 8]


def test_predict_counts_the_rows_of_a_table_while_those_are_fewer_bytes(command):
    def model():
        ids = paddle.static.data("x", [None], "int64")
        return paddle.nn.Embedding(10_000, 9)(ids).mean()

    Training(model).start().save("model")
    whole, by_rows = (command("predict", "model", *LINK, *more) for more in ((), ("--rows", 100)))
    assert "unless --rows says" in whole and "--rows" not in by_rows
    whole, by_rows = (table(each.split("\n\n")[1]) for each in (whole, by_rows))
    assert (whole[2][0], by_rows[2][0]) == pytest.approx((1 + 360, 2 + 4), abs=0.02)
    assert by_rows[128][0] > whole[128][0]


@pytest.mark.parametrize("reader", ["pir", "2.6"])
def test_predict_reads_a_program_from_paddle_2_6(command, tmp_path_factory, reader):
    folder = tmp_path_factory.getbasetemp() / "saved-by-2.6"
    if not folder.exists():
        folder.mkdir()
        run(folder, "legacy.save_a_program", (1,), paddle="2.6")
    words = [
        PADDLES[reader][0],
        "-m",
        "paddle_collective.tools",
        "predict",
        folder / "model",
        *LINK,
    ]
    printed = subprocess.check_output(words, env=clean_env(), text=True)
    Training().start().save("model")
    assert table(printed) == table(command("predict", "model", *LINK))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("profile",), "fleetrun .* paddle-collective profile"),
        (("profile", "--max-bytes", "2G"), "--max-bytes must be from"),
        (("predict", "model"), "either --profile, or both"),
        (("predict", "model", "--latency", "1ms"), "either --profile, or both"),
        (("predict", "model", "--latency", "50", "--bandwidth", "1Gbit"), "with a unit"),
        (("predict", "model", "--profile", "none.json"), "none.json: No such file"),
        (("predict", "none", *LINK), "found no program at none"),
        (("predict", "profile.json", *LINK), "cannot read profile.json as a program"),
        (("predict", "forward", *LINK), "has no optimizer"),
        (("predict", "transpiled", *LINK), "has been transpiled"),
        (("predict", "empty", *LINK), "cannot read empty.pdmodel as a program"),
    ],
)
def test_bad_input_is_named(command, tmp_path, words, message):
    profiles.saved(tmp_path)
    Path("empty.pdmodel").touch()
    Training(optimizer=None).start().save("forward")
    Training().start().transpile(ON_PAPER).save("transpiled")
    with pytest.raises(SystemExit, match=message):
        command(*words)


@pytest.mark.parametrize("words", [("-o", "none/p.json"), ("--plot", "p.txt"), ("-o", ".")])
def test_profile_checks_its_files_before_it_waits_for_anyone(command, monkeypatch, words):
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", ON_PAPER["endpoints"])
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    with pytest.raises(SystemExit, match=r"cannot write|--plot needs a file"):
        command("profile", *words)


def test_quantities_are_read_in_their_usual_spellings():
    rates = ("10Gbit", "10 gbps", "10Gb/s", "1.25GB/s", "1250 MBps", "1e10bit/s")
    assert {units.rate("", each) for each in rates} == {1.25e9}
    times = ("50us", "50 \u00b5s", ".05ms", "5e-5s")
    assert [units.seconds("", each) for each in times] == pytest.approx([5e-5] * 4)
    assert {units.size("", each, 0, 2**30) for each in ("2097152", "2M", "2 MiB")} == {2**21}
