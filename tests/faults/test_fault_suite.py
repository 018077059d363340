"""Seeded faults in real processes: no hang, no wrong parameter, and the right rank named."""

import contextlib
import pickle
import re

import numpy as np
import pytest
from faults import injected_ranks as injected
from faults.seeds import TIMEOUT, Fault, can_make_hosts, network_of
from harness import HAS_FABRIC, Job, assert_is_gone
from training import ALONE, bits

from paddle_collective.transpiler import load_checkpoint

# Every kind in every phase. CI runs these.
QUICK = {"auto": range(15), "libfabric": (1, 7, 13)}
ACCUSATION = re.compile(
    r"has waited \S+ s for (.*?) in |(rank \d+) \S+ (?:died|exited)|(rank \d+) abandoned"
    r"|exception on (?:thread \d+ of )?(rank \d+)|in a thread of (rank \d+)|^on (rank \d+): "
)


def noted(job, name):
    return pickle.loads((job.folder / name).read_bytes())


def accused_in(message):
    found = ACCUSATION.search(message)
    assert found, message
    return {int(rank) for rank in re.findall(r"rank (\d+)", "".join(found.groups("")))}


def assert_no_wrong_parameter(job, rank, history, last=None):
    clean, unaveraged = noted(job, f"clean.{rank}"), noted(job, f"unaveraged.{rank}")
    assert list(map(bits, history)) == list(map(bits, clean[: len(history)]))
    if last is None:
        return
    # A step that is cut short may have updated some.
    steps = slice(len(history) - 1, len(history) + 1)
    for name, values in last.items():
        allowed = [values == each[name] for each in clean[steps]]
        # Those are from Paddle's own optimizer, which rounds unlike our fused one.
        allowed += (np.abs(values - each[name]) < 1e-7 for each in unaveraged[steps][:1])
        assert np.any(allowed, axis=0).all(), name


def assert_checkpoint_is_whole(fault, job):
    training = injected.transpiled(fault.rewriter, where=ALONE)
    with injected.started(training):
        extra = load_checkpoint(
            training.plan, job.folder / "saved", missing_ok=True, scope=training.scope
        )
        if fault.phase != "start-up" and fault.step >= 10:
            assert extra, "a save before the fault has been lost"
        if extra:
            assert bits(training.parameters()) == bits(noted(job, "clean.0")[extra["steps"]])
        training.train([0])


@pytest.mark.filterwarnings("ignore:paddle-collective")
@pytest.mark.parametrize(
    ("seed", "backend"),
    [
        pytest.param(
            seed,
            backend,
            id=f"{seed}-{Fault.of(seed)}-{backend}",
            marks=[pytest.mark.exhaustive] * (seed not in QUICK[backend]),
        )
        # The odd ones have several hosts.
        for backend, seeds in (("auto", range(200)), ("libfabric", range(1, 30, 2)))
        for seed in seeds
    ],
)
def test_a_fault(seed, backend, tmp_path, monkeypatch):
    if backend == "libfabric" and not HAS_FABRIC:
        pytest.skip("needs libfabric-dev")
    fault = Fault.of(seed)
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        options = {"namespaces": None}
        if fault.kind == "cut":
            if not can_make_hosts():
                pytest.skip("a link to cut needs root and iproute2")
            options = {"namespaces": stack.enter_context(network_of(fault.hosts))}
            options["network"] = "10.77.0"
        options["env"] = {"PADDLE_COLLECTIVE_BACKEND": backend}
        job = stack.enter_context(Job(tmp_path, "injected.rank", fault.hosts, seed=seed, **options))
        if (fault.kind, fault.backend) == ("cut", "shm") and fault.phase != "start-up":
            # Shared memory needs no link.
            for rank, history in enumerate(job.results()):
                assert_no_wrong_parameter(job, rank, history)
        else:
            check_survivors(fault, job)
    assert_is_gone(set().union(*(noted(job, each.name) for each in tmp_path.glob("memory.*"))))
    assert not [*tmp_path.glob("swap/*")]
    assert_checkpoint_is_whole(fault, job)


def check_survivors(fault, job):
    others = set(job.processes) - {fault.victim}
    for rank in others:
        assert job.exit_code(rank) == 1, job.log(rank)
        assert (job.folder / f"failed.{rank}").exists(), job.log(rank)
        when, message, history, last = noted(job, f"failed.{rank}")
        seconds = when - noted(job, "struck")
        if (fault.kind, fault.backend) == ("cut", "shm"):
            assert accused_in(message), "all ranks of the host have lost each other"
        else:
            assert accused_in(message) == {fault.victim}, message
        # The second that a silent rank is given to answer, and some more on a busy machine.
        assert TIMEOUT - 1 < seconds < TIMEOUT + 4 if fault.is_silent else seconds < 5, message
        assert_no_wrong_parameter(job, rank, history, last)
    if fault.kind != "stop":
        expected = {"kill": -9, "exit": 0}.get(fault.kind, 1)
        assert job.exit_code(fault.victim, 30) == expected, job.log(fault.victim)
