import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ops.loader import load_ops
from ...ops.paddle_devices import connect_device
from ..buckets import Bucket
from ..decisions import Exchange
from ..errors import TranspileError
from ..ir.graph import Op, TensorType, Var
from ..ir.writer import COUNTER, RING, Binary, OpType
from .lowering import Lowering, Schedule


class _Pack(NamedTuple):
    """Tensors of one dtype that travel as one vector."""

    vars: list[Var]
    types: list[TensorType]

    @property
    def dtype(self) -> str:
        return self.types[0].dtype


def _packs(variables: Iterable[Var], types: Iterable[TensorType]) -> list[_Pack]:
    packs: dict[str, _Pack] = {}
    for var, type_ in zip(variables, types, strict=True):
        if type_.elements:
            pack = packs.setdefault(type_.dtype, _Pack([], []))
            pack.vars.append(var)
            pack.types.append(type_)
    return list(packs.values())


def _gradient_packs(buckets: Sequence[Bucket]) -> list[_Pack]:
    gradients = [gradient for bucket in buckets for gradient in bucket.gradients]
    return _packs((each.var for each in gradients), (each.type for each in gradients))


class PaddleOps(Lowering):
    """Paddle's own collectives and arithmetic, with no op of ours in a step.

    The executor keeps collectives in program order by itself, but not the branches around them.
    """

    def _with_number(self, operation: Binary, var: Var, dtype: str, number: float) -> Var:
        # Not `scale`, whose factor has only 32 bits.
        return self.writer.binary(operation, var, self.writer.full(TensorType(dtype, ()), number))

    def _fuse(self, pack: _Pack) -> Var:
        if len(pack.vars) > 1:
            return self.writer.fuse(pack.vars)
        return self.writer.reshape(pack.vars[0], (pack.types[0].elements,))

    def _unfuse(self, vector: Var, *targets: _Pack) -> None:
        types = targets[0].types
        sizes = [type_.elements for type_ in types]
        parts = self.writer.split(vector, sizes) if len(sizes) > 1 else [vector]
        for index, part in enumerate(parts):
            shaped = self.writer.reshape(part, types[index].shape)
            for target in targets:
                self.writer.assign(shaped, target.vars[index])

    def _all_reduce(self, vector: Var, dtype: str, divisor: int) -> Var:
        # Divided first, so that the sum cannot overflow a half float.
        return self.writer.all_reduce(self._with_number("divide", vector, dtype, divisor))

    def _types(self, names: Sequence[str]) -> list[TensorType]:
        return [self._decisions.types[name] for name in names]

    def join(self, timeout: float, names: Sequence[str]) -> None:
        library, cluster = self._decisions.library, self._cluster
        assert library is not None
        if library == "gloo":
            self._join_on_cpu(timeout, names)
            return
        ring = None if self.writer.has_device_init else RING
        plan = self._decisions.fingerprint, self._decisions.entries
        endpoints = connect_device(library, ring, cluster, timeout, *plan)
        if self.writer.has_device_init:
            self.writer.device_init(library, cluster.rank, endpoints)
        self.broadcast(names, 0)

    def _join_on_cpu(self, timeout: float, names: Sequence[str]) -> None:
        load_ops()
        self._comm_init(timeout)
        variables = self.variables(names)
        # An op looks for its ring when its block first runs, so the block must follow comm-init.
        with self.writer.branch(self._with_number("greater_than", self._handle(), "int64", 0)):
            self.broadcast(names, 0)
        self.writer.custom(OpType.END_STEP, self._handle(), [self._handle(), *variables])

    def broadcast(self, names: Sequence[str], root: int) -> None:
        for var, type_ in zip(self.variables(names), self._types(names), strict=True):
            self._broadcast(var, type_, root)

    def _broadcast(self, var: Var, type_: TensorType, root: int) -> None:
        if self._decisions.library != "xccl":
            received = self.writer.broadcast(var, root)
        else:
            # Paddle 3 has no broadcast for custom devices.
            own = var if self._cluster.rank == root else self.writer.full(type_, 0)
            received = self.writer.all_reduce(own)
        self.writer.assign(received, var)

    def average(self, names: Sequence[str]) -> None:
        for pack in _packs(self.variables(names), self._types(names)):
            self._unfuse(self._all_reduce(self._fuse(pack), pack.dtype, self._cluster.size), pack)

    def retake_snapshots(self, root: int) -> None:
        super().retake_snapshots(root)
        for velocity, type_ in zip(
            self._velocities(), self._velocity_types().values(), strict=True
        ):
            self._broadcast(velocity, type_, root)

    @functools.cached_property
    def _step(self) -> Var:
        """The number of this step, from 1. The first use counts it."""
        step = self._with_number("add", self._steps(), "int64", 1)
        self.writer.assign(step, self._steps())
        return step

    def _is_multiple(self, number: Var, of: int) -> Var:
        remainder = self._with_number("remainder", number, "int64", of)
        return self._with_number("equal", remainder, "int64", 0)

    def begin_step(self, watched: Sequence[Var]) -> None:
        if self._decisions.accumulate_steps > 1:
            self._due = self._is_multiple(self._step, self._decisions.accumulate_steps)

    def update_is_due(self, by_optimizer: bool) -> Var:
        return self._is_multiple(self._steps(), self._decisions.accumulate_steps)

    def _sum_of(self, bucket: int) -> Var:
        names, dtype, _ = self._decisions.buckets[bucket]
        type_ = TensorType(dtype, (sum(each.elements for each in self._types(names)),))
        return self._kept(f"{self._key}@SUM_{bucket}", type_)

    def follow_loss_scale(self, scale: Var) -> None:
        writer, unit = self.writer, self._unit_of(scale)
        dtype = self._decisions.types[scale.name].dtype
        gap = writer.binary("subtract", scale, unit)
        # Zero also in the first run, when there is no unit yet.
        change = writer.binary("multiply", writer.binary("multiply", gap, gap), unit)
        factor = writer.binary("divide", scale, unit)
        with writer.branch(self._with_number("greater_than", change, dtype, 0)):
            for number, bucket in enumerate(self._decisions.buckets):
                if bucket.nbytes and bucket.dtype == dtype:
                    total = self._sum_of(number)
                    writer.assign(writer.binary("multiply", total, factor), total)
        writer.assign(scale, unit)

    def start_all_reduce(self, number: int, bucket: Bucket, keep_memory: bool) -> None:
        runs = self._decisions.accumulate_steps
        divisor = runs * (1 if self._decisions.exchange is Exchange.SUM else self._cluster.size)
        for pack in _gradient_packs([bucket]):
            vector = self._fuse(pack)
            if runs == 1:
                self._unfuse(self._all_reduce(vector, pack.dtype, divisor), pack)
                continue
            type_ = TensorType(pack.dtype, (sum(each.elements for each in pack.types),))
            total = self._sum_of(number)
            self.writer.assign(self.writer.binary("add", total, vector), total)
            with self.writer.branch(self._due):
                self._unfuse(self._all_reduce(total, pack.dtype, divisor), pack)
                self.writer.assign(self.writer.full(type_, 0), total)
                # This changes nothing, but keeps the branches in order.
                self.writer.assign(self._step, self._steps())

    def hold_back(self, var: Var) -> None:
        """Paddle's collectives block, so there is no transfer to give a head start."""

    def claim(self, variables: Sequence[Var]) -> None:
        """Paddle's ops declare all that they write."""

    def wait(self, number: int, bucket: Bucket) -> None:
        """The start has waited already."""

    def end_step(self, watched: Sequence[Var]) -> None:
        """Nothing is left open."""

    def gather_rows(self, number: int, ops: Sequence[Op], extra_row: int) -> None:
        if number < 0:
            raise TranspileError(
                "this Paddle optimizer misreads a sparse gradient on the CPU, and only our own "
                'ops can stop that. Use backend="auto", or build the embedding with sparse=False.'
            )
        raise TranspileError(
            f"the gradient of `{self._decisions.sparse[number]}` is sparse, and Paddle's own "
            "collectives cannot send that. Build the embedding with sparse=False, or on the CPU "
            'use backend="auto".'
        )

    def gather_turns(self, buckets: Sequence[Bucket]) -> None:
        ranks = self._cluster.size
        self._turns = []
        for pack in _gradient_packs(buckets):
            share = self._with_number("divide", self._fuse(pack), pack.dtype, ranks)
            sizes = [sum(type_.elements for type_ in pack.types)] * ranks
            shares = self.writer.split(self.writer.all_gather(share, ranks), sizes)
            mean = functools.reduce(functools.partial(self.writer.binary, "add"), shares)
            self._turns.append([*shares, mean])

    def take_turn(self, turn: int, buckets: Sequence[Bucket]) -> None:
        for pack, turns in zip(_gradient_packs(buckets), self._turns, strict=True):
            self._unfuse(turns[turn], pack)

    def begin_local_step(
        self, schedule: Schedule, parameters: Sequence[Var], constants: Sequence[Var]
    ) -> None:
        snapshots = self._snapshots()
        with self.writer.branch(
            self.writer.binary("equal", self._step, self.writer.full(COUNTER, 1))
        ):
            for parameter, snapshot in zip(parameters, snapshots, strict=True):
                self.writer.assign(parameter, snapshot)

    def end_local_step(
        self, schedule: Schedule, parameters: Sequence[Var], constants: Sequence[Var]
    ) -> None:
        past = self._with_number("subtract", self._step, "int64", schedule.begin_step)
        if schedule.begin_step:
            with self.writer.branch(self._with_number("less_equal", past, "int64", 0)):
                self._meet(schedule._replace(outer_lr=1.0, outer_momentum=0.0), parameters)
        is_past = self._with_number("greater_than", past, "int64", 0)
        is_due = self._is_multiple(past, schedule.k_steps)
        with self.writer.branch(self.writer.binary("logical_and", is_past, is_due)):
            self._meet(schedule, parameters)

    def _meet(self, schedule: Schedule, variables: Sequence[Var]) -> None:
        types = self._types(self._decisions.meeting)
        binary = self.writer.binary
        velocities = _packs(self._velocities(), types) if schedule.outer_momentum else []
        both = zip(_packs(variables, types), _packs(self._snapshots(), types), strict=True)
        for index, (parameters, snapshots) in enumerate(both):
            dtype, start = parameters.dtype, self._fuse(snapshots)
            own = binary("subtract", start, self._fuse(parameters))
            delta = self._all_reduce(own, dtype, self._cluster.size)
            if velocities:
                damp = functools.partial(
                    self._with_number, "multiply", dtype=dtype, number=schedule.outer_momentum
                )
                velocity = binary("add", damp(self._fuse(velocities[index])), delta)
                self._unfuse(velocity, velocities[index])
                delta = binary("add", delta, damp(velocity))
            change = self._with_number("multiply", delta, dtype, schedule.outer_lr)
            self._unfuse(binary("subtract", start, change), parameters, snapshots)
