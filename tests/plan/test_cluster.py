"""Reading the job from arguments and from the launcher."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_collective.ops.cluster import MAX_RANKS, Cluster

TWO = "127.0.0.1:6170,127.0.0.1:6171"


def test_untidy_spellings_mean_the_same():
    clean = Cluster.describe(1, TWO)
    assert Cluster.describe("1", " 127.0.0.1:6170, localhost:6171,") == clean
    assert Cluster.describe(None, TWO.split(","), "LOCALHOST:6171 ") == clean


def test_hosts_are_told_by_address():
    cluster = Cluster.describe(0, "b:1,[::1]:1,127.0.0.2:1,B:2,[0::1]:2,127.0.0.1:1")
    assert cluster.host_of == (0, 1, 2, 0, 1, 3)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((0, "127.0.0.1,127.0.0.1:6171"), "'127.0.0.1' needs an address and a port"),
        ((0, "127.0.0.1:70000"), "port from 1 to 65535"),
        ((0, "localhost:1,127.0.0.1:1"), "127.0.0.1:1 is repeated"),
        ((0, "0.0.0.0:1"), "names no host"),
        ((0, "127.0.0.300:1"), "127.0.0.300:1"),
        ((0, ""), "from 1 to 4096 endpoints, not 0"),
        ((0, 6170), "a list or a comma-separated string"),
        ((0, [f"a:{port + 1}" for port in range(MAX_RANKS + 1)]), "not 4097"),
        ((5, TWO), "rank must be a whole number from 0 to 1, not 5"),
        ((-1, TWO), "not -1"),
        ((0.5, TWO), "not 0.5"),
        ((None, TWO), "pass rank= or current_endpoint="),
        ((0, TWO, "127.0.0.1:6171"), "rank 0 has the endpoint 127.0.0.1:6170"),
        ((0, TWO, "127.0.0.1:9"), "not among the endpoints"),
    ],
)
def test_a_wrong_job_is_refused_by_name(arguments, text):
    with pytest.raises(ValueError, match=text):
        Cluster.describe(*arguments)


def test_the_launcher_fills_in_what_is_missing(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", TWO)
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    monkeypatch.setenv("PADDLE_CURRENT_ENDPOINT", "127.0.0.1:6171")
    monkeypatch.setenv("PADDLE_JOB_ID", "mine")
    assert Cluster.describe() == Cluster(1, tuple(TWO.split(",")), "mine")
    assert Cluster.describe(endpoints="a:1,a:2").rank == 1
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "3")
    with pytest.raises(ValueError, match="PADDLE_TRAINERS_NUM is 3"):
        Cluster.describe()


@given(st.text("ab12.:[], -\n") | st.text())
def test_any_text_is_refused_or_reads_back_the_same(typed):
    try:
        cluster = Cluster.describe(0, typed + ":80")
    except ValueError as refused:
        assert "endpoint" in str(refused)
    else:
        assert Cluster.describe(0, ",".join(cluster.endpoints)) == cluster
