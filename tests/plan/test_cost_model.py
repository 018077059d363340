"""Profiles, the times that they predict, and the buckets that those choose."""

import dataclasses
import json

import paddle
import profiles
import pytest
from harness import TESTS, Job
from hypothesis import given
from hypothesis import strategies as st
from training import ON_PAPER, Training

from paddle_collective.ops.cost_model import MESSAGE_BYTES, CostModel, LinkModel
from paddle_collective.ops.profile import Curve, Profile
from paddle_collective.transpiler import TranspileError

VARIABLE = "PADDLE_COLLECTIVE_PROFILE"


def model_of(sizes, times):
    """On one host."""
    curves = {"all_reduce": Curve(tuple(sizes), tuple(times))}
    return CostModel(dataclasses.replace(profiles.linear(hosts=1), collectives=curves))


def test_times_are_interpolated_made_monotone_and_extended():
    model = model_of([0, 100, 200, 400], [1, 9, 3, 5])
    found = [model.seconds("all_reduce", size) for size in (0, 50, 100, 300, 400, 1000)]
    assert found == pytest.approx([1, 2, 3, 4, 5, 11])


@pytest.mark.parametrize("levels", [1, 2, 6, 10])
def test_a_stated_link_gives_the_textbook_times(levels):
    model, ranks, size = LinkModel(5e-5, 1e9), 2**levels, 10**9
    gathering = (ranks - 1) * size / ranks / 1e9
    assert model.seconds("all_gather", size, ranks) == pytest.approx(gathering, rel=0.002)
    assert model.seconds("all_reduce", size, ranks) == pytest.approx(2 * gathering, rel=0.002)
    assert model.seconds("all_reduce", 4, ranks) == pytest.approx(levels * (5e-5 + 4e-9))


def test_a_profile_of_some_hosts_predicts_as_its_link_does_for_more():
    link = LinkModel(MESSAGE_BYTES / 1e9, 1e9)  # for which the default algorithms are made
    curve = Curve(profiles.SIZES, tuple(link.seconds("all_reduce", n, 4) for n in profiles.SIZES))
    measured = CostModel(Profile(4, 4, link.profile.machine, {"all_reduce": curve}))
    for point in [(8, 256), (70_000, 23), (10**6, 2), (10**9, 1024)]:
        assert measured.seconds("all_reduce", *point) == pytest.approx(
            link.seconds("all_reduce", *point), rel=0.01
        )


def test_a_profile_says_what_a_message_costs_and_predicts_the_algorithm_that_follows():
    far, near = (CostModel(profiles.linear(latency, 1e9)) for latency in (1e-4, 4e-6))
    assert (far.message_bytes, near.message_bytes) == pytest.approx((100_000, 4000), rel=0.001)
    assert CostModel(profiles.linear(hosts=1)).message_bytes == MESSAGE_BYTES
    size = 64 << 10
    doubling, halving = 3 * (1e-4 + size / 1e9), 6 * 4e-6 + 1.75 * size / 1e9
    found = [each.seconds("all_reduce", size, 8) for each in (far, near)]
    assert found == pytest.approx([doubling, halving], rel=0.01)


def test_a_profile_keeps_the_name_of_its_transport(tmp_path):
    profile = dataclasses.replace(profiles.linear(ranks=4), transport="libfabric")
    profile.save(path := tmp_path / "profile.json")
    assert json.loads(path.read_text())["backend"] == "shm and libfabric"
    assert Profile.load(path) == profile


@given(
    st.dictionaries(st.integers(0, 2**30), st.floats(1e-7, 10), min_size=2),
    st.lists(st.integers(0, 2**40), min_size=2, max_size=2).map(sorted),
    st.lists(st.integers(2, 1024), min_size=2, max_size=2).map(sorted),
)
def test_more_bytes_or_ranks_never_take_less_time(points, sizes, ranks):
    model = model_of(*zip(*sorted(points.items()), strict=True))
    less, more = (model.seconds("all_reduce", *each) for each in zip(sizes, ranks, strict=True))
    assert 0 < less <= more * (1 + 1e-12)


def test_a_profile_of_version_1_opens_whole(tmp_path):
    stored = TESTS / "data/profile-1.json"
    Profile.load(stored).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(stored.read_text())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 2', "version 2, and this release reads version 1"),
        ('"format"', '"other"', 'no "format"'),
        ('"ranks": 2', '"ranks": 1', ">= 2 - at `..ranks`"),
        ('"busy": 0', '"busy": NaN', "machine.busy"),
        ('"all_gather"', '"gather"', "curves for all_reduce and all_gather"),
        ("    16,\n", "", "as many seconds as bytes"),
        ("    16,\n", "4,", "sizes of all_reduce must rise"),
        ("0.0001,", "-1,", r">= 1e-12 - at .*seconds"),
        ("}", "", "Expecting"),
        pytest.param("{", " " * 2**20, "more than 1,048,576 bytes", id="large"),
    ],
)
def test_a_faulty_profile_is_refused_by_name(tmp_path, monkeypatch, old, new, words):
    path = tmp_path / "profile.json"
    monkeypatch.setenv(VARIABLE, profiles.saved(tmp_path))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(TranspileError, match=f"{VARIABLE}.*profile.json.*{words}"):
        Training().transpile(ON_PAPER)


def sixteen_layers():
    layers = paddle.nn.Sequential(*(paddle.nn.Linear(256, 256) for _ in range(16)))
    return layers(paddle.static.data("x", [256, 256])).mean()


def buckets(backend, **options):
    return len(
        Training(sixteen_layers).transpile(ON_PAPER, backend=backend, **options).plan.buckets
    )


@pytest.mark.parametrize(
    ("backend", "figures", "fewest", "most"),
    [
        # A layer takes as long to send as to compute, so each should leave at once.
        ("gloo", {"latency": 1e-6, "bandwidth": 7.5e7}, 16, 17),
        ("gloo", {"latency": 5e-3, "bandwidth": 2e8}, 2, 8),
        ("gloo", {"latency": 1.0}, 1, 1),
        # With no core to spare, nothing hides.
        ("shm", {"latency": 1e-6, "bandwidth": 7.5e7, "hosts": 1, "busy": 1}, 1, 1),
    ],
)
def test_buckets_follow_the_profile(tmp_path, monkeypatch, backend, figures, fewest, most):
    monkeypatch.setenv(VARIABLE, profiles.saved(tmp_path, **figures))
    assert fewest <= buckets(backend) <= most
    assert buckets(backend, bucket_bytes=1) == 32


def test_a_profile_of_another_backend_is_not_used(tmp_path, monkeypatch):
    default = buckets("gloo")
    monkeypatch.setenv(VARIABLE, profiles.saved(tmp_path, latency=1.0, hosts=1))
    with pytest.warns(RuntimeWarning, match="measured on shm, but this job uses gloo"):
        assert buckets("gloo") == default > 1


def test_ranks_whose_profiles_give_different_plans_fail_at_start_up(tmp_path):
    paths = [profiles.saved(tmp_path, f"{each}.json", latency=each) for each in (1e-6, 1.0)]
    with Job(tmp_path, "faults.start_with_own_profile", (1, 2), paths=paths) as job:
        for rank in range(2):
            assert job.exit_code(rank) == 1
            assert "plans differ: where rank 0 has `bucket_bytes=" in job.log(rank)
            assert "the same options, backend and profile" in job.log(rank)
