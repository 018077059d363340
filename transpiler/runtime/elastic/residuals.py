"""Carries a codec's state from one group to the next. What a lost rank had is lost.

Where the workers change, each gets the mean of what the others owed, so the model is owed the same.
"""

from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from ....ops._core import add_between_steps, codec_pieces
from ...codecs.packing import workers_of
from ...ir.graph import TensorType
from ...ir.writer import COUNTER
from ...rewrite.emitter import CODEC_STATE_KEY, CODEC_STEPS_KEY, KEEP_CODEC_STATE
from ..checkpoint.unsent import OF_EACH_WORKER, pieces_of
from ..job import Job
from ..scopes import read
from .group import Group

# By kind and parameter: each part's first value, and its values.
_Parts = dict[tuple[str, str], list[tuple[int, NDArray[Any]]]]


class Residuals:
    def __init__(self) -> None:
        self._held: _Parts | None = None  # between two groups
        self._share = 0.0  # that this rank had in the mean, when it held those

    def take_out(self, job: Job) -> None:
        """While the plan is still that of the old group."""
        if self._held is not None:
            return
        self._held, self._share = defaultdict(list), _share_of(job)
        if pieces := list(pieces_of(job, job.plan.rank)):
            state = read(job.scopes[0], f"{job.plan.key}{CODEC_STATE_KEY}")[_copy_in_use(job)]
            for kind, name, first, place in pieces:
                self._held[kind, name].append((first, state[place]))

    def drop(self) -> None:
        self._held, self._share = {}, 0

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
            are_same = all(group.ranks.each(lambda: self._share == _share_of(job)))
            state = np.zeros((2, packing.state_size if places else 0), "float32")
            in_use = state[_copy_in_use(job)]
            for (kind, name), size in sizes.items():
                whole = np.zeros(size, "float32")
                if kind != "factor" or gives_factors:
                    for first, values in self._held.get((kind, name), ()):
                        whole[first:][: len(values)] = values
                if kind in OF_EACH_WORKER and not are_same:
                    whole *= self._share
                if kind not in OF_EACH_WORKER or not are_same:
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
        job.run_often(
            state.size, lambda emit: emit.add(KEEP_CODEC_STATE, emit.variables(types, types))
        )


def _share_of(job: Job) -> float:
    workers = workers_of(job.spec.backend.hosts, 1)
    return sum(len(each) for each in workers if each[0] == job.plan.rank) / job.spec.replicas


def _copy_in_use(job: Job) -> int:
    return int(read(job.scopes[0], f"{job.plan.key}{CODEC_STEPS_KEY}").item() % 2)
