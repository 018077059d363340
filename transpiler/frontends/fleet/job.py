"""What kind of job a fleet script runs in, and who is in it."""

import functools
import logging

import paddle
from paddle.base.dygraph.base import in_to_static_mode
from paddle.distributed import fleet

from ....ops.cluster import ALONE, Cluster, under_launcher
from ...errors import TranspileError, checking_arguments


@functools.cache
def say_once(text: str) -> None:
    logging.getLogger("paddle_collective").warning("paddle-collective: %s", text)


def is_left_to_paddle() -> bool:
    """Whether this is a dygraph or a parameter-server script."""
    if paddle.in_dynamic_mode() or in_to_static_mode():
        return True
    role = fleet.fleet._role_maker
    if role is None or role._is_collective:
        return False
    if under_launcher() and role._is_non_distributed() and cluster().size > 1:
        raise TranspileError(
            "fleet.init() was called without is_collective=True, and there are no parameter "
            "servers, so each rank would train alone. Call fleet.init(is_collective=True)."
        )
    return True


def cluster() -> Cluster:
    role = fleet.fleet._role_maker
    with checking_arguments():
        if isinstance(role, fleet.UserDefinedRoleMaker):
            return Cluster.describe(role._worker_index(), role._get_trainer_endpoints())
        if under_launcher():
            return Cluster.describe()
    say_once(
        "no launcher started this process, so it trains as one rank. For more, start it with "
        "`fleetrun --host 127.0.0.1 --nproc_per_node 2`."
    )
    return Cluster.describe(0, ALONE)
