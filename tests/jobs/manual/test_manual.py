"""The manual's code runs, its signatures are the real ones, and its links lead somewhere."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import manual
import pytest
from harness import Job, clean_env, free_ports

from paddle_collective import transpiler

pytestmark = pytest.mark.xdist_group("manual")

# They install, which test_install.py and `make demo` cover, or need a service or another launcher.
NOT_RUN = re.compile(r"^pip |^make |etcd://|^scp |^(srun|mpirun|torchrun) ")
# The same command, in less time and on this machine.
IN_SMALL = {
    "paddle-collective profile": "paddle-collective profile --max-bytes 1MiB",
    "HOST_A": "127.0.0.2",
    "HOST_B": "127.0.0.3",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    [script] = (code for code in manual.snippets().values() if "enable_static" in code)
    (folder / "train.py").write_text(script)
    [script] = (code for at, code in manual.blocks("python").items() if "elastic.md" in at)
    (folder / "elastic_train.py").write_text(script)
    return folder


@pytest.fixture(scope="module")
def tracebacks(folder):
    with Job(folder, "manual.all_of", (1, 1), env={"PADDLE_COLLECTIVE_TIMEOUT": "30"}) as job:
        return job.results()


@pytest.mark.parametrize("place", manual.snippets())
def test_a_snippet_runs_on_two_ranks(tracebacks, place):
    for rank in tracebacks:
        assert rank[place] is None, rank[place]


@pytest.mark.usefixtures("tracebacks")  # for the files that snippets save
@pytest.mark.parametrize(
    "place",
    [
        place
        for place, code in manual.blocks("sh").items()
        if not all(map(NOT_RUN.search, code.replace("\\\n", "").splitlines()))
    ],
)
def test_the_commands_of_a_block_succeed(folder, place):
    code = manual.blocks("sh")[place].replace("\\\n", "").replace("6170", str(free_ports()))
    for typed, small in IN_SMALL.items():
        code = code.replace(typed, small)
    lines = [line for line in code.splitlines() if line and not NOT_RUN.search(line)]
    env = clean_env()
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    # Each host's launcher waits for the other's.
    for together in [lines] if "--ips" in code else [[line] for line in lines]:
        logs = [folder / f"{place}.{number}" for number in range(len(together))]
        started = [
            subprocess.Popen(
                ["bash", "-c", f"exec env {line.split(' #')[0]} >{log} 2>&1"], cwd=folder, env=env
            )
            for line, log in zip(together, logs, strict=True)
        ]
        try:
            for process, line, log in zip(started, together, logs, strict=True):
                assert process.wait(300) == 0, f"{line}\n{log.read_text()[-3000:]}"
            if "train.py" in together[0]:
                losses = re.findall(r"loss ([\d.]+)", logs[0].read_text())
                assert float(losses[-1]) < 0.01
        finally:
            for process in started:
                process.terminate()


def signatures():
    for place, code in manual.blocks("python").items():
        if place.startswith("api.md"):
            yield from re.findall(
                r"^(?:\w+\.)?(\w+)\((.*?)\)(?: ->.*?| +#.*?)?$", code, re.S | re.M
            )


@pytest.mark.parametrize(("name", "parameters"), [*signatures()])
def test_a_signature_is_the_real_one(name, parameters):
    documented = {}
    exec(f"def function({parameters}): pass", documented)
    real = getattr(transpiler.GradAllReduce(), name, None) or getattr(transpiler, name)

    def form(function):
        listed = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in listed]

    assert form(documented["function"]) == form(real)


def test_the_api_page_has_every_public_name():
    text = (manual.ROOT / "docs/api.md").read_text()
    assert [name for name in transpiler.__all__ if not re.search(rf"\b{name}\b", text)] == []


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
