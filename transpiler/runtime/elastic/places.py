"""An elastic job as it was planned, and what the rest of the runtime has to know of it."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from ....ops.cluster import Cluster
from ...codecs.packing import plan_packing, workers_of
from ...plan.spec import Spec


class RunningLoop(Protocol):
    is_over: bool

    def around_run(self) -> AbstractContextManager[None]: ...

    def call_together(self, action: Callable[[], None], save: Any) -> None: ...


@dataclass(eq=False)
class Places:
    """A plan's own cluster and spec are those of the present members."""

    cluster: Cluster
    spec: Spec
    root: int = -1  # whose values broadcast_parameters() has asked for
    started_with: dict[str, str] = field(default_factory=dict)  # checksums, by variable
    loop: RunningLoop | None = None

    def of_members(self, spec: Spec, places: Sequence[int]) -> tuple[Cluster, Spec]:
        numbers: dict[int, int] = {}
        all_hosts, everyone = self.spec.backend.hosts, self.cluster
        hosts = tuple(numbers.setdefault(all_hosts[each], len(numbers)) for each in places)
        if spec.codec and (old := spec.packing):
            members = len(workers_of(hosts, 1))
            packing = plan_packing(spec.codec, members, old.groups, old.setup.shapes)
            spec = dataclasses.replace(spec, packing=packing)
        endpoints = tuple(everyone.endpoints[each] for each in places)
        cluster = Cluster(places.index(everyone.rank), endpoints, everyone.job_id)
        return cluster, dataclasses.replace(spec, backend=spec.backend._replace(hosts=hosts))

    def first_document(self) -> dict[str, Any]:
        """Until the loop begins, each rank is alone."""
        alone = {"backend": self.spec.backend._replace(hosts=(0,)), "packing": None}
        return self.spec.document() | alone

    def around_run(self) -> AbstractContextManager[None]:
        if self.loop is None or self.loop.is_over:
            raise RuntimeError(
                "a plan with min_ranks trains only inside `for step in elastic(plan, steps):`."
            )
        return self.loop.around_run()

    def call_together(self, name: str, action: Callable[[], None], save: Any = None) -> None:
        """For a call of all ranks that may be left out, or stop halfway.

        `save` has the arguments of a checkpoint's, as JSON values.
        """
        if self.loop is None:
            raise RuntimeError(
                f"in a job with min_ranks, {name} cannot come before elastic(): a rank that comes "
                "late would wait in it alone. Call it inside that loop, or after it."
            )
        self.loop.call_together(action, save)

    def require_no_loop(self, name: str) -> None:
        if self.loop and not self.loop.is_over:
            raise RuntimeError(
                f"{name} cannot be called inside elastic(): a failure would leave it half done. "
                "Call it before the loop."
            )
