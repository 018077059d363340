"""Hands the state to our ops, and follows the weights that a script sets between two steps.

csrc/core/algorithms/local_sgd.cc says how. Where Paddle's ops serve, the same is done here.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ....ops._core import expect_changes
from ...ir.own_ops import OwnOp
from ...rewrite.emitter import Emitter
from ...runtime.hooks import Hooks
from ...runtime.job import Job
from ...runtime.plan import Plan
from ...runtime.scopes import handle_in, read
from .spec import SNAPSHOT, VELOCITY, LocalSgdSpec

KEEP_SNAPSHOTS = OwnOp("keep_snapshots")
NOTE_SET_PARAMETERS = OwnOp("note_set_parameters")
ACCEPT_PARAMETERS = OwnOp("accept_parameters")
FINISH_JOIN = OwnOp("finish_local_join", writes=True)

_TENSORS_SAMPLED = 8


class _AsLeft(NamedTuple):
    checksums: dict[str, int]
    is_whole: bool


class LocalSgdHooks(Hooks):
    def start_up(self, emit: Emitter) -> None:
        if not emit.spec.backend.library:
            names = emit.spec.state.of_kind(SNAPSHOT) + emit.spec.state.of_kind(VELOCITY)
            emit.add(KEEP_SNAPSHOTS, emit.variables(names))

    def after_broadcast(self, emit: Emitter, root: int) -> None:
        self.start_up(emit)

    def finish_join(self, emit: Emitter) -> None:
        state = emit.spec.state
        emit.add(FINISH_JOIN, emit.variables(dict.fromkeys(state.averaged + state.broadcast)))

    def expect_changes(self, plan: Plan, scope: Any) -> None:
        life = plan.life_in(scope)
        if handle := handle_in(scope, plan):
            with suppress(RuntimeError):  # in a forked child, which trains no more
                expect_changes(handle)
        elif life.of_algorithm and not life.of_algorithm.is_whole:
            life.of_algorithm = _checksums(plan, scope, is_whole=True)

    def accept_changes(self, job: Job) -> None:
        if not job.spec.backend.library:
            return _run(job, ACCEPT_PARAMETERS)
        job.plan.life_in(job.scopes[0]).of_algorithm = _checksums(job.plan, job.scopes[0])

    def note_changes(self, job: Job) -> None:
        if not job.spec.backend.library:
            return _run(job, NOTE_SET_PARAMETERS)
        scope, life = job.scopes[0], job.plan.life_in(job.scopes[0])
        before = life.of_algorithm or _AsLeft({}, False)  # at first, all count as set
        life.of_algorithm = now = _checksums(job.plan, scope, before.is_whole)
        changed = {
            name for name, each in now.checksums.items() if each != before.checksums.get(name)
        }
        if changed and len(now.checksums) < len(job.state.averaged):  # the rest may have too
            changed = set(job.state.averaged)
        for each in (each for each in job.state.entries if each.source in changed):
            values = read(scope, each.source)
            values = values if each.key.startswith(SNAPSHOT) else np.zeros_like(values)
            scope.find_var(each.name).get_tensor().set(values, job.places[0])


def _run(job: Job, op: OwnOp) -> None:
    job.run_often(op.name, lambda emit: emit.add(op, emit.variables(job.state.averaged)))


def _checksums(plan: Plan, scope: Any, is_whole: bool = False) -> _AsLeft:
    """An outer optimizer would enlarge any change. Each read of a device makes the host wait."""
    spec = plan.spec
    assert isinstance(spec, LocalSgdSpec)
    names, sums = spec.state.averaged, {}
    is_whole |= spec.has_outer_optimizer and plan.is_for_cpu
    takes_all = is_whole or spec.has_outer_optimizer
    for name in names if takes_all else names[:: -(-len(names) // _TENSORS_SAMPLED) or 1]:
        tensor = scope.find_var(name).get_tensor()
        part = tensor if is_whole or not tensor.shape() else tensor._slice(0, 1)
        sums[name] = xxhash.xxh3_64_intdigest(np.array(part).tobytes())
    return _AsLeft(sums, is_whole)
