"""Faults of the network, and seeded ones of every kind."""

import itertools
import random
import time
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest
from faults.seeds import can_make_hosts
from harness import assert_is_gone, shared_memory
from supervision import SILENCE, on_hosts

pytestmark = pytest.mark.skipif(not can_make_hosts(), reason="needs root and `ip`")

SEEDS = [pytest.param(seed, marks=[pytest.mark.exhaustive] * (seed > 1)) for seed in range(200)]
KINDS = [
    "plain",
    "accumulating",
    "unfused",
    "local",
    "compiled",
    "int8",
    "plain",
    "topk momentum",
    "plain",
]


def test_a_cut_link_drops_one_of_its_ends_and_halves_wait_for_each_other(tmp_path):
    with on_hosts(tmp_path, (1, 2, 3, 4), min_ranks=1, pause=0.002) as job:
        job.await_training(range(4))
        for cut, rest in [([(1, 2)], [0, 2, 3]), ([(1, 3), (1, 4), (2, 3), (2, 4)], [])]:
            job.set_cut(cut, True)
            if rest:
                job.await_training(rest)
            else:
                for place in range(4):
                    job.await_log(place, "2 of 4 ranks are present, but no majority")
            job.set_cut(cut, False)
            job.await_training(range(4))
        job.check_end(range(4), job.end_soon())


def restart(job, place):
    job.kill(place)
    job.start(place)


def revive(job, place, number, draw):
    if number == SIGSTOP and draw.random() < 0.6:
        return job.processes[place].send_signal(SIGCONT)
    restart(job, place)
    if draw.random() < 0.3:  # as it is being taken in
        time.sleep(draw.random())
        restart(job, place)


def at_any_time(job, hosts, draw):
    places = range(len(hosts))
    victims = draw.sample(places, draw.choice([1, 2]) if len(hosts) > 4 else 1)
    hit = {place: draw.choice([SIGKILL, SIGKILL, SIGTERM, SIGSTOP]) for place in victims}
    for place, number in hit.items():
        time.sleep(draw.choice([0, draw.random() / 50]))
        job.processes[place].send_signal(number)
    if draw.random() < 0.7:
        job.await_training([each for each in places if each not in hit])
    for place, number in hit.items():
        revive(job, place, number, draw)


def in_a_phase(job, hosts, draw):
    """Where it needs a change of the members, it is the second fault."""
    phase, number = draw.choice(["regroup", "hand-over", "save"]), draw.choice([SIGKILL, SIGSTOP])
    victim, other = draw.sample(range(len(hosts)), 2)
    victim = 0 if phase == "save" and draw.random() < 0.5 else victim
    (job.folder / "trap").write_text(str(int(number)))
    trap = (job.folder / "trap").rename(job.folder / f"trap.{phase}.{victim}")
    if phase != "save":
        restart(job, other)
    deadline = time.monotonic() + 60
    while trap.exists():
        assert time.monotonic() < deadline, job.logs()
        time.sleep(0.005)
    time.sleep(0.1 + draw.choice([0, 1.3 * SILENCE if number == SIGSTOP else 0.2]))
    revive(job, victim, number, draw)


def in_the_network(job, hosts, draw):
    names = draw.sample(sorted(set(hosts)), len(set(hosts)))
    halves = itertools.product(names[: len(names) // 2], names[len(names) // 2 :])
    cut = draw.choice([[names[:2]], [*halves]])
    job.set_cut(cut, True)
    time.sleep(SILENCE * draw.uniform(0.5, 1.8))
    if draw.random() < 0.3:
        restart(job, draw.randrange(len(hosts)))
    job.set_cut(cut, False)


@pytest.mark.parametrize("seed", SEEDS)
def test_seeded_faults(tmp_path, seed):
    draw = random.Random(seed)
    size, spread, memory = draw.randint(3, 6), draw.choice([1, 2, 3, 6]), set()
    hosts, places = [1 + place % spread for place in range(size)], range(size)
    faults = [at_any_time, in_a_phase, in_the_network if spread > 1 else at_any_time]
    options = {"kind": KINDS[seed % len(KINDS)], "min_ranks": 1, "save_every": 6, "pause": 0.04}
    with on_hosts(tmp_path, hosts, **options) as job:
        for fault in draw.sample(faults, 3):
            job.await_training(places)
            memory |= shared_memory(job.processes[0].pid)
            fault(job, hosts, draw)
        job.await_training(places)
        job.check_end(places, job.end_soon(3))
    assert_is_gone(memory)
