"""Compares all values that replicas must have in common, between two steps."""

from collections import Counter
from collections.abc import Collection

import numpy as np
import xxhash

from ....ops._core import Occasion, was_set
from ...analysis.roles import Role, influencing
from ...ir import adapter_for
from ...plan.state import Entry
from ..job import Job
from ..programs import program_of
from ..scheduler import rate_name
from ..scopes import checksum, read
from .dtypes import widened
from .store import Array
from .together import Together, together

# As in csrc/core/replica/drift.cc.
_ROUNDING = {"float16": 2**-9, "bfloat16": 2**-6, "float32": 2**-16, "float64": 2**-45}


def check_weights(job: Job, occasion: Occasion) -> None:
    """The drift check, in full. Of averaged parameters it compares the snapshots."""
    job.note_changes()
    rate, weights = (
        rate_name(job.plan.main_program),
        (Role.TRAINED, Role.CONSTANT, Role.SNAPSHOT, Role.ADDED),
    )
    kept = [each for each in job.shared if each.role in weights and each.name != rate]
    kept = [each for each in kept if each.name not in job.state.gained]
    with together(job, occasion) as ranks:
        if drift := find_drift(job, ranks, differing(job, ranks, kept)):
            raise RuntimeError(drift)


def differing(job: Job, ranks: Together, kept: Collection[Entry]) -> dict[Entry, int]:
    """Those that are not equal everywhere, each with a replica that differs from the first."""
    if job.spec.replicas == 1:
        return {}

    own = [[checksum(scope, each.name) for each in kept] for scope in job.scopes]
    totals = ranks.each(lambda: [xxhash.xxh3_64_hexdigest(repr(each).encode()) for each in own])
    if len({total for threads in totals for total in threads}) == 1:
        return {}
    first, *others = (sums for threads in ranks.each(lambda: own) for sums in threads)
    odd: dict[Entry, int] = {}
    for replica, sums in enumerate(others, 1):
        for each, expected, found in zip(kept, first, sums, strict=True):
            if found != expected:
                odd.setdefault(each, replica)
    return odd


def may_differ(job: Job, kept: Collection[Entry]) -> set[Entry]:
    """State that no parameter depends on, such as the counter of a moving average that one rank
    evaluates with; and the bytes of an RNN's dropout.
    """
    if not (state := {each for each in kept if each.role is Role.STATE}):
        return set()
    main, spec = job.plan.main_program, job.spec
    variables = adapter_for(main).read(main).variables
    sources = influencing(variables[name] for name in spec.state.with_role(Role.TRAINED))
    return {
        each
        for each in state
        if variables.get(each.name) not in sources or spec.state.types[each.name].dtype == "uint8"
    }


def find_drift(job: Job, ranks: Together, odd: dict[Entry, int]) -> str | None:
    """What rounding explains is taken from the first replica instead. Otherwise nothing changes."""
    types = job.state.types
    # Constants first: if the learning rate differs, it is why the parameters do.
    for each in sorted(odd, key=lambda each: each.role is not Role.CONSTANT):
        if each.role not in (Role.TRAINED, Role.STATE) or not types[each.name].is_float:
            return _describe(job, each.name, odd[each])
    if not odd:
        return None
    names = [each.name for each in sorted(odd, key=lambda each: each.role is not Role.TRAINED)]
    own = [{name: read(scope, name) for name in names} for scope in job.scopes]
    if name := _set_on_some(job, ranks, own):
        return _describe(job, name, next(odd[each] for each in odd if each.name == name))
    job.run(program_of(job.plan, lambda emit: emit.broadcast(names, 0)))
    apart = [
        (names.index(name), replica)
        for replica, scope, values in zip(job.replicas, job.scopes, own, strict=True)
        for name in names
        if not _is_near(values[name], read(scope, name), _ROUNDING[types[name].dtype])
    ]
    if not (found := [each for of_rank in ranks.each(lambda: apart[:1]) for each in of_rank]):
        return None
    for scope, place, values in zip(job.scopes, job.places, own, strict=True):
        for name in names:
            scope.find_var(name).get_tensor().set(values[name], place)
    number, replica = min(found)
    return _describe(job, names[number], replica)


def _set_on_some(job: Job, ranks: Together, own: list[dict[str, Array]]) -> str | None:
    """Such a change is no rounding, however small it is."""
    followed = [(at, name) for at, name in enumerate(job.state.trained_alike) if name in own[0]]
    here = [
        [name for at, name in followed if was_set(handle, at, values[name].tobytes())]
        for handle, values in zip(job.handles, own, strict=False)
    ]
    counts = Counter(
        name for of_rank in ranks.each(lambda: here) for each in of_rank for name in each
    )
    return next((name for name, count in counts.items() if count < job.spec.replicas), None)


def _is_near(own: Array, first: Array, allowance: float) -> bool:
    own, first = widened(own), widened(first)
    largest = np.abs(first[np.isfinite(first)]).max(initial=0)
    return own.shape == first.shape and np.allclose(own, first, 0, allowance * largest, True)


def _describe(job: Job, name: str, replica: int) -> str:
    noun = "rank" if job.spec.threads == 1 else "replica"
    return (
        f"the replicas have drifted apart: `{name.partition('@')[0]}` differs between {noun} 0 and "
        f"{noun} {replica}. After one rank has loaded or set weights, call "
        "broadcast_parameters(plan) on every rank; in a fleet script, plan_of() is the plan. Step "
        "a learning-rate scheduler on every rank alike."
    )
