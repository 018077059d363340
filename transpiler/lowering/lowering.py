from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from ...ops.cluster import Cluster
from ..analysis import Role
from ..buckets import Bucket
from ..decisions import Decisions, Exchange
from ..errors import TranspileError
from ..ir.graph import Op, TensorType, Var
from ..ir.writer import COUNTER, RING, STATIC_HANDLE, STEPS_KEY, OpType, Writer
from ..updates import BucketUpdate

SNAPSHOT_KEY = "@SNAPSHOT"
OUTER_VELOCITY_KEY = "@OUTER_VELOCITY"


class Schedule(NamedTuple):
    """When and how the replicas of LocalSGD meet."""

    k_steps: int
    begin_step: int
    outer_lr: float
    outer_momentum: float


def handle_name(key: str) -> str:
    # With no handle in the scope, Paddle stops before any op of ours can speak, saying "The
    # variable ... should exist". So the name has to give the reason.
    return f"{key} (missing if the startup program has not run in this scope since transpile())"


def unit_name(key: str, scale: str) -> str:
    """Of the variable with the value of that loss scale in whose units sums and residuals are."""
    return f"{key}@UNIT_OF_{scale}"


def require_static_support(decisions: Decisions) -> None:
    """Refuse a plan whose main program cannot hold static collectives."""
    if decisions.library:
        fault = "could deadlock with Paddle's own collective ops"
    elif decisions.on_gpu:
        fault = "runs only on the CPU"
    elif decisions.threads > 1:
        fault = (
            f"joins ranks, and would leave out the other {decisions.threads - 1} threads of each"
        )
    else:
        return
    raise TranspileError(
        f"a static collective in this training program {fault}. Fetch the value, and pass it to "
        "paddle_collective.ops.Communicator."
    )


