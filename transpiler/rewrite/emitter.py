"""Adds a plan's ops to one program, wherever its writer stands."""

from collections.abc import Iterable, Mapping, Sequence

from ...ops import gpu
from ...ops.cluster import Cluster
from ...ops.transports import load_transport
from ..codecs.packing import workers_of
from ..ir.graph import Op, TensorType, Var
from ..ir.own_ops import COMM_INIT, FENCE, Effect, OwnOp, load_ops
from ..ir.writer import COUNTER, STATIC_HANDLE, Writer
from ..plan.refusals import require_static_collectives
from ..plan.spec import Spec

# The ops that every algorithm has, in csrc/core/replica/algorithm.cc.
BROADCAST = OwnOp("broadcast", Effect.MAKES_EQUAL, writes=True, numbers=("root",))
AVERAGE = OwnOp("average", Effect.MAKES_EQUAL, writes=True)
KEEP_CODEC_STATE = OwnOp("keep_codec_state")
PAD_ROWS = OwnOp("pad_rows", Effect.COMPUTES, writes=True, numbers=("extra_row",))
# These two do nothing, after the tensors' earlier readers and writers, or after their writers.
CLAIM = OwnOp("claim", writes=True)
FOLLOW = OwnOp("follow")

# These end the names of what csrc/core/device/compressor.h keeps in the scope.
CODEC_STEPS_KEY = "@CODEC_STEPS"
CODEC_STATE_KEY = "@CODEC_STATE"


def handle_name(key: str) -> str:
    # With no handle in the scope, Paddle stops before any op of ours can speak, saying "The
    # variable ... should exist". So the name has to give the reason.
    return f"{key} (missing if the startup program has not run in this scope since transpile())"


def unit_name(key: str, scale: str) -> str:
    """Of the variable with the value of that loss scale in whose units sums and residuals are."""
    return f"{key}@UNIT_OF_{scale}"


class Emitter:
    """Of our own ops. `key` names the plan within this process."""

    def __init__(self, writer: Writer, spec: Spec, cluster: Cluster, key: str) -> None:
        self.writer, self.spec, self.key, self._cluster = writer, spec, key, cluster
        self.declared: Mapping[str, Var] = {}  # by the program itself
        self.kept: dict[str, TensorType] = {}  # what the startup program has to create

    def add(self, op: OwnOp, tensors: Sequence[Var], *numbers: int) -> None:
        self.writer.custom(op, self.handle(), tensors, **op.attributes(*numbers))

    def replace_rows(self, op: OwnOp, producers: Sequence[Op], *numbers: int) -> None:
        self.writer.replace_rows(op, self.handle(), producers, **op.attributes(*numbers))

    def variables(
        self, names: Iterable[str], types: Mapping[str, TensorType] | None = None
    ) -> list[Var]:
        """By default, of the state table."""
        known = types or self.spec.state.types
        return [self.declared.get(n) or self.writer.from_scope(n, known[n]) for n in names]

    def keep(self, name: str, type_: TensorType) -> Var:
        """A variable of ours that starts as zeros, and that is not for the state table."""
        self.kept[name] = type_
        return self.writer.from_scope(name, type_)

    def unit_of(self, scale: Var) -> Var:
        return self.keep(unit_name(self.key, scale.name), self.spec.state.types[scale.name])

    def handle(self) -> Var:
        self._load()
        return self.writer.from_scope(handle_name(self.key), COUNTER)

    def hold_back(self, var: Var) -> None:
        """Keep the readers of a variable behind our ops before this place."""
        self.writer.custom(FENCE, self.handle(), var)

    def claim(self, variables: Sequence[Var]) -> None:
        """Keep our ops after this place behind the variables' earlier readers."""
        self.add(CLAIM, variables)

    def order_static_collectives(self) -> None:
        """Keep those after this place behind our ops before it, and the other way round."""
        require_static_collectives(self.spec)
        self.hold_back(self.writer.from_scope(STATIC_HANDLE, COUNTER))

    def update_is_due(self, by_optimizer: bool) -> Var:
        """Whether this run updates; with `by_optimizer`, through the optimizer's own ops."""
        return self.writer.update_is_due(self.handle(), by_optimizer)

    def roll_back_until_due(self, first: Op, variables: Sequence[Var]) -> None:
        """Let a run that only accumulates leave the variables as it found them before an op.

        Several runs stand for one step of a single process, so state must move once. This is for
        writers that cannot be skipped, such as a step counter that the model reads.
        """
        self.writer.go_before(first)
        kept = {var: self.writer.copy(var) for var in variables}
        self.writer.go_before(None)
        with self.writer.branch(self.update_is_due(by_optimizer=False)):
            for var, copy in kept.items():
                self.writer.assign(var, copy)
        for var, copy in kept.items():
            self.writer.assign(copy, var)

    # For the startup program, and for programs that run between steps.

    def connect(self, timeout: float, names: Sequence[str]) -> None:
        """Also takes the first replica's values of some variables."""
        self._comm_init(timeout)
        # Threads run the startup program one after another, so Replicas broadcasts afterwards.
        if names and self.spec.threads == 1:
            self.broadcast(names, 0)

    def create(self, types: Mapping[str, TensorType]) -> list[Var]:
        for name, type_ in types.items():
            self.writer.create(name, type_)
        return self.variables(types, types)

    def create_state(self, kept: Mapping[str, TensorType]) -> None:
        """The state that the algorithm and the codec add, and what the main program has `kept`."""
        state, packing = self.spec.state, self.spec.packing
        self.create({each.name: each.type for each in state.entries if each.source} | dict(kept))
        if packing:
            types = {self.key + CODEC_STEPS_KEY: COUNTER}
            holders = [ranks[0] for ranks in workers_of(self.spec.backend.hosts, 1)]
            if packing.state_size and self._cluster.rank in holders:
                types[self.key + CODEC_STATE_KEY] = TensorType("float32", (2, packing.state_size))
            self.add(KEEP_CODEC_STATE, self.create(types))

    def broadcast(self, names: Sequence[str], root: int) -> None:
        self.add(BROADCAST, self.variables(names), root)

    def average(self, names: Sequence[str]) -> None:
        self.add(AVERAGE, self.variables(names))

    def _load(self) -> None:
        load_ops()
        load_transport(self.spec.backend.transport, self.spec.backend.hosts)
        if self.spec.backend.on_gpu:
            gpu.load_gpu_ops()

    def _comm_init(self, timeout: float) -> None:
        self._load()
        rank, endpoints = self._cluster.rank, list(self._cluster.endpoints)
        if self.spec.min_ranks:  # each is alone until elastic()
            rank, endpoints = 0, [endpoints[rank]]
        self.writer.comm_init(
            COMM_INIT,
            handle_name(self.key),
            key=self.key,
            fingerprint=self.spec.fingerprint,
            rank=rank,
            endpoints=endpoints,
            job_id=self._cluster.job_id,
            timeout=timeout,
            gets_variables=self.writer.ops_get_variables,
        )
