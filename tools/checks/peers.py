"""Whether the ranks of the launcher's job reach each other, in the ways that training will."""

import numpy as np

from ...ops import CommunicationError, Communicator, settings
from ...ops._core import compare_keys
from ...ops.cluster import Cluster, under_launcher
from ...ops.loader import BuildError
from .finding import Finding, failure

# Many packets, so that a link which passes only small ones is caught too.
_VALUES_A_RANK = 1 << 14
_NETWORK = (
    "Start the doctor on every host at once, with the same endpoints. Hosts must let each other in "
    "on those ports, and on the ephemeral ones that Gloo or libfabric takes."
)


def check(timeout: float, has_paddle: bool) -> Finding:
    if not under_launcher():
        return Finding("peers", "not checked: for that, start this command with fleetrun")
    try:
        cluster = Cluster.describe()
        groups = settings.memory_groups(backend := settings.choose_backend(None), cluster)
        if any(groups) and not has_paddle:
            return failure("peers", "not checked: Gloo is inside Paddle", "Mend Paddle first.")
        compare_keys(cluster.rank, cluster.endpoints, cluster.job_id, timeout)
        with Communicator.from_env(timeout=timeout) as ranks:
            came = ranks.all_to_all(np.full((ranks.size, _VALUES_A_RANK), ranks.rank, "int32"))
            ranks.barrier()
    except (ValueError, BuildError) as error:
        return failure("peers", error)
    except CommunicationError as error:
        fault = str(error).replace("timeout= or PADDLE_COLLECTIVE_TIMEOUT", "--timeout")
        has_remedy = any(each in fault for each in (" key", "FI_PROVIDER", "plans differ"))
        return failure("peers", fault, "" if has_remedy else _NETWORK)
    if wrong := [rank for rank, values in enumerate(came) if np.any(values != rank)]:
        fault = f"the data from rank {wrong[0]} arrived changed"
        return failure("peers", fault, "Test both hosts' memory, and the network between them.")
    hosts = len(set(groups))
    ways = ["shared memory"] * (hosts < cluster.size) + [
        "libfabric" if backend == "libfabric" else "Gloo"
    ] * (hosts > 1)
    if not ways:
        return Finding("peers", "the job has one rank")
    text = f"rank {cluster.rank} has data from all {cluster.size} ranks, by {' and '.join(ways)}"
    return Finding("peers", text)
