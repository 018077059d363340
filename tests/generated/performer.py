"""Runs a script as one rank of a job, and holds it against the reference after every event."""

import copy
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import paddle
from training import bits, error, outcome

from paddle_collective import transpiler
from paddle_collective.transpiler import CheckpointError, TranspileError

from . import drawing
from .layers import CompiledJob, WrappedJob
from .programs import Job
from .reference import LocalSteps, Reference, SharedGradients

IS_LEGACY = paddle.__version__.startswith("2.")
FOREIGN = "checkpoint-2", "checkpoint-500"
DRIFT = "After one rank has loaded or set weights, call"
_JOBS = {"static": Job, "compiled": CompiledJob, "wrapped": WrappedJob}
# The events that make up what a model has become. The others save, load, or change no weight.
_REPLAYED = ("steps", "join", "set_on_all", "set_on_one", "synchronize", "nan", "save_ahead")


class Saved(NamedTuple):
    name: str
    reference: Reference
    history: list
    chain: list  # the names of those that its job could remove


def perform(script, ranks, folder):
    """`ranks` is a Communicator. Returns the front end that ran, or None after a refusal."""
    if words := _refusal_of(script):
        _expect(words, lambda: Job(script), TranspileError)
        return None
    performer = Performer(script, ranks, Path(folder, "checkpoints"))
    performer.perform(script.events)
    if performer.has_codec:
        # No reference knows the bits, but a job that was never saved or loaded must have the same.
        twin = Performer(script, ranks, Path(folder, "twin"))
        twin.perform(performer.history)
        assert not twin.reference.is_finite or bits(twin.ends) == bits(performer.ends)
    return script.front_end


def _refusal_of(script):
    if not (script.table == "sparse" and IS_LEGACY and script.front_end == "static"):
        return None
    options, has_momentum = script.options, script.optimizer == "momentum"
    if script.rewriter == "LocalSGD":
        return "misreads a sparse" if options["backend"] == "paddle" and has_momentum else None
    if options["backend"] == "paddle" or script.rewriter == "ShardedOptimizer":
        return "is sparse"
    takes_momentum = has_momentum and options.get("compression") in ("onebit", "topk")
    return "skip `table` too" if takes_momentum and options["accumulate_steps"] > 1 else None


def _expect(words, action, kind=RuntimeError):
    message = outcome(action, kind)
    assert message and words in message, f"expected an error with {words!r}, but got {message!r}"


