"""What replicas still owe the model: a codec's residuals, and gradients that are being accumulated.

It is stored by parameter, so that it can be shared out over other buckets and other replicas.
"""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ....ops._core import accumulated, codec_pieces
from ...codecs.packing import workers_of
from ...errors import CheckpointError
from ...ir.graph import TensorType
from ...rewrite.emitter import CODEC_STATE_KEY, CODEC_STEPS_KEY, unit_name
from ..job import Job
from ..scopes import has_value, read
from .store import SHARED, Array, Stored, owner_name

# Of the other kinds of piece, a member's first worker has the only one that counts.
OF_EACH_WORKER = ("residual", "velocity")
# The kind, the parameter, the first value and the place of a part of a replica's state.
_Piece = tuple[str, str, int, slice]


def describe_codec(job: Job) -> dict[str, Any] | None:
    if not (packing := job.spec.packing):
        return None
    return {
        "name": packing.setup.name,
        "setting": packing.setup.setting,
        "steps": read(job.scopes[0], f"{job.plan.key}{CODEC_STEPS_KEY}").item(),
        "workers": workers_of(job.spec.backend.hosts, job.spec.threads),
        "buckets": list(map(list, packing.groups)),
    }


def pieces_of(job: Job, replica: int) -> Iterator[_Piece]:
    spec, packing = job.spec, job.spec.packing
    firsts = [worker[0] for worker in workers_of(spec.backend.hosts, spec.threads)]
    if packing is None or replica not in firsts:
        return
    member = firsts.index(replica) if any(spec.backend.hosts) else job.plan.rank
    names = packing.names
    for kind, tensor, first, count, place in codec_pieces(packing.setup, member):
        if kind in OF_EACH_WORKER or replica == job.replicas[0]:
            yield kind, names[tensor], first, slice(place, place + count)


def _units(job: Job) -> Iterator[tuple[str, str]]:
    """The loss scale that the plan follows, if any, and the variable with the unit."""
    for name, type_ in job.state.types.items():
        if job.plan.key and type_.elements == 1:
            unit = unit_name(job.plan.key, name)
            if has_value(job.scopes[0], unit):
                yield name, unit


def _unit_tensors(job: Job, thread: int) -> Iterator[tuple[str, Array]]:
    return ((f"unit/{scale}", read(job.scopes[thread], unit)) for scale, unit in _units(job))


def unsent_tensors(job: Job, thread: int) -> Iterator[tuple[str, Array]]:
    yield from _unit_tensors(job, thread)
    if pieces := list(pieces_of(job, job.replicas[thread])):
        scope, key = job.scopes[thread], job.plan.key
        steps = read(scope, f"{key}{CODEC_STEPS_KEY}").item()
        state = read(scope, f"{key}{CODEC_STATE_KEY}")[steps % 2]
        for kind, name, first, place in pieces:
            yield f"{kind}/{first}/{name}", state[place]
    if job.steps % job.spec.accumulate_steps:
        _require_room_for_sums(job, "Save after a run that updates.")
        for number, bucket in enumerate(job.spec.buckets):
            sums = accumulated(job.handles[thread], number)
            ends = np.cumsum([job.state.types[name].elements for name in bucket.parameters])
            # A rank that has made no run yet, as inside join(), has none.
            type_ = _sum_type(bucket.dtype)
            parts = np.split(
                np.frombuffer(sums, type_) if sums else np.zeros(ends[-1], type_), ends[:-1]
            )
            for name, part in zip(bucket.parameters, parts, strict=True):
                yield f"accumulated/0/{name}", part
        if weights := accumulated(job.handles[thread], len(job.spec.buckets)):
            yield _weights_key(job), np.frombuffer(weights, "float64")


def _weights_key(job: Job) -> str:
    """Of the count in whose units the sums are, and the sum of their runs' counts in those."""
    assert job.spec.weighting
    return f"weights/{'counted' if job.spec.weighting.number is None else 'fixed'}"


