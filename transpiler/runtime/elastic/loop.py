"""The loop of an elastic job."""

import atexit
import functools
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ....ops._core import RunMode, RunOutcome, prepare_run, take_outcome
from ....ops.cluster import whole_number
from ....ops.launcher import tell_launcher
from ...errors import CheckpointError
from ..checkpoint.saving import save
from ..job import Job
from ..launch import say
from ..plan import Plan, PlanOfStep
from ..programs import opened, program_of
from ..scheduler import scheduler_state
from .progress import Mark, Progress, Script
from .recovery import Recovery

_MAX_STEPS = 2**53
_LEFT_VOID = (
    "elastic() was left in a void step, so the model lacks that step, and its save was not made. "
    "Leave the loop only `if not plan.void`, and resume from the last checkpoint."
)
_LEFT_UNSAVED = (
    "elastic() was left, and a failure has cost the save in its last step. Save once more after "
    "the loop, or resume from the checkpoint before."
)


def elastic(
    plan: Plan | PlanOfStep,
    steps: int,
    *,
    start: int = 0,
    state: dict[Any, Any] | None = None,
    scope: Any = None,
) -> Iterator[int]:
    """Yield the steps from `start` to `steps`, among the ranks that are alive.

    The plan needs `min_ranks`. Run its program once in each step, on this rank's share of that
    step's batch, by `plan.rank` and `plan.size`. If `plan.void` is then true, the step is yielded
    again, with the scheduler and `state` as they were. `state` is a dict of JSON values, which a
    rank that comes late is given too. `scope` is as for `broadcast_parameters`.
    """
    steps = whole_number("steps", steps, 0, _MAX_STEPS)
    start = whole_number("start", start, 0, _MAX_STEPS)
    if not isinstance(state, dict | None):
        raise TypeError(f"state must be a dict, not {type(state).__name__}.")
    with opened(plan, scope) as (own, own_scope):
        if own.places is None:
            raise ValueError("elastic() needs a plan whose rewriter was given min_ranks=.")
        if own.places.loop:
            raise RuntimeError(
                "a plan has one elastic() loop, since a rank that comes late starts from the top. "
                "Loop over the steps of all epochs, and compute the epoch from the step."
            )
        job = Job(own, own_scope)
        if job.steps % job.spec.accumulate_steps:
            raise CheckpointError(
                "the checkpoint was saved between two updates, and a job with min_ranks cannot go "
                "on from there. Load one that was saved after a run that updates."
            )
        reopen = functools.partial(opened, plan, scope)
        optimizer = plan.optimizer if isinstance(plan, PlanOfStep) else None
        script = Script(own.main_program, state, optimizer)
        own.places.loop = loop = _Loop(reopen, job, Progress(start, job.steps), script)
    return loop.steps(steps)


