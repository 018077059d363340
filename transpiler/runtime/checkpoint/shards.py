"""The optimizer's state, where the job that saves or the one that loads has it in shards.

It is stored by variable, so that it can be cut anew. It passes through memory a file at a time.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ....ops._core import fail_team
from ...analysis.roles import Role
from ...errors import CheckpointError
from ..hooks import Piece
from ..job import Job
from .dtypes import narrowed, stored_as, widened
from .store import Array, Part, Stored


def shard_tensors(job: Job) -> Iterator[tuple[str, Array]]:
    return ((f"shard/{first}/{name}", values) for name, first, values in job.shards.read())


def is_state(job: Job, key: str) -> bool:
    """Whether a stored tensor is for `ShardLoader`, and for nothing else."""
    kind, _, name = key.partition("/")
    return kind == "shard" or (kind == "variable" and name in job.shards.types)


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
        types = self._types = job.state.types
        state = (name for name in job.state.with_role(Role.STATE) if name not in job.shards.types)
        whole = {name: range(types[name].elements) for name in state}
        self._wanted = whole | job.shards.ranges()
        self._parts = [part for part in stored.parts() if any(self._overlaps(part))]
        self.whole: dict[str, Array] = {}  # what a job without shards takes, by key
        found = defaultdict(list)
        for part in self._parts:
            for name, first, values in self._pieces(part):
                found[name].append(range(first, first + len(values)))
                if name in whole:
                    self._assemble(name, first, narrowed(values, types[name].dtype))
        # A master copy that the program has no variable for may be absent, and is then made anew.
        for name in (*found, *filter(types.__contains__, job.shards.types)):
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

    def _pieces(self, part: Part) -> Iterator[Piece]:
        tensors = self._stored.read(part)
        for key, both in self._overlaps(part):
            name, first = place_of(key)
            if not self._fits(key, tensors[key]):
                raise self._stored.misfit(key)
            yield name, both.start, tensors[key].reshape(-1)[both.start - first : both.stop - first]

    def _fits(self, key: str, values: Array) -> bool:
        name, first = place_of(key)
        type_ = self._types.get(name) or self._job.shards.types[name]
        dtype = stored_as(type_.dtype)
        if key.startswith("shard/") and dtype != "float64":
            dtype = "float32"
        return values.dtype == dtype and first + values.size <= type_.elements

    def apply(self) -> None:
        shards = self._job.shards
        shards.load(
            [
                (name, at, widened(each, shards.types[name].dtype))
                for name, at, each in self._pieces(part)
            ]
            for part in self._parts
        )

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
            fail_team(str(job.plan.key), reason)
            # Nor may Paddle's own files get the mixture.
            for name in job.shards.types:
                job.scopes[0].find_var(name).get_tensor().set(np.zeros(1, "int32"), job.places[0])
            if isinstance(error, CheckpointError):
                raise CheckpointError(reason) from error
            raise