def _sum_type(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _require_room_for_sums(job: Job, way_out: str) -> None:
    if job.spec.backend.library or job.spec.sparse:
        raise CheckpointError(
            "gradients that are partly accumulated cannot be in a checkpoint under "
            f'backend="paddle", or with a sparse gradient. {way_out}'
        )


def _fits(kind: str, values: Array, parameter: TensorType) -> bool:
    if kind == "accumulated":
        return (values.shape, values.dtype) == ((parameter.elements,), _sum_type(parameter.dtype))
    return (values.ndim, values.dtype) == (1, "float32")


class UnsentLoader:
    """Reads what one replica is to be given. It changes nothing."""

    def __init__(self, job: Job, stored: Stored, replica: int, own: dict[str, Array]) -> None:
        self._job, self._stored, self._replica, self._own = job, stored, replica, own
        self._saved = stored.content

    @functools.cached_property
    def steps(self) -> int:
        """The runs so far, counted as this plan counts them."""
        before, now = self._saved["accumulate_steps"], self._job.spec.accumulate_steps
        updates, runs = divmod(self._saved["steps"], before)
        if runs and before != now:
            raise CheckpointError(
                f"{self._stored.manifest} was saved after {runs} of {before} runs of an update, so "
                f"it needs accumulate_steps={before}, not {now}."
            )
        return int(updates * now + runs)

    def sums(self) -> list[bytes]:
        """By bucket, and then their weights; none unless it was saved between two updates."""
        job, replicas = self._job, self._saved["replicas"]
        if self.steps % job.spec.accumulate_steps == 0:
            return []
        _require_room_for_sums(job, "Load one that was saved after a run that updates.")
        own = replicas == job.spec.replicas
        everyone, weights = self._weights([self._replica] if own else range(replicas))
        found = self._collect(lambda kind: kind == "accumulated", None if own else everyone)
        for name in (name for bucket in job.spec.buckets for name in bucket.parameters):
            if ("accumulated", name) not in found:
                raise self._stored.misfit(f"accumulated/0/{name}")
        sums = (
            b"".join(found["accumulated", name].tobytes() for name in bucket.parameters)
            for bucket in job.spec.buckets
        )
        return [*sums, weights]

    def _weights(self, olds: Sequence[int]) -> tuple[dict[int, float], bytes]:
        """The share of each of those replicas' sums in this one's, and the weights of that."""
        key, stored = _weights_key(self._job), self._stored
        tensors = [stored.tensors(owner_name(old), key.__eq__).get(key) for old in olds]
        if not (found := [each for each in tensors if each is not None]):
            return dict.fromkeys(olds, 1 / len(olds)), b""
        fit = [each for each in found if (each.shape, each.dtype) == ((2,), "float64")]
        if len(fit) < len(olds) or not all(0 <= n < math.inf for each in fit for n in each):
            raise stored.misfit(key)
        units, totals = np.transpose(fit)
        shares = units / (units.max() or 1) / len(olds)
        # Every row counts once, however many replicas there now are.
        spread = self._saved["replicas"] / self._job.spec.replicas if "counted" in key else 1
        weights = np.array([units.max() * spread, shares @ totals])
        return dict(zip(olds, shares.tolist(), strict=True)), weights.tobytes()

    def variables(self) -> dict[str, Array]:
        return self._codec_variables() | {
            unit: self._unit_of(scale) for scale, unit in _units(self._job)
        }

    def _unit_of(self, scale: str) -> Array:
        key, tensors, type_ = f"unit/{scale}", self._own, self._job.state.types[scale]
        if key not in tensors:  # as before version 3
            key = f"variable/{scale}"
            tensors = self._stored.tensors(SHARED, key.__eq__)
        if key not in tensors or (tensors[key].size, tensors[key].dtype) != (1, type_.dtype):
            raise self._stored.misfit(key)
        return tensors[key].reshape(type_.shape)

    def _codec_variables(self) -> dict[str, Array]:
        job, saved, now = self._job, self._saved["codec"], describe_codec(self._job)
        if saved and not (now and self._is_same_codec(saved, now)):
            warnings.warn(
                f"paddle-collective: the checkpoint's codec, {saved['name']}, is not this plan's "
                "or has other settings, so what it had not sent yet is dropped.",
                RuntimeWarning,
                stacklevel=1,
            )
            saved = None
        if now is None or job.spec.packing is None:
            return {}
        steps = saved["steps"] if saved else self.steps // job.spec.accumulate_steps
        variables = {f"{job.plan.key}{CODEC_STEPS_KEY}": np.array([steps], "int64")}
        if pieces := list(pieces_of(job, self._replica)):
            state = np.zeros((2, job.spec.packing.state_size), "float32")
            if saved:
                self._fill(state[steps % 2], pieces, saved, now)
            variables[f"{job.plan.key}{CODEC_STATE_KEY}"] = state
        return variables

    def _fill(self, state: Array, pieces: list[_Piece], saved: Any, now: Any) -> None:
        self._require_whole(saved, {(kind, name) for kind, name, _, _ in pieces})
        found = self._codec_state(saved, now)
        for kind, name, first, place in pieces:
            values = found.get((kind, name), state[:0])[first:][: place.stop - place.start]
            if len(values) != place.stop - place.start:
                raise self._stored.misfit(f"{kind}/{first}/{name}")
            state[place] = values

    def _is_same_codec(self, saved: Any, now: Any) -> bool:
        # OneBitAdam's residuals are of steps, and onebit's of gradients.
        rewriters = self._saved["rewriter"], self._job.spec.rewriter
        is_alike = rewriters.count("OneBitAdam") != 1
        return is_alike and all(saved[key] == now[key] for key in ("name", "setting"))

    def _require_whole(self, saved: Any, needed: set[tuple[str, str]]) -> None:
        """What is added up over the old workers must not come out short in silence."""
        counts: Counter[tuple[str, str]] = Counter()
        for worker in saved["workers"]:
            for part in self._saved["parts"][owner_name(worker[0])]:
                for key, count in self._stored.sizes(part).items():
                    counts[key.partition("/")[0], key.split("/", 2)[-1]] += count
        for kind, name in sorted(needed):
            copies = len(saved["workers"]) if kind in OF_EACH_WORKER else 1
            whole = copies * self._job.state.types[name].elements
            if kind != "factor" and counts[kind, name] != whole:
                raise self._stored.misfit(f"{kind}/0/{name}")

    def _codec_state(self, saved: Any, now: Any) -> dict[tuple[str, str], Array]:
        """Other workers each get the mean of the old ones', which keeps the mean that is owed."""
        shares = {each[0]: len(each) / self._saved["replicas"] for each in saved["workers"]}
        are_same = saved["workers"] == now["workers"]
        found = self._collect(OF_EACH_WORKER.__contains__, None if are_same else shares)
        is_cut_alike = are_same and saved["buckets"] == now["buckets"]
        is_cut_alike &= self._saved["threads"] == self._job.spec.threads
        servers = None if is_cut_alike else dict.fromkeys(shares, 1.0)
        found |= self._collect("server_residual".__eq__, servers)
        # Every member has the same factors.
        return found | self._collect("factor".__eq__, None if is_cut_alike else {0: 1.0})

    def _collect(
        self, is_wanted: Callable[[str], bool], weights: dict[int, float] | None
    ) -> dict[tuple[str, str], Array]:
        """By kind and parameter: the weighted sum over some old replicas, or this one's own."""

        def has_kind(key: str) -> bool:
            return is_wanted(key.partition("/")[0])

        sources: Iterable[tuple[dict[str, Array], float]] = [(self._own, 1)]
        if weights is not None:
            stored = self._stored.tensors
            sources = ((stored(owner_name(old), has_kind), w) for old, w in weights.items())
        found: dict[tuple[str, str], Array] = {}
        types = self._job.state.types
        for tensors, weight in sources:
            for key, values in tensors.items():
                if not has_kind(key):
                    continue
                kind, first, name = key.split("/", 2)
                if kind == "accumulated" and name in types and not values.size:
                    # Format 2 has these for a rank that had made no run.
                    found.setdefault((kind, name), np.zeros(types[name].elements, values.dtype))
                    continue
                if name not in types or not _fits(kind, values, types[name]):
                    raise self._stored.misfit(key)
                if (kind, name) not in found:
                    count = types[name].elements if kind == "server_residual" else len(values)
                    # Adding to minus zero changes no bit.
                    found[kind, name] = np.full(count, -0.0, values.dtype)
                if len(place := found[kind, name][int(first) :][: len(values)]) != len(values):
                    raise self._stored.misfit(key)
                place += weight * values
        return found