class _Loop:
    def __init__(self, reopen: Any, job: Job, progress: Progress, script: Script) -> None:
        self._plan, self._opened, self._at = job.plan, reopen, progress
        self._repeats = not job.state.averaged  # replicas that update alone never go back
        self._runs_in_update = job.spec.accumulate_steps
        self._lost_save: Any = None  # the model as it was then, and the call's arguments
        self._mark = Mark(job, script)
        self._mark.set(progress)
        self._recovery = Recovery(reopen, job, progress, script)
        self._group = self._recovery.group
        self.is_over = self._is_leaving = self._is_running = self._has_finished = False
        # All members ask for the next group after this step, or have done so for the present one.
        self._change_is_due = self._is_planned = False
        self._must_regroup = self._is_incomplete = True
        # Of the present step.
        self._is_in_step = self._has_run = self._has_met = False

    def steps(self, stop: int) -> Iterator[int]:
        at = self._at
        atexit.register(self._refuse_short_end, os.getpid())
        try:
            with self._leaving_on_sigterm():
                while self._prepare_step(stop):
                    self._is_in_step, self._has_run, self._has_met = True, False, False
                    yield at.step
                    self._is_in_step = False
                    if not self._plan.void:
                        at.step += 1
                        if self._repeats and at.runs % self._runs_in_update == 0:
                            self._mark.set(at)
            tell_launcher("finished")
        finally:
            self.is_over = True

    def _refuse_short_end(self, process: int) -> None:
        """At exit, since `break` tells an iterator nothing, and its closing cannot raise."""
        is_unsaved = self._lost_save and self._lost_save[0] == self._position()
        if self._is_in_step and (self._plan.void or is_unsaved) and process == os.getpid():
            say(_LEFT_VOID if self._plan.void else _LEFT_UNSAVED)
            tell_launcher("finished")
            sys.stdout.flush()
            os._exit(1)

    def _prepare_step(self, stop: int) -> bool:
        """Returns False once all members have made the last."""
        while not self._has_finished:
            try:
                if self._change_is_due:
                    self._change_as_planned()
                if self._must_regroup or (self._repeats and self._group.own.is_broken()):
                    self._recover()
                    continue
                if self._plan.void:
                    self._go_back()
                    self._plan.void = False
                if self._is_incomplete:
                    self._complete_group()
                if self._at.step < stop:
                    self._set_mode()
                    return True
                self._finish()
            except RuntimeError:
                if self._must_regroup or not self._group.own.is_cut_short():
                    raise
                self._must_regroup = True
        self._plan.void = False
        return False

    def _change_as_planned(self) -> None:
        """The barrier keeps any member from being cut short in the round before."""
        self._change_is_due, self._is_planned = False, True
        try:
            with self._opened() as where:
                Job(*where).note_changes()
            self._group.note_leavers(self._group.ranks.each(lambda: self._is_leaving))
        finally:
            self._leave_if_asked()
        self._must_regroup = True

    def _complete_group(self) -> None:
        prepare_run(self._group.handle, RunMode.USUAL, False)  # its ops must not be void
        self._recovery.complete()
        if self._repeats:
            self._mark.set(self._at)
        self._group.report(self._at.step)
        self._is_incomplete = self._is_planned = False
        tell_launcher("member")

    def _finish(self) -> None:
        if self._at.is_overdue:
            with self._opened() as where:
                job = Job(*where)
                job.run(program_of(job.plan, lambda emit: emit.average(job.state.averaged)))
                job.accept_changes()
        self._repeat_lost_save()
        self._group.ranks.each(lambda: None)
        self._group.own.finish()
        self._has_finished = True

    def _repeat_lost_save(self) -> None:
        """No later save will make up for one in the last step."""
        if lost := next(filter(None, self._group.ranks.each(lambda: self._lost_save)), None):
            with self._opened() as where:
                if lost[0] == self._position():
                    save(Job(*where), *lost[1])
                else:
                    say("a failure has cost the loop's last save.")
        self._lost_save = None

    def _position(self) -> str:
        return json.dumps([self._at.runs, scheduler_state(self._plan.main_program)])

    def _set_mode(self) -> None:
        at, mode = self._at, RunMode.USUAL
        if self._plan.void:
            mode = RunMode.VOID
        elif at.step <= at.apart_until:
            mode = RunMode.APART
        elif at.is_overdue:
            mode = RunMode.OVERDUE
        prepare_run(self._group.handle, mode, self._is_leaving or self._group.own.has_applicant())

    def _recover(self, has_failed_round: bool = False) -> None:
        at, rounds = self._at, self._at.rounds
        self._must_regroup, self._is_incomplete, self._change_is_due = True, True, False
        at.is_overdue |= not (self._repeats or self._is_planned or at.is_fresh)
        begun = at.step if self._is_in_step else at.step - 1
        self._has_finished = not self._recovery.regroup(begun, self._leave_if_asked)
        self._must_regroup = False
        if has_failed_round and at.rounds > rounds:  # another member has completed it
            at.runs += self._repeats
            self._has_met = True
        if self._repeats and not self._has_finished and not (self._is_in_step and self._has_met):
            self._plan.void = True
            self._take_back()
        if self._is_in_step:
            self._set_mode()

    def _take_back(self) -> None:
        self._at.runs = self._mark.runs
        with self._opened():
            self._mark.restore_tensors()

    def _go_back(self) -> None:
        self._take_back()
        self._at.step = self._mark.step
        self._mark.restore_script()

    @contextmanager
    def around_run(self) -> Iterator[None]:
        if self._is_running:  # a compiled step's, which also goes through the executor
            yield
            return
        if self._has_run or not self._is_in_step:
            raise RuntimeError(
                "the program must run at most once in each step of elastic(), which repeats whole "
                "steps. Make each run a step; to evaluate, run a clone with for_test=True."
            )
        if self._is_leaving:  # perhaps only since the step began
            self._set_mode()
        self._is_running = True
        try:
            yield
        finally:
            self._is_running = False
        self._has_run, self._at.is_fresh = True, False
        self._count(take_outcome(self._group.handle))

    def _count(self, outcome: RunOutcome) -> None:
        at = self._at
        if self._plan.void:
            self._take_back()
        elif outcome is RunOutcome.VOID:
            at.runs += not self._repeats
            self._recover(has_failed_round=True)
        else:
            at.runs += 1
            if outcome is not RunOutcome.NO_ROUND:
                at.rounds, at.is_overdue, self._has_met = at.rounds + 1, False, True
                self._group.tries = 0
                self._change_is_due = outcome is RunOutcome.ROUND_BEFORE_CHANGE

    def call_together(self, action: Callable[[], None], saving: Any) -> None:
        if self.is_over:
            if self._plan.void:
                raise RuntimeError(_LEFT_VOID)
            action()
            self._lost_save = None if saving else self._lost_save
            return
        # After a failure, some members may be past this call.
        if not self._is_incomplete and self._at.step > self._at.apart_until:
            try:
                action()
                self._lost_save = None if saving else self._lost_save
                return
            except RuntimeError:
                if not self._group.own.is_cut_short():
                    raise
                self._recover()
        if saving and not self._plan.void:
            self._lost_save = self._position(), saving

    @contextmanager
    def _leaving_on_sigterm(self) -> Iterator[None]:
        """Unless the script has a handler of its own."""
        before = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or before:
            yield
            return
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_leaving", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _leave_if_asked(self) -> None:
        if self._is_leaving:
            self._group.own.leave()
            say(f"this rank has got SIGTERM, and leaves before step {self._at.step}.")
            raise SystemExit(128 + signal.SIGTERM)
