"""Carries a codec's state from one group to the next. What a lost rank had is lost."""

from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from ....ops._core import add_between_steps, codec_pieces
from ...ir import Program
from ...ir.graph import TensorType
from ...ir.writer import COUNTER
from ...rewrite.emitter import CODEC_STATE_KEY, CODEC_STEPS_KEY, KEEP_CODEC_STATE
from ..checkpoint.unsent import OF_EACH_WORKER, pieces_of
from ..job import Job
from ..programs import program_of
from ..scopes import read
from .group import Group

# By kind and parameter: each part's first value, and its values.
_Parts = dict[tuple[str, str], list[tuple[int, NDArray[Any]]]]


class Residuals:
    def __init__(self) -> None:
        self._held: _Parts | None = None  # between two groups
        self._programs: dict[int, Program] = {}  # by the size of the state

    def take_out(self, job: Job) -> None:
        """While the plan is still that of the old group."""
        if self._held is not None:
            return
        self._held = defaultdict(list)
        if pieces := list(pieces_of(job, job.plan.rank)):
            state = read(job.scopes[0], f"{job.plan.key}{CODEC_STATE_KEY}")[_copy_in_use(job)]
            for kind, name, first, place in pieces:
                self._held[kind, name].append((first, state[place]))

    def drop(self) -> None:
        self._held = {}

    def share_out(self, job: Job, group: Group) -> None:
        """All members call it."""
        if (packing := job.spec.packing) and self._held is not None:
            places = defaultdict(list)
            for kind, name, first, place in pieces_of(job, job.plan.rank):
                places[kind, name].append((first, place))
            sizes: dict[tuple[str, str], int] = defaultdict(int)
            names = packing.names
            for member in range(packing.setup.members):
                for kind, tensor, first, count, _ in codec_pieces(packing.setup, member):
                    sizes[kind, names[tensor]] = max(sizes[kind, names[tensor]], first + count)
            has_factors = group.ranks.each(lambda: any(k == "factor" for k, _ in self._held or ()))
            gives_factors = has_factors[job.plan.rank] and not any(has_factors[: job.plan.rank])
            state = np.zeros((2, packing.state_size if places else 0), "float32")
            in_use = state[_copy_in_use(job)]
            for (kind, name), size in sizes.items():
                whole = np.zeros(size, "float32")
                if kind != "factor" or gives_factors:
                    for first, values in self._held.get((kind, name), ()):
                        whole[first:][: len(values)] = values
                if kind not in OF_EACH_WORKER:
                    add_between_steps(group.handle, whole)
                for first, place in places.get((kind, name), ()):
                    in_use[place] = whole[first:][: place.stop - place.start]
            self._hand_to_ops(job, state)
        self._held = None

    def _hand_to_ops(self, job: Job, state: NDArray[Any]) -> None:
        types = {f"{job.plan.key}{CODEC_STEPS_KEY}": COUNTER}
        if state.size:
            types[name := f"{job.plan.key}{CODEC_STATE_KEY}"] = TensorType("float32", state.shape)
            job.scopes[0].var(name).get_tensor().set(state, paddle.CPUPlace())
        if state.size not in self._programs:
            self._programs[state.size] = program_of(
                job.plan, lambda emit: emit.add(KEEP_CODEC_STATE, emit.variables(types, types))
            )
        job.run(self._programs[state.size])


def _copy_in_use(job: Job) -> int:
    return int(read(job.scopes[0], f"{job.plan.key}{CODEC_STEPS_KEY}").item() % 2)
