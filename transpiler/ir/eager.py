"""Runs our ops on dygraph tensors, with no program."""

from collections.abc import Sequence
from typing import Any

import paddle

from ...ops.cluster import Cluster
from .own_ops import COMM_INIT, OwnOp, load_ops

# Paddle would take an op that writes for a part of the model. This one has the same kernel.
_ANY_OP = OwnOp("eager", numbers=("first", "second"))
_run = paddle.base.core.eager._run_custom_op


def open_handle(key: str, fingerprint: str, cluster: Cluster, timeout: float) -> Any:
    """For the plan of that key. It waits for all ranks."""
    load_ops()
    job = cluster.rank, list(cluster.endpoints), cluster.job_id
    [handle] = _run(COMM_INIT.type, None, key, fingerprint, *job, timeout, True)
    return handle


def run_op(op: OwnOp, handle: Any, tensors: Sequence[Any], first: int = 0) -> None:
    _run(_ANY_OP.type, handle, tensors, op.name, first, 0)
