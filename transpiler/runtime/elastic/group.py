"""The present members of an elastic job, and the way to the next ones."""

import time
from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

from ....ops import CommunicationError, _core, settings
from ....ops._core import Occasion, Regrouping
from ..checkpoint.together import Together
from ..launch import say
from ..plan import Plan
from .places import Places

_SECONDS_BETWEEN_WARNINGS = 30
_MOST_TRIES = 5  # of the same members, with no step between


class Member(NamedTuple):
    id: int
    place: int
    has_state: bool


class Group:
    def __init__(self, plan: Plan, places: Places, handle: int) -> None:
        self._plan, self._places, self.handle = plan, places, handle
        self.members: list[Member] = []
        self._reported: list[Member] = []
        self._fates: dict[int, str] = {}  # of those that are known to have ended
        self._since: float | None = None  # when the change began that is not yet reported
        self.tries = 0
        cluster, spec, silence = places.cluster, places.spec, settings.choose_silence()
        terms = [*spec.terms, f"hosts {spec.backend.hosts}", f"{settings.SILENCE}={silence}"]
        where = cluster.rank, list(cluster.endpoints), cluster.job_id
        self.own = _core.Member(*where, spec.min_ranks or 1, places.root, terms, silence)

    @property
    def ranks(self) -> Together:
        return Together.through(self._plan.rank, self.handle, Occasion.ELASTIC)

    def regroup(self, while_waiting: Callable[[], None]) -> bool:
        """Gives the plan the next members. Returns False if these have finished instead."""
        self._since = self._since or time.monotonic()
        while self._await_view(while_waiting):
            plan = self._plan
            self._take_members([Member(*each) for each in self.own.members()])
            dead = (each.id for each in self._reported if self.own.has_died(each.id))
            self._fates = dict.fromkeys(dead, "has died") | self._fates
            places = [each.place for each in self.members]
            plan.cluster, plan.spec = self._places.of_members(plan.spec, places)
            plan.rank = plan.cluster.rank
            _core.add_plan(str(plan.key), plan.spec.document())
            try:
                self.own.connect(self.handle, plan.timeout)
                return True
            except RuntimeError:
                if not self.own.is_cut_short():
                    raise
        return False

    def _await_view(self, while_waiting: Callable[[], None]) -> bool:
        self.own.get_ready()
        began, warnings, place = time.monotonic(), 0, self._places.cluster.rank
        while (outcome := self.own.await_view()) is Regrouping.WAITING:
            while_waiting()
            if (waited := time.monotonic() - began) >= self._plan.timeout:
                why = self.own.explain_wait()
                self.own.leave()
                raise CommunicationError(
                    f"timeout: rank {place} has waited {self._plan.timeout:g} s for a group: {why} "
                    "Start the missing ranks sooner, or raise timeout= or "
                    "PADDLE_COLLECTIVE_TIMEOUT."
                )
            if waited >= 1 + warnings * _SECONDS_BETWEEN_WARNINGS:
                warnings += 1
                say(f"rank {place} waits for a group: {self.own.explain_wait()}")
        if outcome is Regrouping.TOO_LATE:
            say(f"the job has made its last step without rank {place}, which now exits.")
            raise SystemExit(0)
        return outcome is Regrouping.INSTALLED

    def _take_members(self, members: list[Member]) -> None:
        are_same = [each.id for each in members] == [each.id for each in self.members]
        self.members, self.tries = members, self.tries * are_same + 1
        if self.tries > _MOST_TRIES:
            raise CommunicationError(
                f"the same {len(members)} ranks have failed {_MOST_TRIES} times in a row to make a "
                f"step. The last cause: {self.own.why_view_ended()} See the other ranks' logs too."
            )

    def note_leavers(self, by_rank: list[bool]) -> None:
        self._fates |= {each.id: "has left" for each in compress(self.members, by_rank)}

    def report(self, step: int) -> None:
        """One line for all that has changed since the last."""
        before, now = {each.id for each in self._reported}, {each.id for each in self.members}
        endpoints = self._places.cluster.endpoints
        gone = (each for each in self._reported if each.id not in now)
        events = [(each, self._fates.get(each.id, "was cut off")) for each in gone]
        events += (
            (each, "has joined")
            for each in self.members
            if before and not (each.id in before and each.has_state)
        )
        what = ", ".join(f"rank {e.place} ({endpoints[e.place]}) {verb}" for e, verb in events)
        if before or step or len(now) < len(endpoints):
            what = what or ("a connection was lost" if before else "this rank begins")
            seconds = time.monotonic() - (self._since or 0)
            line = (
                f"{what}. {len(now)} of {len(endpoints)} ranks go on from step {step}, after "
                f"{seconds:.2f} s."
            )
            say(line)
            if before:
                self.own.note_change(line)
        self._reported, self._fates, self._since = self.members, {}, None
