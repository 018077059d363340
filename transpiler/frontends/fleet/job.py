"""What kind of job a fleet script runs in, and who is in it."""

import paddle
from paddle.base.dygraph.base import in_to_static_mode
from paddle.distributed import fleet

from ....ops.cluster import Cluster, under_launcher
from ...errors import TranspileError, checking_arguments
from ...runtime.launch import launched_cluster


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
    return launched_cluster()
