"""Watches an elastic job of elastic_ranks.py from outside, as a test that brings about faults."""

import contextlib
import functools
import pickle
import tempfile
import time

from faults.seeds import network_of, set_cut
from harness import Job, run
from training import assert_identical, error

# On a machine that is busy with other tests, a shorter time might drop a healthy rank.
SILENCE = 1.5
IS_EXACT = ("plain", "unfused", "accumulating", "compiled")


@functools.cache
def oracle(kind, steps, paddle):
    with tempfile.TemporaryDirectory() as folder:
        return run(folder, "elastic.oracle", (1,), kind=kind, steps=steps, paddle=paddle)[0]


class ElasticJob(Job):
    def __init__(self, folder, hosts, function="elastic.train", env=None, **arguments):
        env = {"PADDLE_COLLECTIVE_SILENCE": str(SILENCE)} | (env or {})
        self.kind, self.paddle = arguments.get("kind", "plain"), arguments.get("paddle", "pir")
        super().__init__(folder, function, hosts, env=env, **arguments)

    def logs(self):
        return "\n".join(f"-- {place}\n{self.log(place)[-3000:]}" for place in self.processes)

    def position(self, place):
        """The step that it has last begun, and among how many ranks."""
        path = self.folder / f"at.{place}"
        return tuple(map(int, path.read_text().split() if path.exists() else ())) or (-1, 0)

    def await_training(self, places, steps=3, seconds=90):
        """Until those, and no others, have made some more steps together."""
        deadline = time.monotonic() + seconds
        target = max(self.position(each)[0] for each in self.processes) + steps
        while not all(s >= target and n == len(places) for s, n in map(self.position, places)):
            has_ended = any(self.processes[each].poll() is not None for each in places)
            assert time.monotonic() < deadline and not has_ended, self.logs()
            time.sleep(0.005)

    def kill(self, place):
        self.processes[place].kill()
        self.processes[place].wait()

    def end_soon(self, dozens=25):
        last = (max(self.position(each)[0] for each in self.processes) // 12 + dozens) * 12
        (self.folder / "next").write_text(str(last))
        (self.folder / "next").rename(self.folder / "last")
        return last

    def check_end(self, places, steps):
        """Returns their results."""
        for place in places:
            assert self.exit_code(place) == 0, self.logs()
        found = [pickle.loads((self.folder / f"result.{each}").read_bytes()) for each in places]
        for each in found:  # every step has counted once
            assert each["state"] == {"steps": steps, "sum": sum(range(steps))}, self.logs()
            assert "local" in self.kind or each.get("codec steps", steps) == steps
        assert_identical([each["synchronized"] for each in found])
        if self.kind in IS_EXACT:
            assert error(found[0]["weights"], oracle(self.kind, steps, self.paddle)) < 1e-9
        return found


@contextlib.contextmanager
def on_hosts(folder, hosts, env=None, **arguments):
    """Each in a network namespace. The job's `set_cut` takes pairs of hosts."""
    env = {"GLOO_SOCKET_IFNAME": "eth0"} | (env or {})
    with network_of(hosts) as prefix:
        arguments |= {"network": "10.77.0", "namespaces": [f"{prefix}{each}" for each in hosts]}
        with ElasticJob(folder, hosts, "elastic.with_traps", env, **arguments) as job:
            job.set_cut = functools.partial(set_cut, prefix)
            yield job