class Lowering(ABC):
    """Adds the ops for each part of a plan to one program, wherever its writer stands.

    `key` names the plan within this process.
    """

    def __init__(self, writer: Writer, decisions: Decisions, cluster: Cluster, key: str) -> None:
        self.writer = writer
        self.state: dict[str, TensorType] = {}  # what the startup program has to create
        self._decisions, self._cluster, self._key = decisions, cluster, key

    def variables(self, names: Sequence[str]) -> list[Var]:
        """The user's variables, in any program but the main one."""
        return [self.writer.from_scope(name, self._decisions.types[name]) for name in names]

    def create_state(self, state: dict[str, TensorType]) -> None:
        """In the startup program: what the main program's lowering has asked for."""
        for name, type_ in state.items():
            self.writer.create(name, type_)

    def retake_snapshots(self, root: int) -> None:
        """After the parameters have been broadcast."""
        names = self._decisions.meeting
        for parameter, snapshot in zip(self.variables(names), self._snapshots(), strict=True):
            self.writer.assign(parameter, snapshot)

    def order_static_collectives(self) -> None:
        """Keep those after this place behind our ops before it, and the other way round."""
        require_static_support(self._decisions)
        self.hold_back(self.writer.from_scope(STATIC_HANDLE, COUNTER))

    def _kept(self, name: str, type_: TensorType) -> Var:
        self.state[name] = type_
        return self.writer.from_scope(name, type_)

    def _beside_parameters(self, key: str) -> dict[str, TensorType]:
        return {name + key: self._decisions.types[name] for name in self._decisions.meeting}

    def _snapshots(self) -> list[Var]:
        return [self._kept(*each) for each in self._beside_parameters(SNAPSHOT_KEY).items()]

    def _velocity_types(self) -> dict[str, TensorType]:
        has_momentum = self._decisions.options.get("outer_momentum")
        return self._beside_parameters(OUTER_VELOCITY_KEY) if has_momentum else {}

    def _velocities(self) -> list[Var]:
        return [self._kept(*each) for each in self._velocity_types().items()]

    def _steps(self) -> Var:
        return self._kept(handle_name(self._key) + STEPS_KEY, COUNTER)

    def _unit_of(self, scale: Var) -> Var:
        return self._kept(unit_name(self._key, scale.name), self._decisions.types[scale.name])

    def _handle(self) -> Var:
        return self.writer.from_scope(handle_name(self._key), COUNTER)

    def _comm_init(self, timeout: float) -> None:
        decisions, cluster = self._decisions, self._cluster
        meets = decisions.exchange is Exchange.MEET
        self.writer.comm_init(
            OpType.COMM_INIT,
            handle_name(self._key),
            key=self._key,
            rank=cluster.rank,
            endpoints=list(cluster.endpoints),
            job_id=cluster.job_id,
            host_of=list(decisions.memory_groups),
            threads=decisions.threads,
            timeout=timeout,
            fingerprint=decisions.fingerprint,
            entries=decisions.entries,
            buckets=len(decisions.buckets),
            accumulate_steps=decisions.accumulate_steps,
            sums=decisions.exchange is Exchange.SUM,
            watched=list(decisions.constants + decisions.meeting if meets else decisions.watched),
            trained=0 if meets else len(decisions.filled(Role.TRAINED)),
            paddle_ring=str(RING) if decisions.library else "",
            gets_variables=self.writer.ops_get_variables,
            on_gpu=decisions.on_gpu,
        )

    # The startup program, and programs that run between steps.

    @abstractmethod
    def join(self, timeout: float, names: Sequence[str]) -> None:
        """Connect, and take the first replica's values of some variables."""

    @abstractmethod
    def broadcast(self, names: Sequence[str], root: int) -> None: ...

    @abstractmethod
    def average(self, names: Sequence[str]) -> None: ...

    def settle_parameters(self, accept: bool) -> None:
        """See csrc/core/training/replica.h. For Paddle's ops, runtime/set_weights.py does it."""
        raise NotImplementedError

    def finish_join(self) -> None:
        """Only our own ops can serve other ranks."""
        raise NotImplementedError

    # A step that shares gradients.

    @abstractmethod
    def begin_step(self, watched: Sequence[Var]) -> None: ...

    @abstractmethod
    def follow_loss_scale(self, scale: Var) -> None:
        """Bring what is unsent into the units of this run's gradients."""

    @abstractmethod
    def start_all_reduce(self, number: int, bucket: Bucket, keep_memory: bool) -> None: ...

    @abstractmethod
    def hold_back(self, var: Var) -> None:
        """Keep the readers of a variable behind the transfers that start before this place."""

    @abstractmethod
    def claim(self, variables: Sequence[Var]) -> None:
        """Keep the transfers after this place behind the variables' earlier readers."""

    @abstractmethod
    def wait(self, number: int, bucket: Bucket) -> None: ...

    @abstractmethod
    def gather_rows(self, number: int, ops: Sequence[Op], extra_row: int) -> None: ...

    @abstractmethod
    def gather_turns(self, buckets: Sequence[Bucket]) -> None: ...

    @abstractmethod
    def take_turn(self, turn: int, buckets: Sequence[Bucket]) -> None:
        """Set the gradients to one replica's share of the mean, or after the last to the mean."""

    @abstractmethod
    def update_is_due(self, by_optimizer: bool) -> Var:
        """Whether this run updates; with `by_optimizer`, through the optimizer's own ops."""

    @abstractmethod
    def end_step(self, watched: Sequence[Var]) -> None: ...

    # An update that takes the momentum before the codec. Only our own ops have codecs.

    def share_overflow(self, flag: Var) -> None:
        raise NotImplementedError

    def start_update(self, number: int, update: BucketUpdate, raw: bool, keep_memory: bool) -> None:
        raise NotImplementedError

    def finish_update(self, number: int, update: BucketUpdate, raw: bool) -> None:
        raise NotImplementedError

    # An update of which each rank does a part. Only our own ops can.

    def settle_shards(self, root: int = -1, clear: bool = False) -> None:
        """Between steps: see csrc/paddle/shard_ops.cc."""
        raise NotImplementedError

    def begin_sharded_step(self, watched: Sequence[Var], state: Sequence[Var]) -> None:
        raise NotImplementedError

    def share_norms(self, norms: Sequence[Var], parameters: list[int]) -> None:
        raise NotImplementedError

    def update_shards(self, operands: Sequence[Var]) -> None:
        raise NotImplementedError

    # A step of LocalSGD.

    @abstractmethod
    def begin_local_step(
        self, schedule: Schedule, parameters: Sequence[Var], constants: Sequence[Var]
    ) -> None: ...

    @abstractmethod
    def end_local_step(
        self, schedule: Schedule, parameters: Sequence[Var], constants: Sequence[Var]
    ) -> None: ...
