"""What the startup program tells a replica about its job and its plan."""

import itertools
from collections.abc import Collection

from ..ops.cluster import Cluster
from .analysis import Role
from .ir.edits import Edits
from .plan import Decisions

_numbers = itertools.count(1)


def watched_variables(decisions: Decisions) -> tuple[str, ...]:
    """What the drift check compares. Drift in the optimizer's state soon shows in these."""
    return decisions.with_role(Role.TRAINED) + decisions.with_role(Role.CONSTANT)


def startup_edits(
    decisions: Decisions, cluster: Cluster, timeout: float, initialised: Collection[str]
) -> Edits:
    # With no handle in the scope, Paddle stops before any op of ours can speak, saying "The
    # variable ... should exist". So the name has to give the reason.
    handle = (
        f"paddle_collective.handle_{next(_numbers)} (missing if the startup program has not run "
        "in this scope since transpile())"
    )
    attributes = (
        handle,
        cluster.rank,
        list(cluster.endpoints),
        cluster.job_id,
        list(decisions.memory_groups),
        timeout,
        decisions.fingerprint,
        decisions.entries,
        len(decisions.buckets),
        decisions.options.get("accumulate_steps", 1),
        list(watched_variables(decisions)),
        len(decisions.with_role(Role.TRAINED)),
    )
    return Edits(
        handle, attributes, tuple(name for name in decisions.broadcast if name in initialised)
    )
