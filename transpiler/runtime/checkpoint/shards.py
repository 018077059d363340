"""The optimizer's state, where the job that saves or the one that loads has it in shards.

It is stored by variable, so that it can be cut anew. It passes through memory a file at a time.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ....ops._core import copy_shard, fail_team, shard_ranges
from ...analysis import Role
from ...errors import CheckpointError
from ..programs import executor_for, settling_program
from ..scopes import read
from .dtypes import narrowed, stored_as, widened
from .job import Job
from .store import PART_BYTES, Array, Part, Stored

_PIECE_VALUES = 1 << 20


def settle(job: Job, clear: bool) -> None:
    """Make the shard hold what has been put in the scope since the last step, or else zeros."""
    if job.sharded:
        executor_for(job.plan).run(settling_program(job.plan, clear), scope=job.scopes[0])


def _own_ranges(job: Job) -> dict[str, range]:
    ranges = shard_ranges(job.handles[0]) if job.sharded else []
    return {name: range(at, at + n) for name, (at, n) in zip(job.sharded, ranges, strict=True)}


def shard_tensors(job: Job) -> Iterator[tuple[str, Array]]:
    names = list(job.sharded)
    masters = job.decisions.sharding.masters if job.decisions.sharding else {}
    half_floats = functools.lru_cache(1)(lambda name: read(job.scopes[0], name).reshape(-1))
    for pieces in _empty_pieces(job):
        try:
            copy_shard(job.handles[0], pieces, False)
        except RuntimeError as error:
            raise CheckpointError(str(error)) from error
        for number, first, values in pieces:
            if parameter := masters.get(names[number]):
                _follow(values, half_floats(parameter)[first : first + len(values)])
            yield f"shard/{first}/{names[number]}", values


def _follow(master: Array, parameter: Array) -> None:
    """As the next update would: Paddle's own ops take a master copy as it is."""
    is_stale = narrowed(master, parameter.dtype) != parameter
    master[is_stale] = widened(parameter[is_stale])


def _empty_pieces(job: Job) -> Iterator[list[tuple[int, int, Array]]]:
    """In the order of the swap file, which has all of a value's state in one place."""
    ranges, numbers = _own_ranges(job), {name: n for n, name in enumerate(job.sharded)}
    pieces, size = [], 0
    for rule in job.decisions.sharding.rules.values() if job.decisions.sharding else ():
        own = ranges[rule.state[0]] if rule.state else range(0)
        for first in own[::_PIECE_VALUES]:
            for name in rule.state:
                values = np.empty(min(_PIECE_VALUES, own.stop - first), job.sharded[name].dtype)
                pieces.append((numbers[name], first, values))
                size += values.nbytes
            if size >= PART_BYTES // 4:
                yield pieces
                pieces, size = [], 0
    if pieces:
        yield pieces


def is_state(job: Job, key: str) -> bool:
    """Whether a stored tensor is for `ShardLoader`, and for nothing else."""
    kind, _, name = key.partition("/")
    return kind == "shard" or (kind == "variable" and name in job.sharded)


def place_of(key: str) -> tuple[str, int]:
    kind, _, rest = key.partition("/")
    first, name = rest.split("/", 1) if kind == "shard" else (0, rest)
    return name, int(first)


def _cover(pieces: list[range], wanted: range) -> bool:
    reached = wanted.start
    for piece in sorted(pieces, key=lambda piece: piece.start):
        if piece.start <= reached:
            reached = max(reached, piece.stop)
    return reached >= wanted.stop


class ShardLoader:
    """Checks all the files that this rank needs. Only `apply` changes anything."""

    def __init__(self, job: Job, stored: Stored) -> None:
        self._job, self._stored = job, stored
        types = self._types = job.decisions.types
        whole = {name: range(types[name].elements) for name in job.decisions.with_role(Role.STATE)}
        self._wanted = whole | _own_ranges(job)
        self._parts = [part for part in stored.parts() if any(self._overlaps(part))]
        self.whole: dict[str, Array] = {}  # what a job without shards takes, by key
        found = defaultdict(list)
        for part in self._parts:
            for name, first, values in self._pieces(part):
                found[name].append(range(first, first + len(values)))
                if name in whole:
                    self._assemble(name, first, narrowed(values, types[name].dtype))
        # A master copy that the program has no variable for may be absent, and is then made anew.
        for name in (*found, *filter(types.__contains__, job.sharded)):
            if not _cover(found[name], self._wanted[name]):
                raise stored.misfit(name)

    def _assemble(self, name: str, first: int, values: Array) -> None:
        if (key := f"variable/{name}") not in self.whole:
            self.whole[key] = np.zeros(self._types[name].shape, values.dtype)
        self.whole[key].reshape(-1)[first : first + len(values)] = values

    def _overlaps(self, part: Part) -> Iterator[tuple[str, range]]:
        for key, count in self._stored.sizes(part).items():
            if is_state(self._job, key):
                name, first = place_of(key)
                wanted = self._wanted.get(name, range(0))
                if both := range(max(first, wanted.start), min(first + count, wanted.stop)):
                    yield key, both

    def _pieces(self, part: Part) -> Iterator[tuple[str, int, Array]]:
        tensors = self._stored.read(part)
        for key, both in self._overlaps(part):
            name, first = place_of(key)
            if not self._fits(key, tensors[key]):
                raise self._stored.misfit(key)
            yield name, both.start, tensors[key].reshape(-1)[both.start - first : both.stop - first]

    def _fits(self, key: str, values: Array) -> bool:
        name, first = place_of(key)
        type_ = self._types.get(name) or self._job.sharded[name]
        dtype = stored_as(type_.dtype)
        if key.startswith("shard/") and dtype != "float64":
            dtype = "float32"
        return values.dtype == dtype and first + values.size <= type_.elements

    def apply(self) -> None:
        job, numbers = self._job, {name: n for n, name in enumerate(self._job.sharded)}
        settle(job, clear=True)
        for part in self._parts:
            pieces = [
                (numbers[name], first, widened(values, job.sharded[name].dtype))
                for name, first, values in self._pieces(part)
            ]
            copy_shard(job.handles[0], pieces, True)

    @contextmanager
    def failing_the_job(self) -> Iterator[None]:
        """The files were whole a moment ago, and the state that they replace is gone."""
        job = self._job
        try:
            yield
        except BaseException as error:
            reason = (
                f"only a part of a checkpoint has been loaded: {error} Run the startup program "
                "again on every rank, and load a checkpoint."
            )
            fail_team(str(job.plan._key), reason)
            # Nor may Paddle's own files get the mixture.
            for name in job.sharded:
                job.scopes[0].find_var(name).get_tensor().set(np.zeros(1, "int32"), job.places[0])
            if isinstance(error, CheckpointError):
                raise CheckpointError(reason) from error
            raise
