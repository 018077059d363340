import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ops.cluster import Cluster
from ...ops.paddle_devices import connect_device
from ..ir.graph import TensorType, Var
from ..ir.writer import COUNTER, RING, STEPS_KEY, Binary, Writer
from ..plan.buckets import Bucket
from ..plan.spec import Spec
from .emitter import FOLLOW, Emitter, handle_name

# Beside the buckets' sums: the first count of this update that is not 0, the sum of all in units of
# that, and what the sums are to be divided by.
WEIGHT_SUMS = ("UNIT", "TOTAL", "DIVISOR")


class Pack(NamedTuple):
    """Tensors of one dtype that travel as one vector."""

    vars: list[Var]
    types: list[TensorType]

    @property
    def dtype(self) -> str:
        return self.types[0].dtype

    @property
    def elements(self) -> int:
        return sum(type_.elements for type_ in self.types)


def _packs(tensors: Iterable[tuple[Var, TensorType]]) -> list[Pack]:
    packs: dict[str, Pack] = {}
    for var, type_ in tensors:
        if type_.elements:
            pack = packs.setdefault(type_.dtype, Pack([], []))
            pack.vars.append(var)
            pack.types.append(type_)
    return list(packs.values())


def gradient_packs(buckets: Iterable[Bucket]) -> list[Pack]:
    return _packs((each.var, each.type) for bucket in buckets for each in bucket.gradients)


def sum_name(key: str, bucket: int | str) -> str:
    """Of the variable in which Paddle's ops accumulate a bucket's gradients, or their weights."""
    return f"{key}@SUM_{bucket}"


class PaddleEmitter(Emitter):
    """Of Paddle's own collectives and arithmetic, with no op of ours in a step.

    The executor keeps collectives in program order by itself, but not the branches around them.
    """

    def packs(self, names: Sequence[str]) -> list[Pack]:
        types = map(self.spec.state.types.__getitem__, names)
        return _packs(zip(self.variables(names), types, strict=True))

    def with_number(self, operation: Binary, var: Var, number: float, dtype: str = "int64") -> Var:
        # Not `scale`, whose factor has only 32 bits.
        return self.writer.binary(operation, var, self.writer.full(TensorType(dtype, ()), number))

    def is_multiple(self, number: Var, of: int) -> Var:
        return self.with_number("equal", self.with_number("remainder", number, of), 0)

    def fuse(self, pack: Pack) -> Var:
        if len(pack.vars) > 1:
            return self.writer.fuse(pack.vars)
        return self.writer.reshape(pack.vars[0], (pack.elements,))

    def unfuse(self, vector: Var, *targets: Pack) -> None:
        types = targets[0].types
        sizes = [type_.elements for type_ in types]
        parts = self.writer.split(vector, sizes) if len(sizes) > 1 else [vector]
        for index, part in enumerate(parts):
            shaped = self.writer.reshape(part, types[index].shape)
            for target in targets:
                self.writer.assign(shaped, target.vars[index])

    def all_reduce(self, vector: Var, dtype: str, divisor: int) -> Var:
        # Divided first, so that the sum cannot overflow a half float.
        return self.writer.all_reduce(self.with_number("divide", vector, divisor, dtype))

    def counter(self) -> Var:
        return self.keep(handle_name(self.key) + STEPS_KEY, COUNTER)

    @functools.cached_property
    def step(self) -> Var:
        """The number of this step, from 1. The first use counts it."""
        step = self.with_number("add", self.counter(), 1)
        self.writer.assign(step, self.counter())
        return step

    def hold_back(self, var: Var) -> None:
        """Paddle's collectives block, so there is no transfer to give a head start."""

    def claim(self, variables: Sequence[Var]) -> None:
        """Paddle's ops declare all that they write."""

    def update_is_due(self, by_optimizer: bool) -> Var:
        return self.is_multiple(self.counter(), self.spec.accumulate_steps)

    def connect(self, timeout: float, names: Sequence[str]) -> None:
        library, cluster, writer = self.spec.backend.library, self._cluster, self.writer
        assert library is not None
        if library == "gloo":
            self._comm_init(timeout)
            variables = self.variables(names)
            # An op looks for its ring when its block first runs, so that must follow comm-init.
            with writer.branch(self.with_number("greater_than", self.handle(), 0)):
                self.broadcast(names, 0)
            self.add(FOLLOW, [self.handle(), *variables])
            return
        ring, plan = None if writer.has_device_init else RING, self.spec
        endpoints = connect_device(library, ring, cluster, timeout, plan.fingerprint, plan.terms)
        if writer.has_device_init:
            writer.device_init(library, cluster.rank, endpoints)
        self.broadcast(names, 0)

    def broadcast(self, names: Sequence[str], root: int) -> None:
        for name, var in zip(names, self.variables(names), strict=True):
            if self.spec.backend.library != "xccl":
                received = self.writer.broadcast(var, root)
            else:
                # Paddle 3 has no broadcast for custom devices.
                is_root, type_ = self._cluster.rank == root, self.spec.state.types[name]
                received = self.writer.all_reduce(var if is_root else self.writer.full(type_, 0))
            self.writer.assign(received, var)

    def average(self, names: Sequence[str]) -> None:
        for pack in self.packs(names):
            self.unfuse(self.all_reduce(self.fuse(pack), pack.dtype, self._cluster.size), pack)


def emitter_for(writer: Writer, spec: Spec, cluster: Cluster, key: str) -> Emitter:
    return (PaddleEmitter if spec.backend.library else Emitter)(writer, spec, cluster, key)
