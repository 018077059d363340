"""Many ranks, and many steps."""

import pytest
from harness import run
from jobs.grad_all_reduce.scale_ranks import wide_batch
from training import Training, assert_identical, error


def test_16_ranks_on_4_hosts_equal_one_process(tmp_path):
    ranks = run(tmp_path, "scale.train", [1 + rank // 4 for rank in range(16)])
    assert_identical(ranks)
    alone = Training("plain", "adam").start().train(batch=wide_batch)
    assert error(ranks[0], alone.parameters()) < 1e-5


@pytest.mark.exhaustive
@pytest.mark.parametrize("hosts", [(1, 1), (1, 2)], ids=["shm", "gloo"])
def test_100_000_steps_leave_memory_threads_and_descriptors_flat(tmp_path, hosts):
    env = {"PADDLE_COLLECTIVE_TIMELINE": "timeline"}
    for held in run(tmp_path, "scale.soak", hosts, patience=1500, env=env, steps=100_000):
        print(held)
        (first, *counts), (last, *later_counts) = held[0], held[-1]
        assert last - first < 2048, held
        assert later_counts == counts, held
    files = [*(tmp_path / "timeline").iterdir()]
    assert len(files) == 4
    assert sum(file.stat().st_size for file in files) < 130 << 20
