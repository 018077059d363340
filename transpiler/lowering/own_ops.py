from collections.abc import Sequence
from typing import Any

from ...ops import gpu
from ...ops.loader import load_ops
from ..buckets import Bucket
from ..compression import as_matrix
from ..ir.graph import Op, TensorType, Var
from ..ir.writer import COUNTER, OpType
from ..packing import Packing, workers_of
from ..sharding import Sharding
from ..updates import BucketUpdate
from .lowering import SNAPSHOT_KEY, Lowering, Schedule

# These end the names of what csrc/core/training/compressor.h keeps in the scope.
CODEC_STEPS_KEY = "@CODEC_STEPS"
CODEC_STATE_KEY = "@CODEC_STATE"
_DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "float64": 4}  # csrc/core/base/dtype.h


class OwnOps(Lowering):
    """One custom op for each part. What they do is in csrc/core/training."""

    def _add(self, type_: OpType, tensors: Sequence[Var] | Var, **attributes: Any) -> None:
        gpu.load_gpu_ops() if self._decisions.on_gpu else load_ops()
        self.writer.custom(type_, self._handle(), tensors, **attributes)

    def join(self, timeout: float, names: Sequence[str]) -> None:
        self._comm_init(timeout)
        # Threads run the startup program one after another, so Replicas broadcasts afterwards.
        if names and self._decisions.threads == 1:
            self.broadcast(names, 0)

    def create_state(self, state: dict[str, TensorType]) -> None:
        super().create_state(state | self._beside_parameters(SNAPSHOT_KEY) | self._velocity_types())
        self._hand_over_local_state()
        if packing := self._decisions.packing:
            self._create_codecs(packing)
        if sharding := self._decisions.sharding:
            self._create_shard(sharding)

    def _create_shard(self, sharding: Sharding) -> None:
        self.writer.drop_initialisers(sharding.state)
        stubs = {name: TensorType(type_.dtype, (1,)) for name, type_ in sharding.state.items()}
        super().create_state(stubs)
        state = [self.writer.from_scope(*each) for each in stubs.items()]
        types, rules = self._decisions.types, sharding.rules
        self._add(
            OpType.SHARD,
            state or [self.writer.full(COUNTER, 0)],  # Paddle takes no empty list
            offload_dir=sharding.offload_dir or "",
            bucket_sizes=[len(bucket.parameters) for bucket in self._decisions.buckets],
            scattered=list(map(int, sharding.scattered)),
            counts=[types[name].elements for name in rules],
            choices=[
                int(choice)
                for name, (descent, _, scalars, names) in rules.items()
                for choice in (_DTYPES[types[name].dtype], descent, *scalars, len(names))
            ],
            numbers=[float(number) for rule in rules.values() for number in rule.settings],
            names=list(stubs),
        )

    def _create_codecs(self, packing: Packing) -> None:
        kept = {self._key + CODEC_STEPS_KEY: COUNTER}
        holders = [ranks[0] for ranks in workers_of(self._decisions.memory_groups, 1)]
        if packing.state_size and self._cluster.rank in holders:
            kept[self._key + CODEC_STATE_KEY] = TensorType("float32", (2, packing.state_size))
        super().create_state(kept)
        shapes = [as_matrix(self._decisions.types[name]) for name in packing.names]
        rules = [packing.rules[name] for name in packing.names if packing.rules]
        self._add(
            OpType.COMPRESS,
            [self.writer.from_scope(*each) for each in kept.items()],
            codec=packing.codec.name,
            setting=repr(packing.codec.setting),
            members=packing.members,
            warmup_steps=packing.codec.warmup_steps,
            bucket_sizes=list(map(len, packing.groups)),
            rows=[rows for rows, _ in shapes],
            columns=[columns for _, columns in shapes],
            rules=[rule.kind.value for rule in rules],
            numbers=[float(number) for rule in rules for number in rule.numbers.values()],
            rates=[rule.rate for rule in rules],
        )

    def retake_snapshots(self, root: int) -> None:
        super().retake_snapshots(root)
        if velocities := self._velocities():
            self._add(OpType.BROADCAST, velocities, root=root)
        self._hand_over_local_state()

    def _hand_over_local_state(self) -> None:
        if snapshots := self._snapshots():
            kept = [*snapshots, *self._velocities()]
            watch_all = self._decisions.has_outer_optimizer  # which would enlarge any change
            self._add(OpType.KEEP_LOCAL_STATE, kept, parameters=len(snapshots), watch_all=watch_all)

    def settle_parameters(self, accept: bool) -> None:
        operands = [self._steps(), *self.variables(self._decisions.meeting)]
        self._add(OpType.SETTLE_PARAMETERS, operands, accept=accept)

    def broadcast(self, names: Sequence[str], root: int) -> None:
        self._add(OpType.BROADCAST, self.variables(names), root=root)

    def average(self, names: Sequence[str]) -> None:
        self._add(OpType.AVERAGE, self.variables(names))

    def finish_join(self) -> None:
        shared, meeting = self._decisions.broadcast, self._decisions.meeting
        if not meeting:
            self._add(OpType.FINISH_JOIN, self.variables(shared))
            return
        names = list(dict.fromkeys(meeting + shared))
        schedule = {name: self._decisions.options[name] for name in ("k_steps", "begin_step")}
        operands = [self._steps(), *self.variables(names)]
        self._add(OpType.FINISH_LOCAL_JOIN, operands, parameters=len(meeting), **schedule)

    def begin_step(self, watched: Sequence[Var]) -> None:
        self._add(OpType.BEGIN_STEP, watched)

    def follow_loss_scale(self, scale: Var) -> None:
        dtypes = [_DTYPES[bucket.dtype] for bucket in self._decisions.buckets]
        self._add(OpType.FOLLOW_LOSS_SCALE, [scale, self._unit_of(scale)], dtypes=dtypes)

    def start_all_reduce(self, number: int, bucket: Bucket, keep_memory: bool) -> None:
        self._add(OpType.ALL_REDUCE_START, bucket.vars, bucket=number, keep_memory=keep_memory)

    def hold_back(self, var: Var) -> None:
        self._add(OpType.FENCE, var)

    def claim(self, variables: Sequence[Var]) -> None:
        self._add(OpType.CLAIM, variables)

    def wait(self, number: int, bucket: Bucket) -> None:
        self._add(OpType.ALL_REDUCE_WAIT, bucket.vars, bucket=number)

    def gather_rows(self, number: int, ops: Sequence[Op], extra_row: int) -> None:
        self.writer.gather_rows(self._handle(), ops, number, extra_row)

    def gather_turns(self, buckets: Sequence[Bucket]) -> None:
        self._add(OpType.GATHER_TURNS, _gradients(buckets))

    def take_turn(self, turn: int, buckets: Sequence[Bucket]) -> None:
        self._add(OpType.TAKE_TURN, _gradients(buckets), turn=turn)

    def update_is_due(self, by_optimizer: bool) -> Var:
        return self.writer.update_is_due(self._handle(), by_optimizer)

    def end_step(self, watched: Sequence[Var]) -> None:
        self._add(OpType.END_STEP, watched)

    def share_overflow(self, flag: Var) -> None:
        self._add(OpType.SHARE_OVERFLOW, [flag])

    def start_update(self, number: int, update: BucketUpdate, raw: bool, keep_memory: bool) -> None:
        if not raw:
            self.claim(update.gradients)
        operands = [*update.gradients, *update.operands]
        self._add(OpType.UPDATE_START, operands, bucket=number, raw=raw, keep_memory=keep_memory)

    def finish_update(self, number: int, update: BucketUpdate, raw: bool) -> None:
        operands = [*update.gradients, *update.operands, *update.rates]
        self._add(OpType.UPDATE_WAIT, operands, bucket=number, raw=raw)

    def settle_shards(self, root: int = -1, clear: bool = False) -> None:
        assert self._decisions.sharding
        if state := [
            self.writer.from_scope(*each) for each in self._decisions.sharding.state.items()
        ]:
            self._add(OpType.SETTLE_SHARDS, state, root=root, clear=clear)

    def begin_sharded_step(self, watched: Sequence[Var], state: Sequence[Var]) -> None:
        self._add(OpType.BEGIN_SHARDED_STEP, [*watched, *state])

    def share_norms(self, norms: Sequence[Var], parameters: list[int]) -> None:
        self._add(OpType.SHARE_NORMS, norms, parameters=parameters)

    def update_shards(self, operands: Sequence[Var]) -> None:
        self._add(OpType.UPDATE_SHARDS, operands)

    def begin_local_step(
        self, schedule: Schedule, parameters: Sequence[Var], constants: Sequence[Var]
    ) -> None:
        operands = [self._steps(), *parameters, *constants]
        self._add(OpType.BEGIN_LOCAL_STEP, operands, parameters=len(parameters))

    def end_local_step(
        self, schedule: Schedule, parameters: Sequence[Var], constants: Sequence[Var]
    ) -> None:
        self._add(
            OpType.END_LOCAL_STEP,
            [self._steps(), *parameters, *constants],
            parameters=len(parameters),
            k_steps=schedule.k_steps,
            begin_step=schedule.begin_step,
            outer_lr=repr(schedule.outer_lr),
            outer_momentum=repr(schedule.outer_momentum),
        )


def _gradients(buckets: Sequence[Bucket]) -> list[Var]:
    return [var for bucket in buckets for var in bucket.vars]