class Performer:
    def __init__(self, script, ranks, folder):
        self._script, self._ranks, self._folder, self._rank = script, ranks, folder, ranks.rank
        options, self._saved, self.job = script.options, [], None
        self.has_codec = "compression" in options or "freeze_step" in options
        self._is_local, self._on_library = "k_steps" in options, options["backend"] == "paddle"
        self._is_sparse = script.table == "sparse" and IS_LEGACY
        for name in FOREIGN if self._rank == 0 else ():
            (folder / name).mkdir(parents=True)
            (folder / name / "manifest.json").write_text("{}")
        self.start_afresh()

    def perform(self, events):
        try:
            for number, (name, *arguments) in enumerate(events):
                try:
                    getattr(self, name)(*arguments)
                    self._compare()
                except Exception as failure:
                    raise AssertionError(f"event {number}, {name}, of {self._script}") from failure
                self.history += [(name, *arguments)] * (name in _REPLAYED)
            self.ends = self.job.weights()
        finally:
            self.job.close()

    def _compare(self):
        expected, found = self.reference.replicas[self._rank], self.job.weights()
        assert all(bits(self.job.weights(scope)) == bits(found) for scope in self.job.scopes)
        is_finite = [
            all(np.isfinite(v).all() for v in w.values()) for w in (expected.weights, found)
        ]
        assert is_finite[0] == is_finite[1]
        if not is_finite[0]:
            return
        if not self._is_local:
            flat = np.concatenate(list(found.values()), None)
            assert len({each.tobytes() for each in self._ranks.all_gather(flat)}) == 1
        if not self.has_codec:
            assert error(found, expected.weights) < 1e-9
            if expected.average is not None:
                np.testing.assert_allclose(self.job.training.get("mean"), expected.average, 0, 1e-9)
        elif self._script.options.get("compression") == "fp16" and self._script.optimizer != "adam":
            assert error(found, expected.weights) < 1e-2

    def _new_job(self, rewriter=None, seed=0):
        had_average = self.job is not None and self.job.has_average
        if self.job:
            self.job.close()
        self.job, self._rewriter, self._chain = (
            _JOBS[self._script.front_end](self._script, rewriter, seed).start(),
            rewriter,
            [],
        )
        if had_average:
            self.job.add_average()

    def _start_averages(self):
        last = self.job.weights()[f"w{len(self._script.hidden)}"]
        for replica in self.reference.replicas if self.job.has_average else ():
            replica.average = np.zeros_like(last)

    def _feeds(self, ahead=0):
        runs = self.reference.runs + ahead
        return [drawing.batch(self._script, runs, rank) for rank in range(self._ranks.size)]

    def _run(self, feed):
        self.job.run(feed)
        self.job.step_scheduler()

    def _save(self, keep=1):
        transpiler.save_checkpoint(self.job.plan, self._folder, keep=keep, **self.job.where)

    def _require_folder(self):
        expected = sorted([*FOREIGN, *(each.name for each in self._saved)])
        self._ranks.barrier()
        assert sorted(os.listdir(self._folder)) == expected
        assert all((self._folder / name / "manifest.json").exists() for name in FOREIGN)
        self._ranks.barrier()

    def _load(self, saved, path):
        before = [each.average for each in self.reference.replicas]
        transpiler.load_checkpoint(self.job.plan, path, **self.job.where)
        self.reference, self.history = copy.deepcopy(saved.reference), list(saved.history)
        self._chain += saved.chain
        for replica, average in zip(self.reference.replicas, before, strict=True):
            replica.average = average if replica.average is None else replica.average

    def _join_is_refused(self):
        rewriter = self._rewriter or self._script.rewriter
        return self.has_codec or self._on_library or rewriter in ("ShardedOptimizer", "MultiThread")

    # The events.

    def start_afresh(self):
        self._new_job()
        kind = LocalSteps if self._is_local else SharedGradients
        self.reference, self.history = kind(self._script, self.job.weights(), self._ranks.size), []
        self._start_averages()

    def steps(self, count):
        for _ in range(count):
            feeds = self._feeds()
            self._run(feeds[self._rank])
            self.reference.run(feeds)

    def nan(self, rank):
        feeds = self._feeds()
        feeds[rank]["x"][0, 0], feeds[rank]["mask"][0, 0] = np.nan, 1
        self._run(feeds[self._rank])
        self.reference.run(feeds)

    def join(self, counts):
        def loop():
            with transpiler.join(self.job.plan, **self.job.where):
                for step in range(counts[self._rank]):
                    self._run(self._feeds(step)[self._rank])

        if self._join_is_refused():
            return _expect("join() cannot serve", loop, TranspileError)
        loop()
        self.reference.begin_join()
        for step in range(max(counts)):
            self.reference.run(
                [step < n and feed for n, feed in zip(counts, self._feeds(), strict=True)]
            )
        return self.reference.end_join(int(np.argmax(counts)))

    def synchronize(self):
        transpiler.synchronize(self.job.plan, **self.job.where)
        self.reference.synchronize()

    def add_average(self):
        if not self.job.has_average:
            self.job.add_average()
            self._start_averages()

    def save(self, keep):
        if self.reference.has_sums and (self._is_sparse or self._on_library):
            _expect("partly accumulated", self._save, CheckpointError)
            return self._require_folder()
        self._save(keep)
        number = 1 + max((int(each.name[-6:]) for each in self._saved), default=0)
        self._chain.append(f"checkpoint-{number:06}")
        state = copy.deepcopy(self.reference), list(self.history), list(self._chain)
        self._saved.append(Saved(self._chain[-1], *state))
        own = [each for each in self._saved if each.name in self._chain]
        finite = [each.name for each in own if each.reference.is_finite]
        gone = {each.name for each in own[:-keep]} - {*finite[-1:]}
        self._saved = [each for each in self._saved if each.name not in gone]
        return self._require_folder()

    def save_ahead(self, rank):
        """One rank has made a run more, which sent nothing."""
        if self.reference.next_run_sends or self._on_library:
            return
        feeds = self._feeds()
        if rank == self._rank:
            self._run(feeds[self._rank])
        _expect("Save after the same run on all", self._save, CheckpointError)
        self._require_folder()
        if rank != self._rank:
            self._run(feeds[self._rank])
        self.reference.run(feeds)

    def resume(self, where):
        """`where` is "here", or in a new job with the "same" rewriter or an "other"."""
        if not self._saved:
            return
        others = {"GradAllReduce": "ShardedOptimizer", "ShardedOptimizer": "GradAllReduce"}
        can_change = not (self.has_codec or self._on_library or self._is_sparse)
        if where != "here":
            changes = where == "other" and can_change
            self._new_job(others.get(self._script.rewriter) if changes else None, seed=5)
            self._start_averages()
        self._load(self._saved[-1], self._folder)

    def recover(self):
        """From the newest checkpoint with no NaN."""
        finite = [each for each in self._saved if each.reference.is_finite]
        if not finite:
            return self.start_afresh()
        return self._load(finite[-1], self._folder / finite[-1].name)

    def set_on_all(self, seed, which):
        weights = drawing.new_weights(seed, which, self.job.weights())
        self.job.set(weights)
        self.reference.set(weights, range(self._ranks.size))

    def set_on_one(self, seed, which, rank, root, goes_on_to):
        weights = drawing.new_weights(seed, which, self.job.weights())
        if rank == self._rank:
            self.job.set(weights)
        self.reference.set(weights, [rank])
        if goes_on_to == "steps" and not self._on_library:
            while not self.reference.next_run_sends:
                self.steps(1)
            feeds = self._feeds()
            _expect(DRIFT, lambda: self._run(feeds[self._rank]))
            self.reference.run_into_drift(feeds)
            if self._is_local:  # the step was made, and only its meeting was not
                self.job.step_scheduler()
        elif goes_on_to == "save":
            _expect(DRIFT, self._save, CheckpointError)
            self._require_folder()
        elif goes_on_to == "join" and not self._join_is_refused():
            _expect(DRIFT, lambda: self.join([0] * self._ranks.size))
        elif goes_on_to == "synchronize" and self._is_local:
            _expect(DRIFT, self.synchronize)
        self.job.broadcast(root)
        self.reference.broadcast(root)
