"""Hosts on this machine, each behind a slow link: as a rule two, and of 1 Gbit/s."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pair import Host

BYTES_A_SECOND = 125_000_000
_QUEUE_BYTES = BYTES_A_SECOND // 50 + (256 << 10)


def can_make_link(part: str) -> bool:
    if os.geteuid() == 0 and shutil.which("tc"):
        return True
    print(f"\n{part}: NOT MEASURED. It makes network namespaces, which needs root and iproute2.")
    return False


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextmanager
def slow_link(bytes_a_second: int = BYTES_A_SECOND, count: int = 2) -> Iterator[list[Host]]:
    """New network namespaces that reach each other and nothing else. Past two, by a switch."""
    # An idle link saves up for a burst, as a real one cannot. So that is only 2 ms of it.
    burst = (256 << 10) * bytes_a_second // BYTES_A_SECOND
    # The queue is as long at any rate. A shorter one drops packets, most of all without a codec.
    shaper = f"root tbf rate {8 * bytes_a_second}bit burst {burst} limit {_QUEUE_BYTES}"
    *names, switch = (f"pdc-bench-{os.getpid()}-{each}" for each in range(count + 1))
    with ExitStack() as stack:
        for name in (*names, switch):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        if count == 2:
            _run(f"ip link add link0 netns {names[0]} type veth peer name link0 netns {names[1]}")
        else:
            _run(f"ip -n {switch} link add switch up type bridge")
            for at, name in enumerate(names):
                _run(f"ip link add link0 netns {name} type veth peer name port{at} netns {switch}")
                _run(f"ip -n {switch} link set port{at} master switch up")
                _run(f"tc -n {switch} qdisc add dev port{at} {shaper}")
        hosts = [
            Host(f"10.77.0.{side + 1}", "link0", ("ip", "netns", "exec", name))
            for side, name in enumerate(names)
        ]
        for name, host in zip(names, hosts, strict=True):
            _run(f"ip -n {name} address add {host.address}/24 dev link0")
            _run(f"ip -n {name} link set link0 up")
            _run(f"ip -n {name} link set lo up")
            # Whatever the machine's own is. BBR would stall the peers, and we avoid it.
            _run(f"ip -n {name} route change 10.77.0.0/24 dev link0 congctl reno")
            _run(f"tc -n {name} qdisc add dev link0 {shaper}")
        yield hosts
