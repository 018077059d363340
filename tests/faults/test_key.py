"""Where the job's key comes from, and where it must not go."""

import json
import multiprocessing
import os
import pprint
import pwd
import secrets
import stat
import tempfile
import time
from pathlib import Path

import pytest
from harness import PADDLES, WORKER, fleetrun, run

from paddle_collective.ops import key
from paddle_collective.tools.checks import key as key_check
from paddle_collective.tools.checks import variables

SECRET = "0123456789abcdef-for-tests"
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")


@pytest.fixture
def usual(tmp_path, monkeypatch):
    """The key file of a new user, on a machine whose temporary folder is `tmp`."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home/.config"))
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "home/.config/paddle-collective/key"


@pytest.fixture
def homeless(usual, tmp_path):
    """The temporary folder of a user whose home cannot be written, even by root."""
    (tmp_path / "home").touch()
    return tmp_path / "tmp"


def write(path, content=None, mode=0o600):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(SECRET.encode() if content is None else content)
    path.chmod(mode)


def keys_of_racing_ranks(count=12):
    processes = multiprocessing.get_context("fork")
    line, found = processes.Barrier(count), processes.SimpleQueue()

    def slowly(size, draw=secrets.token_hex):
        time.sleep(0.1)  # so that all have looked for a key before any has one
        return draw(size)

    def race():
        secrets.token_hex = slowly
        line.wait()
        try:
            found.put(key.load())
        except ValueError as error:
            found.put(error)

    ranks = [processes.Process(target=race) for _ in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0
    return {found.get() for _ in ranks}


def test_racing_ranks_make_one_private_file(usual):
    [made] = keys_of_racing_ranks()
    assert list(usual.parent.iterdir()) == [usual]
    assert stat.S_IMODE(usual.stat().st_mode) == 0o600
    assert usual.read_text() == f"{made.secret}\n"
    usual.unlink()
    assert key.load().secret != made.secret


def test_racing_ranks_without_a_home_make_one_private_file(homeless):
    made = []
    for _ in range(3):
        [found] = keys_of_racing_ranks()
        [file] = homeless.iterdir()
        assert (str(file), stat.S_IMODE(file.stat().st_mode)) == (found.origin, 0o600)
        file.unlink()
        made += [found.secret, found.origin]
    assert len(set(made)) == len(made)


def test_a_user_with_no_home_at_all_gets_a_key_outside_the_working_folder(homeless, monkeypatch):
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(homeless.parent)
    assert Path(key.load().origin).parent == homeless


@needs_root
def test_what_another_user_plants_in_the_temporary_folder_is_passed_over(homeless, tmp_path):
    planted = [homeless / f"paddle-collective-key-{name}" for name in "0123"]
    for path in (planted[0], planted[1], tmp_path / "known"):
        write(path, b"a" * 64 + b"\n")
    planted[1].chmod(0o644)
    planted[2].symlink_to(tmp_path / "known")
    os.mkfifo(planted[3], 0o600)
    for path in (planted[0], *planted[2:]):
        os.lchown(path, NOBODY, NOBODY)
    [found] = keys_of_racing_ranks(4)
    assert found.secret != "a" * 64


def test_ranks_without_a_home_meet_with_no_step_from_the_user(homeless, tmp_path):
    assert run(tmp_path, "meeting.meet", env={"TMPDIR": str(homeless)}, timeout=60) == [[0, 1]] * 2


@pytest.mark.parametrize(
    "pasted",
    [
        f"{SECRET}\n",
        f"{SECRET}\r\n",
        f"  {SECRET}\t\n\n",
        f"\ufeff{SECRET}\r\n",
        f"{SECRET[:9]}\r\n{SECRET[9:]}\N{NO-BREAK SPACE}",
    ],
)
def test_a_pasted_key_is_the_same_in_the_file_and_in_the_variable(usual, monkeypatch, pasted):
    for encoding in ("utf-8", "utf-16"):
        write(usual, pasted.encode(encoding))
        assert key.load() == key.Key(SECRET, str(usual))
    monkeypatch.setenv(key.VARIABLE, pasted)
    assert key.load() == key.Key(SECRET, key.VARIABLE)


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (b"hunter2-hunter2\n", "has fewer than 16 characters"),
        (b"hunter2" * 600, "is longer than 4,096 bytes"),
        (b"hunter2\xff" * 4, "is not printable text"),
        (b"hunter2\x1b" * 4, "is not printable text"),
    ],
    ids=["empty", "blank", "short", "long", "binary", "control"],
)
def test_a_bad_key_is_refused_and_not_shown(usual, monkeypatch, content, fault):
    write(usual, content)
    for origin in (usual, key.VARIABLE):
        with pytest.raises(ValueError, match=f"{origin} {fault}.*openssl rand") as raised:
            key.load()
        assert "hunter2" not in str(raised.value)
        monkeypatch.setenv(key.VARIABLE, os.fsdecode(content))


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_file_that_is_open_to_others_is_refused_until_its_mode_is_mended(usual, mode):
    write(usual, mode=mode)
    with pytest.raises(ValueError, match=f"open to other users. Run `chmod 600 {usual}`"):
        key.load()
    assert key_check.check().has_failed
    usual.chmod(0o600)
    assert key.load().secret == SECRET


def test_a_job_raises_the_error_of_its_key(usual, tmp_path):
    write(usual, mode=0o644)
    for raised in run(tmp_path, "meeting.meet", timeout=60):
        assert raised.startswith(f"the key file {usual} is open to other users")


@needs_root
def test_another_users_file_or_link_is_refused(usual, tmp_path):
    write(tmp_path / "own")
    write(usual)
    for _ in ("file", "link"):
        os.lchown(usual, NOBODY, NOBODY)
        with pytest.raises(ValueError, match=r"belongs to another user.*XDG_CONFIG_HOME"):
            key.load()
        usual.unlink()
        usual.symlink_to(tmp_path / "own")
        assert key.load().secret == SECRET


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("nowhere")])
def test_what_is_no_file_is_refused(usual, make):
    usual.parent.mkdir(parents=True)
    make(usual)
    with pytest.raises(ValueError, match="cannot read the key file"):
        key.load()


def test_the_doctor_names_the_keys_origin_but_neither_shows_nor_makes_one(usual, monkeypatch):
    assert "the first job makes one" in key_check.check().text
    assert not usual.parent.exists()
    monkeypatch.setenv(key.VARIABLE, SECRET)
    findings = [key_check.check(), *variables.check_all([])]
    assert [each.text for each in findings] == [f"from {key.VARIABLE}", f"{key.VARIABLE}=(hidden)"]


@pytest.mark.parametrize("paddle", ["pir", pytest.param("2.6", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_job_leaves_the_key_in_no_file_and_no_program(tmp_path, paddle, ranks):
    # The launcher escapes the quotes and the backslash in two ways.
    env = {key.VARIABLE: f"{SECRET}'\"\\é\n", "PADDLE_COLLECTIVE_TIMELINE": str(tmp_path / "trace")}
    script = [WORKER, tmp_path, "launched.write_everything", "{}"]
    logs = fleetrun(ranks, tmp_path, *script, python=PADDLES[paddle][0], env=env)
    assert f"fleetrun wrote {key.VARIABLE} to files in" in "".join(logs)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    written = {path.relative_to(tmp_path).parts[0] for path in files}
    assert {"log", "saved"} <= written
    assert "trace" in written or ranks == 1
    assert [path for path, content in files.items() if SECRET.encode() in content] == []


@pytest.mark.parametrize("now", [SECRET, "1", ""])
@pytest.mark.parametrize("earlier", [SECRET, "hunter2'\"\\, hunter2" * 9])
def test_earlier_jobs_logs_lose_their_keys_and_nothing_else(
    tmp_path, monkeypatch, capsys, now, earlier
):
    env = {key.VARIABLE: earlier, "RANK": "1"}
    logs = {
        "default.abcdef.log": f"environ({env})",
        "backup_env.7.json": json.dumps(env, indent=4),
        "envlog.6": pprint.pformat(env),
        "envlog.7": f"{key.VARIABLE}={earlier}\nRANK=1\n",
    }
    for name, text in logs.items():
        (tmp_path / name).write_text(text)
    for name, value in {
        key.VARIABLE: now,
        "PADDLE_LOG_DIR": tmp_path,
        "POD_NAME": "uvwxyz",
    }.items():
        monkeypatch.setenv(name, str(value))
    key.hide()
    key.hide()
    assert capsys.readouterr().err.count("has now been overwritten") == 1
    for name, text in logs.items():
        left = (tmp_path / name).read_text()
        assert SECRET not in left
        assert "hunter2" not in left
        assert left.endswith(text[text.index("RANK") :])
    assert json.loads((tmp_path / "backup_env.7.json").read_text()).keys() == env.keys()
