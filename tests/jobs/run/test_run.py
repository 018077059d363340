"""`paddle-collective run`, with real scripts under Paddle's own launcher."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
from harness import ROOT, clean_env

from paddle_collective.tools.run.cores import ranks_for_host

RUN = [sys.executable, "-m", "paddle_collective.tools", "run"]
# Those that need no Paddle start in a moment.
RANK = "import os, sys, time\nrank = int(os.environ['PADDLE_TRAINER_ID'])\n"


def start(folder, code, *options, arguments=(), **env):
    (folder / "my script.py").write_text(RANK + textwrap.dedent(code))
    return subprocess.Popen(
        [*RUN, "-n", "2", *options, "my script.py", *arguments],
        cwd=folder,
        env=clean_env(TMPDIR=str(folder), **env),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(*arguments, **named):
    with start(*arguments, **named) as job:
        try:
            return (*job.communicate(timeout=200), job.returncode)
        finally:
            job.kill()


@pytest.mark.parametrize(
    "example",
    ["digits_data_parallel", pytest.param("digits_compiled", marks=pytest.mark.exhaustive)],
)
def test_an_example_trains_with_no_launchers_lines(tmp_path, example):
    command = [*RUN, "-n", "2", ROOT / f"examples/{example}.py", "--epochs", "10"]
    env = clean_env(TMPDIR=str(tmp_path))
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    [accuracy] = re.findall(r"held-out accuracy: ([\d.]+)%", done.stdout)
    assert float(accuracy) >= 94 and "LAUNCH" not in done.stdout + done.stderr
    assert os.listdir(tmp_path) == []


def test_a_script_gets_its_arguments_and_the_key_and_no_log_has_that(tmp_path):
    code = "print(sys.argv, __name__, os.environ['PADDLE_COLLECTIVE_KEY'], 'numpy' in sys.modules)"
    words, key = ["-n", "$(a b)", "--restarts", ""], "a key of sixteen or more"
    output, errors, status = finish(
        tmp_path, code, "--log_dir", "logs", arguments=words, PADDLE_COLLECTIVE_KEY=key
    )
    assert (output, errors, status) == (f"{['my script.py', *words]} __main__ {key} False\n", "", 0)
    logs = [each for each in (tmp_path / "logs").iterdir() if each.name != "workerlog.1"]
    assert logs and not any(key in each.read_text() for each in logs)


def test_the_scripts_flags_count_and_training_alone_is_stopped(tmp_path):
    code = """
        os.environ["FLAGS_eager_delete_tensor_gb"] = "3"
        from paddle_collective.transpiler import GradAllReduce
        import paddle
        print(paddle.get_flags("FLAGS_eager_delete_tensor_gb"))
        open(f"printed by {rank}", "w").close()
        while not os.path.exists("printed by 0"):  # the first to fail ends the other
            time.sleep(0.05)
        model = paddle.nn.Linear(2, 2)
        model(paddle.ones([1, 2])).sum().backward()
        paddle.optimizer.SGD(parameters=model.parameters()).step()
        print("updated")
    """
    output, errors, status = finish(tmp_path, code)
    assert output == "{'FLAGS_eager_delete_tensor_gb': 3.0}\n" and status == 1
    assert errors.count("Traceback") == 1 and "model = paddle.DataParallel(model)" in errors


def test_a_rank_that_the_launcher_ends_reports_no_crash(tmp_path):
    code = """
        if rank == 0:
            import paddle
            open("ready", "w").close()
            time.sleep(300)
        while not os.path.exists("ready"):
            time.sleep(0.05)
        raise KeyError("the cause")
    """
    output, errors, status = finish(tmp_path, code)
    assert (output, status) == ("", 1) and errors.count("Traceback") == 1 and "the cause" in errors


FAILURES = {
    "raise KeyError('the cause')": (1, "rank 1 failed first, with exit status 1", "'the cause'"),
    "print('last words'); sys.exit(7)": (7, "rank 1 failed first", "last words"),
    "os.kill(os.getpid(), 9)": (1, "rank 1 died first", "fewer ranks"),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_shows_the_first_ranks_error_alone(tmp_path, failure):
    code = f"""
        from paddle_collective.ops import Communicator
        with Communicator.from_env() as ranks:
            ranks.barrier()
            if rank == 1:
                {failure}
            ranks.barrier()
    """
    _, errors, status = finish(tmp_path, code)
    expected, *words = FAILURES[failure]
    assert status == expected and all(each in errors for each in words), errors
    assert "CommunicationError" not in errors and "runpy" not in errors
    assert Path(re.search(r"are in (.*)", errors)[1], "workerlog.1").exists()


def test_a_failed_job_starts_again_as_often_as_allowed(tmp_path):
    code = """
        if rank == 1:
            with open("starts", "a") as file:
                file.write("x")
                sys.exit(file.tell() < 2)
    """
    _, errors, status = finish(tmp_path, code, "--restarts", "3")
    assert status == 0 and re.findall(r"restart \d of 3", errors) == ["restart 1 of 3"]
    assert (tmp_path / "starts").read_text() == "xx"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_ranks_end_with_the_command(tmp_path, number):
    code = "open(f'{os.getpid()}.pid', 'w').close(); time.sleep(300)"
    with start(tmp_path, code, "--restarts", "1") as job:
        while len(pids := [each.stem for each in tmp_path.glob("*.pid")]) < 2:
            assert job.poll() is None
            time.sleep(0.05)
        job.send_signal(number)
        assert job.wait(20) in (128 + number, -number)
    deadline = time.monotonic() + 20
    while any(Path("/proc", each).exists() for each in pids):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len([*tmp_path.glob("*.pid")]) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["absent.py"], "there is no script absent.py"),
        (["python", "train.py"], "Leave out `python`"),
        (["-n", "0", __file__], "-n must be a whole number from 1"),
        (["--restarts", "often", __file__], "--restarts must be a whole number"),
    ],
)
def test_bad_arguments_are_refused(words, message):
    done = subprocess.run(
        [*RUN, *words], env=clean_env(), capture_output=True, text=True, check=False
    )
    assert done.returncode == 1 and message in done.stderr


GIB = 1 << 30
HOSTS = {
    "nothing known": ({}, 16),
    "two threads a core": (
        {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": n % 8 for n in range(16)},
        8,
    ),
    "a quota above": (
        {"sys/fs/cgroup/a/cpu.max": "350000 100000", "sys/fs/cgroup/a/b/cpu.max": "max 9"},
        3,
    ),
    "less than a core": ({"sys/fs/cgroup/cpu.max": "5 100"}, 1),
    "cgroups 1": (
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 500, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100},
        5,
    ),
    "no quota there": (
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100},
        16,
    ),
    "free memory": ({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:  {6 << 20} kB\n"}, 6),
    "a limit of memory": (
        {
            "sys/fs/cgroup/a/b/memory.max": 9 * GIB,
            "sys/fs/cgroup/a/b/memory.stat": f"anon {2 * GIB}",
        },
        7,
    ),
}


@pytest.mark.parametrize("host", HOSTS)
def test_the_number_of_ranks_follows_cores_quota_and_memory(tmp_path, monkeypatch, host):
    files, expected = HOSTS[host]
    for name, content in (files | {"proc/self/cgroup": "3:cpu,cpuacct:/x\n0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert ranks_for_host(tmp_path)[0] == expected


def test_the_ranks_of_an_elastic_job_restart_one_by_one(tmp_path):
    code = """
        import paddle
        from paddle_collective.transpiler import GradAllReduce, elastic

        model = paddle.nn.Linear(2, 1)
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        x = paddle.ones([2, 2])
        rewriter = GradAllReduce(min_ranks=2)
        step = rewriter.compile(lambda x: model(x).mean(), optimizer, input_spec=x)
        begun = []
        for number in elastic(step.plan, 9):
            if number == 5 and rank == 1 and not os.path.exists("has failed"):
                open("has failed", "w").close()
                raise KeyError("only once")
            begun.append(number)
            step(x)
        print(begun, round(model.bias.item(), 4))
    """
    output, errors, status = finish(tmp_path, code, "--restarts", "1")
    assert (status, output) == (0, "[0, 1, 2, 3, 4, 5, 5, 6, 7, 8] -0.9\n"), errors
    assert "rank 1 has failed" in errors and "only once" in errors and "has joined" in errors


def test_an_elastic_job_ends_with_its_last_step_and_fails_after_it(tmp_path):
    code = """
        import paddle
        from paddle_collective.transpiler import GradAllReduce, elastic

        model = paddle.nn.Linear(2, 1)
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        rewriter, x = GradAllReduce(min_ranks=1), paddle.ones([2, 2])
        step = rewriter.compile(lambda x: model(x).mean(), optimizer, input_spec=x)
        for number in elastic(step.plan, 3):
            if number == 2 and rank == 1:
                os._exit(1)
            step(x)
        print("exported")
        sys.exit(int(sys.argv[1]))
    """
    for status in (0, 7):
        found = finish(tmp_path, code, "--restarts", "9", arguments=[str(status)])
        assert found[::2] == ("exported\n", status), found
