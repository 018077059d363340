import dataclasses
import enum
import functools
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ...ops.cost_model import CostModel
from ..analysis.roles import Role
from ..codecs.codec import Codec
from ..codecs.packing import Packing, Shape
from ..ir import batch_norm
from ..ir.writer import RING
from .buckets import BucketPlan
from .state import StateTable
from .weighting import Weighting

_Kind = TypeVar("_Kind", bound="Spec")


class Capability(enum.Flag):
    """What a rewriter serves beside processes on the CPU. refusals.py words what it does not."""

    JOIN = enum.auto()
    ELASTIC = enum.auto()
    GPU = enum.auto()
    PADDLE_OPS = enum.auto()


class Backend(NamedTuple):
    hosts: tuple[int, ...]  # by rank; those with the same number share memory
    library: str | None = None  # what Paddle's own collective ops run on; None with our ops
    on_gpu: bool = False  # our ops, under the nccl backend
    transport: str = "gloo"  # between hosts
    ring: int = RING

    @property
    def is_for_cpu(self) -> bool:
        return not self.on_gpu and self.library in (None, "gloo")


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that is decided for one program. Each algorithm adds its own fields, in a subclass.

    All ranks must agree on those, unless `compare` is off. Those that are numbers or texts show in
    `explain()`, unless `repr` is. C++ finds them by name.
    """

    rewriter: str
    serves: Capability
    backend: Backend
    cost: CostModel | None
    nrings: int
    state: StateTable
    buckets: tuple[BucketPlan, ...] = ()
    sparse: tuple[str, ...] = ()  # the parameters of which only rows travel
    codec: Codec | None = None
    packing: Packing | None = None
    settings: tuple[str, ...] = ()  # of the ops that each replica runs alone before it updates
    weighting: Weighting | None = None  # where replicas share gradients
    batch_norms: tuple[batch_norm.Settings, ...] = ()  # those that look at all replicas
    min_ranks: int | None = None  # in an elastic job

    # An algorithm that has these declares them as fields.
    threads = 1
    accumulate_steps = 1

    def extended(self, kind: type[_Kind], **fields: Any) -> _Kind:
        return kind(**self._fields() | fields)

    # What an algorithm says about itself.

    @property
    def algorithm(self) -> str:
        """Its name in the table of csrc/core/replica/algorithm.h."""
        raise NotImplementedError

    @property
    def works_alone(self) -> bool:
        """Whether there is anything to do in a job with no peers."""
        has_state = bool(self.state.with_role(Role.ADDED))
        return has_state or self.skips_updates or self.codec is not None

    @property
    def moves_ops(self) -> bool:
        """Whether the program's own ops change, or leave their places."""
        return self.skips_updates

    @property
    def skips_updates(self) -> bool:
        """Whether some runs must leave the replicated state as it is."""
        return self.accumulate_steps > 1 or self.min_ranks is not None

    def shape_in_codec(self, name: str) -> Shape:
        return Shape.of(self.state.types[name])

    def explain_traffic(self) -> Iterator[str]:
        """In a job with peers."""
        yield from ()

    def explain_more(self) -> Iterator[str]:
        yield from ()

    @property
    def table_names(self) -> tuple[str, ...]:
        """Of the dense gradients that may travel by rows."""
        return ()

    def using_rows(self, rows: int) -> "Spec":
        """For `seconds`: a rank looks up so many in each of those in a step, or with 0 all."""
        return self

    def seconds(self, cost: CostModel) -> float:
        """For which a step communicates, on average."""
        members = cost.members(self.backend.hosts)
        if self.codec and self.packing:
            sizes = self.packing.packed_bytes
            calls = [call for each in sizes for call in self.codec.collectives(each, members)]
        else:
            calls = [call for at in range(len(self.buckets)) for call in self._collectives(at)]
        return sum(cost.seconds(*call, members) for call in calls)

    def _collectives(self, bucket: int) -> Iterator[tuple[str, int]]:
        """Each with the bytes of its larger buffer."""
        yield "all_reduce", self.buckets[bucket].nbytes

    # What follows from that.

    @property
    def replicas(self) -> int:
        return len(self.backend.hosts) * self.threads

    @property
    def backend_name(self) -> str:
        hosts, library, on_gpu, transport, _ = self.backend
        sizes = Counter(hosts).values()
        if library or on_gpu:
            return f"paddle, on {library}" if library else "nccl"
        if len(hosts) == 1:
            return "none" if self.threads == 1 else "the threads' own memory"
        if len(sizes) == 1 or max(sizes) == 1:
            return "shm" if len(sizes) == 1 else transport
        return f"shm in each of {len(sizes)} hosts, {transport} between them"

    @property
    def options(self) -> dict[str, object]:
        shown = {each.name: getattr(self, each.name) for each in self._own_fields() if each.repr}
        plain = {
            name: value for name, value in shown.items() if isinstance(value, int | float | str)
        }
        given = {"compression": self.codec, "min_ranks": self.min_ranks}
        return {"nrings": self.nrings, **plain} | {name: e for name, e in given.items() if e}

    @functools.cached_property
    def terms(self) -> list[str]:
        """One line for each thing that ranks must agree on, causes before their effects."""
        # A wrong layer shows in the optimizer's state too, but is best named by its parameter.
        planned = (each for each in self.state.variables if each.name not in self.state.gained)
        variables = sorted(planned, key=lambda each: each.role is not Role.TRAINED)
        options, others = self.options, []
        for name in (each.name for each in self._own_fields() if each.name not in options):
            if isinstance(value := getattr(self, name), dict):
                others += [f"{key} {name.replace('_', ' ')} {each}" for key, each in value.items()]
            else:
                others.append(f"{name}={value}")
        return [
            f"rewriter {self.rewriter}",
            f"backend {self.backend_name}",
            *(f"{each.name} {each.type} ({each.role.value})" for each in variables),
            *(f"{option}={value}" for option, value in options.items()),
            *others,
            *self.settings,
            *([f"weight from {self.weighting.source}"] if self.weighting else []),
            *(f"sync_batch_norm {number} {each}" for number, each in enumerate(self.batch_norms)),
            *(f"{name} by rows" for name in self.sparse),
            *(
                f"{name} in bucket {number}"
                for number, bucket in enumerate(self.buckets)
                for name in bucket.parameters
            ),
        ]

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.backend.hosts, self.terms)).encode()).hexdigest()[:16]

    def runs_like(self, other: "Spec") -> bool:
        """Whether one running algorithm can serve the programs of both."""
        weights = (each.weighting and each.weighting[:3] for each in (self, other))
        return self.fingerprint == other.fingerprint and len(set(weights)) == 1

    def document(self) -> dict[str, Any]:
        """For csrc/core/base/spec.h. Ops bring the state, so it has only the watched names."""
        fields = self._fields()
        del fields["serves"], fields["cost"], fields["state"], fields["codec"]
        derived = "algorithm", "threads", "accumulate_steps", "terms", "fingerprint"
        sources = {each.name: each.source or each.name for each in self.state.entries}
        watched = [sources[name] for name in self.state.watched]
        fields |= {"watched": watched, "trained": len(self.state.trained_alike)}
        return fields | {name: getattr(self, name) for name in derived}

    def _fields(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def _own_fields(self) -> list[dataclasses.Field[Any]]:
        common = Spec.__dataclass_fields__
        return [
            each for each in dataclasses.fields(self) if each.compare and each.name not in common
        ]


def unshown(default: Any) -> Any:
    """A field that ranks agree on, but that is no option."""
    return field(default=default, repr=False)
