"""Every collective of a Communicator matches NumPy, on every backend and layout of ranks."""

import functools

import pytest
from harness import HAS_FABRIC, job_marks, run
from jobs.collectives.conformance_ranks import COLLECTIVES

FABRIC = ["libfabric"] * HAS_FABRIC
ONE_HOST = [(1,) * ranks for ranks in (1, 2, 3, 4, 7)]
SEVERAL_HOSTS = [(1, 1, 2, 2), (1, 2, 1), (1, 2, 2, 3, 2, 1, 2)]
NOT_IN_CI = [(1, 1, 1, 1), (1, 1, 2, 2)]


def backends(hosts):
    return ["shm", "gloo"] if hosts in ONE_HOST else ["auto", *FABRIC]


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    @functools.cache
    def job(hosts):
        options = {"backends": backends(hosts), "crosses": hosts in SEVERAL_HOSTS}
        return run(tmp_path_factory.mktemp("job"), "conformance.check_backends", hosts, **options)

    return job


@pytest.mark.parametrize("name", COLLECTIVES)
@pytest.mark.parametrize(
    ("hosts", "backend"),
    [
        pytest.param(
            hosts, backend, marks=job_marks(f"conformance-{len(hosts)}", hosts in NOT_IN_CI)
        )
        for hosts in ONE_HOST + SEVERAL_HOSTS
        for backend in backends(hosts)
    ],
    ids=str,
)
def test_a_collective_matches_numpy(checked, hosts, backend, name):
    for results in checked(hosts):
        wrong, cases = results[backend][name]
        assert wrong == []
        assert cases > 40


@pytest.mark.exhaustive
def test_data_around_the_size_of_a_slice_crosses_hosts(tmp_path):
    assert run(tmp_path, "conformance.check_slices", (1, 2, 2)) == [[True] * 15] * 3


@pytest.mark.parametrize(
    "hosts",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * (n != 6)) for n in (*range(2, 10), 16, 23)],
)
def test_many_hosts_on_both_transports(tmp_path, hosts):
    options = {"backends": ["gloo", *FABRIC], "crosses": True, "patience": 3000}
    for results in run(tmp_path, "conformance.check_backends", range(1, hosts + 1), **options):
        assert {wrong == [] for each in results.values() for wrong, _ in each.values()} == {True}
