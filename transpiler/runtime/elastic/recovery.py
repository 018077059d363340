"""Brings a new group to the point where it can train.

That takes two stages. Inside the call in which a failure shows, those that have the model agree on
the last round. Then, before the loop's next step, newcomers are given all that they lack.
"""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import paddle

from ....ops._core import resume
from ...analysis.roles import Role
from ..job import Job
from ..plan import Plan
from ..scopes import read
from .copying import copy_tensors
from .group import Group
from .progress import Progress, Script
from .residuals import Residuals
from .start import Start


class _Report(NamedTuple):
    rounds: int
    step: int  # the last that it has begun
    is_overdue: bool


class Recovery:
    def __init__(
        self,
        opened: Callable[[], AbstractContextManager[tuple[Plan, Any]]],
        job: Job,
        progress: Progress,
        script: Script,
    ) -> None:
        plan = job.plan
        assert plan.places
        job.note_changes()
        self._opened, self._progress, self._script = opened, progress, script
        self._start, self._residuals = Start(job, plan.places), Residuals()
        self.group = Group(plan, plan.places, job.handles[0])
        self._donor = 0

    def regroup(self, step: int, while_waiting: Callable[[], None]) -> bool:
        """`step` is the last that this rank has begun. Returns False if the job has finished."""
        with self._opened() as where:
            self._residuals.take_out(Job(*where))
            while self.group.regroup(while_waiting):
                try:
                    self._catch_up(Job(*where), step)
                    return True
                except RuntimeError:
                    if not self.group.own.is_cut_short():
                        raise
        return False

    def _catch_up(self, job: Job, step: int) -> None:
        own, members = self._progress, self.group.members
        report = _Report(own.rounds, max(step, own.apart_until), own.is_overdue)
        reports = enumerate(self.group.ranks.each(lambda: report))
        holders = {rank: _Report(*each) for rank, each in reports if members[rank].has_state}
        self._donor = max(holders, key=lambda rank: holders[rank][:2])
        rounds = holders[self._donor].rounds
        if any(each.rounds < rounds for each in holders.values()):
            is_behind = job.plan.rank in holders and own.rounds < rounds
            # What the script sets, each sets by itself.
            entries = (each for each in job.shared if each.role is not Role.CONSTANT)
            copy_tensors(job, self.group, entries, self._donor, is_behind, is_atomic=True)
            for each in (each for each in job.shared if is_behind and each.role is Role.SNAPSHOT):
                values = read(job.scopes[0], each.name)
                job.scopes[0].find_var(each.source).get_tensor().set(values, paddle.CPUPlace())
            own.rounds = rounds if is_behind else own.rounds
        if job.state.averaged:
            own.apart_until = max(each.step for each in holders.values())
            own.is_overdue = any(each.is_overdue for each in holders.values())
            self._restart(job)

    def _restart(self, job: Job) -> None:
        resume(self.group.handle, self._progress.runs, [])
        if job.state.averaged:
            job.run_often("start-up", job.plan.hooks.start_up)
            job.accept_changes()

    def complete(self) -> None:
        """Between two steps. It raises if the group ends meanwhile."""
        if not all(each.has_state for each in self.group.members):
            with self._opened() as where:
                script = self._hand_over(Job(*where))
            if script:
                self._script.restore(script)
                self.group.own.note_state()
        with self._opened() as where:
            self._residuals.share_out(job := Job(*where), self.group)
            self._restart(job)

    def _hand_over(self, job: Job) -> Any:
        """Returns to a newcomer what its script is to be given."""

        def describe() -> Any:
            if job.plan.rank != self._donor:
                return None
            return dataclasses.asdict(self._progress), self._script.save(), job.checkpoints

        progress, script, checkpoints = self.group.ranks.each(describe)[self._donor]
        is_fresh, is_new = progress["is_fresh"], not self.group.members[job.plan.rank].has_state
        if (loaded := max(self.group.ranks.each(self._runs_loaded))) > progress["runs"]:
            raise RuntimeError(
                f"the ranks that have the model were cut off after {progress['runs']} steps, and a "
                f"newcomer has loaded a checkpoint of {loaded}. Start the job again, from that."
            )
        if is_fresh:
            self._start.require_alike(self.group)
        local = [each for each in job.local if each.role not in (Role.COUNTER, Role.UNSHARED)]
        has_resumed = is_fresh and progress["runs"] > 0  # so each has its own from the checkpoint
        entries = job.shared if has_resumed else job.shared + local
        copy_tensors(job, self.group, entries, self._donor, is_new, is_atomic=False)
        if is_new:
            vars(self._progress).update(progress)
            job.checkpoints[:] = checkpoints
            if not is_fresh:
                self._residuals.drop()
        return script if is_new else None

    def _runs_loaded(self) -> int:
        return self._progress.runs if self._progress.is_fresh else 0
