"""The verbs with which a rewriter changes a main program. They choose where its ops go."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .analysis import Role, TrainingGraph
from .buckets import Bucket
from .decisions import Decisions
from .gating import repeated_ops, update_ops
from .gradients import row_producers, row_to_add, unsafe_lookups
from .ir.graph import Op, Var
from .loss_scale import scale_to_follow
from .lowering import Lowering, Schedule
from .rollback import roll_back_until_due
from .shard_reader import ShardedUpdate
from .updates import BucketUpdate


class Editor:
    def __init__(self, training: TrainingGraph, decisions: Decisions, lowering: Lowering) -> None:
        self._training, self._decisions, self._lowering = training, decisions, lowering
        self._writer = lowering.writer
        self._ops = training.graph.ops
        self._gradients = {gradient.var for gradient in training.gradients}
        self._after_begin: set[Var] = set()  # what cannot be computed before the step has begun
        self._replaced: list[Op] = []

    @contextmanager
    def step(self) -> Iterator[None]:
        """Run the drift check before any op reads a parameter, and close the step at its end.

        If an exception leaves a step open, the next fails.
        """
        watched = self._variables(self._decisions.watched)
        if sharding := self._decisions.sharding:
            lowering, own = self._at(0), self._training.graph.variables
            state = [own.get(n) or self._writer.from_scope(n, t) for n, t in sharding.state.items()]
            lowering.begin_sharded_step(watched, state)
        else:
            self._at(0).begin_step(watched)
        if scale := scale_to_follow(self._training, self._decisions):
            self._lowering.follow_loss_scale(scale)
        self._after_begin.update(watched)
        for op in self._ops:
            if not self._after_begin.isdisjoint(op.inputs):
                self._after_begin.update(var for var in op.outputs if var.writers[0] is op)
        yield
        self._at(len(self._ops)).end_step(watched)
        if self._decisions.accumulate_steps > 1:
            roll_back_until_due(self._lowering, self._ops[0], self._written_early())

    def _written_early(self) -> list[Var]:
        """The state that changes before the last gradient is ready, and so in every run."""
        end, types = self._training.gradients[-1].ready, self._decisions.types
        return [
            var
            for var in self._variables(self._decisions.filled(Role.STATE))
            # An RNN keeps its dropout's generator as bytes, which have no value at first.
            if var.writers[0].index < end and types[var.name].dtype != "uint8"
        ]

    @contextmanager
    def around_static_collectives(self) -> Iterator[None]:
        """Put the user's own collectives into one order with all that is added meanwhile.

        They block, so ranks whose executors chose different orders could wait for each other.
        """
        places = [op.index for op in self._ops if op.is_static_collective]
        for index in places:
            self._at(index + 1).order_static_collectives()
        yield
        for index in places:
            self._at(index).order_static_collectives()

    def all_reduce(self, buckets: list[Bucket]) -> None:
        for number, bucket, lowering in self._where_ready(buckets):
            lowering.start_all_reduce(number, bucket, self._can_keep_memory(bucket))
        self._wait_for_all(dict(enumerate(buckets)))

    def update_shards(self, buckets: list[Bucket], update: ShardedUpdate) -> None:
        """One op takes the place of the optimizer's, and waits for what is scattered."""
        for number, bucket, lowering in self._where_ready(buckets):
            lowering.start_all_reduce(number, bucket, self._can_keep_memory(bucket))
        scattered = update.sharding.scattered
        self._wait_for_all({n: bucket for n, bucket in enumerate(buckets) if not scattered[n]})
        if update.norms:
            lowering = self._at(min(op.index for op in update.norms))
            types = (self._training.graph.type_of(op.outputs[0]) for op in update.norms)
            norms = [*map(self._writer.zeros_instead_of, update.norms, filter(None, types))]
            lowering.share_norms(norms, list(update.norms.values()))
        self._at(update.replaced[-1].index + 1).update_shards(update.operands)
        self._replaced = update.replaced

    def finish(self) -> None:
        """Last, because places are found by the ops that it removes."""
        if any(var.detached for var in self._training.graph.variables.values()):
            self._writer.order_detached_reads()
        if self._replaced:
            self._writer.remove(self._replaced)

    def update_through_codec(self, buckets: list[Bucket], updates: Sequence[BucketUpdate]) -> None:
        """After the warm-up, skip the optimizer's ops, and send and update by our own.

        What they are given must be sent as they get it. So behind clipping or the like, the
        warm-up needs an allreduce of its own, and what follows it cannot overlap the backward pass.
        """
        ops = sorted((op for update in updates for op in update.ops), key=lambda op: op.index)
        raw = all(update.is_raw for update in updates)
        if raw:
            for number, bucket, lowering in self._where_ready(buckets):
                lowering.start_update(number, updates[number], raw, self._can_keep_memory(bucket))
        else:
            self.all_reduce(buckets)
        self.share_rows()
        for op in self._ops:
            if op.type == "check_finite_and_unscale":
                types = map(self._training.graph.type_of, op.outputs)
                flags = (v for v, t in zip(op.outputs, types, strict=True) if t and not t.is_float)
                self._at(op.index + 1).share_overflow(next(flags))
        lowering = self._at(ops[-1].index + 1)
        for number, update in enumerate(() if raw else updates):
            lowering.start_update(number, update, raw, keep_memory=False)
        for number, update in enumerate(updates):
            lowering.finish_update(number, update, raw)
        self._only_when_due(ops)

    def _where_ready(self, buckets: list[Bucket]) -> Iterator[tuple[int, Bucket, Lowering]]:
        for number, bucket in enumerate(buckets):
            lowering = self._at(bucket.ready)
            # A start does not declare that it writes, and so would not wait for earlier readers.
            if read := [each.var for each in bucket.gradients if each.is_read_early]:
                lowering.claim(read)
            yield number, bucket, lowering
            if bucket is not buckets[-1]:
                self._hold_back(bucket.ready, buckets[number + 1].ready)

    def _can_keep_memory(self, bucket: Bucket) -> bool:
        # The step's first op hands last step's memory back, so it must not race with a producer.
        # On a GPU, Paddle's own pool keeps it.
        return self._after_begin.issuperset(bucket.vars) and not self._decisions.on_gpu

    def _hold_back(self, start: int, end: int) -> None:
        """Keep the backward ops from `start` on behind what has been inserted there.

        Left to itself, the executor may put off a start op until the backward pass is nearly over.
        """
        for op in self._ops[start:end]:
            for var in op.inputs if op.backward else ():
                if self._is_activation_gradient(var):
                    self._at(op.index).hold_back(var)
                    return

    def _wait_for_all(self, buckets: dict[int, Bucket]) -> None:
        """Wait late, but in order, so that early buckets update while later ones travel."""
        places = []
        latest = len(self._ops)
        for bucket in reversed(buckets.values()):
            latest = min(latest, bucket.needed)
            places.append(latest)
        for number, bucket in buckets.items():
            self._at(places.pop()).wait(number, bucket)

    def share_rows(self) -> None:
        """Make each sparse gradient from all replicas' rows. This moves some backward ops."""
        sparse = (gradient for gradient in self._training.gradients if gradient.var.sparse)
        for number, gradient in enumerate(sparse):
            extra_row = row_to_add(self._training.graph, gradient.parameter)
            self._at(gradient.ready).gather_rows(number, row_producers(gradient), extra_row)

    def pad_own_rows(self) -> None:
        """Make the sparse gradients that are not sent as safe as those that are."""
        for op, table in unsafe_lookups(self._training.graph):
            if table.name not in self._decisions.sparse:
                extra_row = row_to_add(self._training.graph, table)
                self._at(op.index + 1).gather_rows(-1, [op], extra_row)

    def update_only_when_due(self) -> None:
        self._only_when_due(update_ops(self._training))

    def _only_when_due(self, ops: list[Op]) -> None:
        """This moves the ops, so nothing can be placed among them afterwards."""
        with self._writer.branch(self._at(ops[-1].index + 1).update_is_due(by_optimizer=True)):
            self._writer.move(ops)

    def update_in_turns(self, buckets: list[Bucket]) -> None:
        """Update once for each replica's share of the gradients, and leave their mean to fetch."""
        ops = repeated_ops(self._training)
        self._at(self._training.gradients[-1].ready).gather_turns(buckets)
        self._lowering.take_turn(0, buckets)
        for turn in range(1, self._decisions.replicas):
            self._at(ops[-1].index + 1).take_turn(turn, buckets)
            self._writer.repeat(ops)
        self._at(ops[-1].index + 1).take_turn(self._decisions.replicas, buckets)

    def meet(self, schedule: Schedule) -> None:
        parameters = self._variables(self._decisions.meeting)
        constants = self._variables(self._decisions.constants)
        self._at(0).begin_local_step(schedule, parameters, constants)
        self._at(len(self._ops)).end_local_step(schedule, parameters, constants)

    def _variables(self, names: Sequence[str]) -> list[Var]:
        return [self._training.graph.variables[name] for name in names]

    def _is_activation_gradient(self, var: Var) -> bool:
        return (
            var not in self._gradients
            and not var.sparse
            and any(op.backward for op in var.writers)
            and (type_ := self._training.graph.type_of(var)) is not None
            # Paddle aborts the process if a custom op takes a scalar in place.
            and type_.shape != ()
        )

    def _at(self, index: int) -> Lowering:
        self._writer.go_before(self._ops[index] if index < len(self._ops) else None)
        return self._lowering
