"""Hands the state to our ops, and lets checkpoints read and write it."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ....ops._core import copy_shard, shard_ranges
from ...errors import CheckpointError
from ...ir import Program
from ...ir.graph import Graph, TensorType
from ...ir.own_ops import OwnOp
from ...ir.writer import COUNTER
from ...rewrite.emitter import Emitter
from ...runtime.checkpoint.dtypes import narrowed, widened
from ...runtime.checkpoint.store import PART_BYTES, Array
from ...runtime.hooks import Hooks, Piece, Shards
from ...runtime.job import Job
from ...runtime.plan import Plan
from ...runtime.programs import program_of
from ...runtime.scopes import read
from .access import (
    refuse_saving_shards,
    require_fetchable,
    seal_shards,
    sharded,
    takes_any_velocity,
)
from .spec import CLEAR_SHARD, SETTLE_SHARD, SHOW_SHARD

_PIECE_VALUES = 1 << 20


def _on_state(emit: Emitter, op: OwnOp, *numbers: int) -> None:
    if types := sharded(emit.spec).shard_types:
        emit.add(op, emit.variables(types, types), *numbers)


class ShardHooks(Hooks):
    def start_up(self, emit: Emitter) -> None:
        types = sharded(emit.spec).shard_types
        emit.writer.drop_initialisers(types)
        stubs = emit.create({name: TensorType(type_.dtype, (1,)) for name, type_ in types.items()})
        emit.add(SHOW_SHARD, stubs or [emit.writer.full(COUNTER, 0)])  # Paddle takes no empty list
        if takes_any_velocity(emit.spec):
            seal_shards()

    def after_broadcast(self, emit: Emitter, root: int) -> None:
        _on_state(emit, SETTLE_SHARD, root)

    def check_fetches(self, plan: Plan, program: Program, fetch_list: Sequence[Any]) -> None:
        require_fetchable(sharded(plan.spec), program, fetch_list)

    def check_other(self, plan: Plan, graph: Graph, scope: Any) -> None:
        refuse_saving_shards(plan.spec, graph, scope)

    def shards(self, job: Job) -> Shards:
        return _Shards(job) if sharded(job.spec).shard_types else Shards()


class _Shards(Shards):
    def __init__(self, job: Job) -> None:
        self._job, self._spec, [self._handle] = job, sharded(job.spec), job.handles
        self.types = self._spec.shard_types
        self._numbers = {name: number for number, name in enumerate(self.types)}

    def ranges(self) -> dict[str, range]:
        own = zip(self.types, shard_ranges(self._handle), strict=True)
        return {name: range(first, first + count) for name, (first, count) in own}

    def settle(self) -> None:
        self._job.run(program_of(self._job.plan, lambda emit: _on_state(emit, SETTLE_SHARD, -1)))

    def read(self) -> Iterator[Piece]:
        scope = self._job.scopes[0]
        half_floats = functools.lru_cache(1)(lambda name: read(scope, name).reshape(-1))
        for pieces in self._empty_pieces():
            try:
                self._copy(pieces, into_shard=False)
            except RuntimeError as error:
                raise CheckpointError(str(error)) from error
            for name, first, values in pieces:
                if parameter := self._spec.masters.get(name):
                    _follow(values, half_floats(parameter)[first : first + len(values)])
            yield from pieces

    def load(self, batches: Iterable[list[Piece]]) -> None:
        self._job.run(program_of(self._job.plan, lambda emit: _on_state(emit, CLEAR_SHARD)))
        for pieces in batches:
            self._copy(pieces, into_shard=True)

    def _copy(self, pieces: list[Piece], into_shard: bool) -> None:
        numbered = [(self._numbers[name], first, values) for name, first, values in pieces]
        copy_shard(self._handle, numbered, into_shard)

    def _empty_pieces(self) -> Iterator[list[Piece]]:
        """In the order of the swap file, which has all of a value's state in one place."""
        ranges, pieces, size = self.ranges(), list[Piece](), 0
        for rule in self._spec.updated_by.values():
            own = ranges[rule.state[0]] if rule.state else range(0)
            for first in own[::_PIECE_VALUES]:
                for name in rule.state:
                    values = np.empty(min(_PIECE_VALUES, own.stop - first), self.types[name].dtype)
                    pieces.append((name, first, values))
                    size += values.nbytes
                if size >= PART_BYTES // 4:
                    yield pieces
                    pieces, size = [], 0
        if pieces:
            yield pieces


def _follow(master: Array, parameter: Array) -> None:
    """As the next update would: Paddle's own ops take a master copy as it is."""
    is_stale = narrowed(master, parameter.dtype) != parameter
    master[is_stale] = widened(parameter[is_stale])
