"""A job starts with one rank's values. This makes sure that it loses no other's."""

from ...analysis.roles import Role
from ..job import Job
from ..scheduler import rate_name
from ..scopes import checksum, has_value
from .group import Group
from .places import Places


def note_start_up(job: Job) -> None:
    assert job.plan.places
    job.plan.places.started_with = _checksums(job)


def _checksums(job: Job) -> dict[str, str]:
    # From a checkpoint, each replica may have trained values of its own.
    entries = [e for e in job.local if e.role is Role.TRAINED and job.steps == 0] + job.shared
    scope, rate = job.scopes[0], rate_name(job.plan.main_program)
    names = (e.name for e in entries if not e.source and e.name not in job.state.gained)
    return {n: checksum(scope, n) for n in names if n != rate and has_value(scope, n)}


class Start:
    def __init__(self, job: Job, places: Places) -> None:
        self._now, self._is_chosen = _checksums(job), places.root >= 0
        self._changed = [n for n, each in self._now.items() if each != places.started_with.get(n)]

    def require_alike(self, group: Group) -> None:
        """In all that any script has set since the startup program."""
        if self._is_chosen:
            return
        changed = sorted(
            {name for each in group.ranks.each(lambda: self._changed) for name in each}
        )
        first, *others = group.ranks.each(lambda: list(map(self._now.get, changed)))
        for member, own in zip(group.members[1:], others, strict=True):
            for name in (name for at, name in enumerate(changed) if own[at] != first[at]):
                raise RuntimeError(
                    f"the replicas have drifted apart: before elastic(), `{name}` differs between "
                    f"rank {group.members[0].place} and rank {member.place}. After one rank has "
                    "loaded or set weights, call broadcast_parameters(plan) on every rank."
                )
