"""What is particular to the transports between hosts."""

import errno
import platform
from pathlib import Path

import numpy as np
import profiles
import pytest
from harness import HAS_FABRIC, Job, preloaded, run

# As on a host whose net.core.wmem_max and tcp_rmem are low.
SMALL_BUFFERS = r"""
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" int setsockopt(int socket, int level, int name, const void* value, socklen_t length) {
  static const int most = 8192;
  if (level == SOL_SOCKET && name == SO_SNDBUF) {
    syscall(SYS_setsockopt, socket, level, SO_RCVBUF, &most, length);
    if (*static_cast<const int*>(value) > most) value = &most;
  }
  return syscall(SYS_setsockopt, socket, level, name, value, length);
}
"""


@pytest.mark.parametrize("hosts", [(1, 2), (1, 2, 3)])
def test_hosts_that_all_send_more_than_their_kernels_take_do_not_wait_for_each_other(
    tmp_path, hosts
):
    counts, env = [1, 1900, 2048, 1, 30_000, 500, 30_000], preloaded(tmp_path, SMALL_BUFFERS)
    for sums in run(tmp_path, "network.sums", hosts, env=env, counts=counts):
        for count, found in zip(counts, sums, strict=True):
            assert np.array_equal(found, len(hosts) * np.arange(count) + sum(range(len(hosts))))


@pytest.mark.parametrize(("first", "copies"), [("far", 2), ("near", 1.5)])
def test_the_first_ranks_profile_chooses_the_algorithm_for_all(tmp_path, first, copies):
    files = {
        name: profiles.saved(tmp_path, name, latency=latency, bandwidth=1e9)
        for name, latency in (("far", 1e-3), ("near", 1e-6))
    }
    given = [files[first], files["far"], files["near"], str(tmp_path / "absent")]
    with Job(tmp_path, "network.bytes_written", (1, 2, 3, 4), profiles=given) as job:
        assert job.results() == pytest.approx([copies * (64 << 10)] * 4, rel=0.05)
    assert "cannot use the profile" in job.log(3)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets the MXCSR")
@pytest.mark.parametrize("hosts", [(1, 1), (1, 2)])
def test_a_callers_mode_for_subnormal_floats_changes_no_sum(tmp_path, hosts):
    sums = np.array(run(tmp_path, "network.subnormal_sums", hosts))
    assert (sums.view("int32") == 2 * np.float32(1e-40).view("int32")).all()


@pytest.mark.skipif(not HAS_FABRIC, reason="needs libfabric-dev")
def test_libfabric_takes_no_call_once_the_peers_have_connected(tmp_path):
    env = {"PADDLE_COLLECTIVE_BACKEND": "libfabric", "FI_PROVIDER": "tcp"}
    # Among six, hosts are near each other unless they are three apart.
    found = run(tmp_path, "network.call_own_listeners", range(1, 7), env=env)
    assert found == [([errno.EAGAIN] * 2, 36)] * 6


@pytest.mark.skipif(not HAS_FABRIC, reason="needs libfabric-dev")
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"PADDLE_COLLECTIVE_BACKEND": "auto"}, "`backend libfabric`, rank 1 has `backend gloo`"),
        ({"FI_OFI_RXM_EAGER_LIMIT": "16384"}, "FI_OFI_RXM_EAGER_LIMIT=16384"),
        ({"FI_PROVIDER": "udp"}, "Unset FI_PROVIDER"),
    ],
)
def test_a_host_with_other_settings_is_refused_for_those(tmp_path, odd, words):
    env = {"PADDLE_COLLECTIVE_BACKEND": "libfabric"}
    with Job(tmp_path, "network.refusal", (1, 2), absent=[1], env=env) as job:
        job.start(1, env=odd)
        for error in job.results():
            assert words in error and "any port" not in error


def test_data_does_not_go_under_bbr_on_a_short_path(tmp_path):
    usual = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_bytes().strip()
    expected = b"reno" if usual == b"bbr" else usual[:4]
    assert run(tmp_path, "network.congestion_controls", (1, 2)) == [{expected}] * 2
