"""What all rewriters that share gradients have in common: the frame of a step, and its spec."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ...analysis.gradients import row_producers, row_to_add
from ...analysis.loss_scale import scale_to_follow
from ...analysis.roles import Role
from ...ir.graph import Var
from ...ir.own_ops import Effect, OwnOp
from ...plan.buckets import Bucket
from ...plan.explain import count, size, some
from ...plan.spec import Spec, unshown
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter
from .batch_norm import synchronise_batch_norms
from .table_rows import Table, note_rows
from .weights import weigh_runs

BEGIN_STEP = OwnOp("begin_step", writes=True)
FOLLOW_LOSS_SCALE = OwnOp("follow_loss_scale")
# Only the wait declares that it writes the gradients. Nothing reads them in between.
START_ALL_REDUCE = OwnOp("all_reduce_start", Effect.STARTS, numbers=("bucket", "reuse_memory"))
WAIT = OwnOp(
    "all_reduce_wait",
    Effect.COMPLETES,
    writes=True,
    numbers=("bucket",),
    lazily="all_reduce_wait_lazily",
)
GATHER_ROWS = OwnOp("gather_rows", Effect.MAKES_EQUAL, writes=True, numbers=("table", "extra_row"))
END_STEP = OwnOp("end_step")


@dataclass(frozen=True, kw_only=True)
class SharingSpec(Spec):
    adds_up: bool = unshown(False)  # in place of averaging
    tables: tuple[Table, ...] = ()  # dense gradients that may travel by rows
    rows_used: int = field(default=0, compare=False, repr=False)  # of each, in a prediction

    @property
    def moves_ops(self) -> bool:
        return bool(self.batch_norms) or super().moves_ops

    @property
    def residuals_are_scaled(self) -> bool:
        return bool(self.packing and self.packing.state_size)

    def explain_traffic(self) -> Iterator[str]:
        verb = "add up" if self.adds_up else "average"
        yield f"  each update  {verb} {self._gradients()}, in {count(len(self.buckets), 'bucket')}"
        for number, bucket in enumerate(self.buckets):
            sizes = f"{size(bucket.nbytes):>10}"
            if self.packing:
                sizes += f" -> {size(self.packing.packed_bytes[number]):>10}"
            yield f"    bucket {number:<3} {sizes} {bucket.dtype:<8} {some(bucket.parameters)}"
        if names := self.table_names:
            yield f"    by the rows that were used, if those are fewer bytes: {some(names)}"
        if self.sparse:
            yield f"    only the rows that were used of {some(self.sparse)}"

    @property
    def table_names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.tables)

    def using_rows(self, rows: int) -> Spec:
        return replace(self, rows_used=rows)

    def _collectives(self, bucket: int) -> Iterator[tuple[str, int]]:
        rest = self.buckets[bucket].nbytes
        for table in (each for each in self.tables if each.bucket == bucket and self.rows_used):
            whole = self.state.types[table.name].nbytes
            yield "all_gather", 8 * self.replicas  # the counts
            # Each row has its id beside it.
            if (gathered := self.replicas * self.rows_used * (whole // table.rows + 4)) <= whole:
                rest -= whole
                yield "all_gather", gathered
        yield from self._whole(bucket, rest)

    def _whole(self, bucket: int, nbytes: int) -> Iterator[tuple[str, int]]:
        """For the bytes that do not go by rows."""
        if nbytes:
            yield "all_reduce", nbytes

    def _gradients(self) -> str:
        number = sum(len(bucket.parameters) for bucket in self.buckets)
        return f"{count(number, 'gradient')}, {size(sum(each.nbytes for each in self.buckets))}"


@contextmanager
def step(
    editor: Editor[Emitter], spec: SharingSpec, state: Sequence[Var] = ()
) -> Iterator[Callable[[Bucket], bool]]:
    """Run the drift check before any op reads a parameter, and close the step at its end.

    If an exception leaves a step open, the next fails. Yields what says whether a bucket's
    gradients can have last step's memory again.
    """
    emit = editor.at_start()
    watched = emit.variables(spec.state.watched)
    emit.add(BEGIN_STEP, [*watched, *state])
    if scale := followed_scale(editor, spec):
        emit.add(FOLLOW_LOSS_SCALE, [scale, emit.unit_of(scale)])
    weigh_runs(editor, spec)
    note_rows(editor, spec.tables)
    if spec.batch_norms:
        synchronise_batch_norms(editor)
    # The first op hands that memory back, so it must not race with a producer.
    later = set(watched)
    for op in editor.training.graph.ops:
        if not later.isdisjoint(op.inputs):
            later.update(var for var in op.outputs if var.writers[0] is op)
    # On a GPU, Paddle's own pool keeps it.
    yield lambda bucket: later.issuperset(bucket.vars) and not spec.backend.on_gpu
    editor.at_end().add(END_STEP, watched)
    roll_back_early_state(editor, spec)


def followed_scale(editor: Editor[Any], spec: SharingSpec) -> Var | None:
    """None if the plan keeps nothing in scaled units from one run to the next."""
    codec = spec.codec.name if spec.codec and spec.residuals_are_scaled else None
    return scale_to_follow(editor.training, codec) if codec or spec.accumulate_steps > 1 else None


def roll_back_early_state(editor: Editor[Any], spec: Spec) -> None:
    """That which changes before the last gradient is ready, and so in every run."""
    if not spec.skips_updates:
        return
    training, emit = editor.training, editor.at_end()
    early = [
        var
        for var in emit.variables(spec.state.with_role(Role.STATE))
        if var.writers[0].index < training.gradients[-1].ready
        # An RNN keeps its dropout's generator as bytes, which have no value at first.
        and spec.state.types[var.name].dtype != "uint8"
    ]
    if early:
        emit.roll_back_until_due(training.graph.ops[0], early)


def all_reduce(
    editor: Editor[Emitter], can_reuse: Callable[[Bucket], bool], awaited: Sequence[Bucket]
) -> None:
    """Start every bucket as soon as it is ready, and wait for some as late as can be."""
    for bucket, emit in editor.after_producers():
        emit.add(START_ALL_REDUCE, bucket.vars, bucket.number, can_reuse(bucket))
    for bucket, emit in editor.before_consumers(awaited):
        emit.add(WAIT, bucket.vars, bucket.number)


def share_rows(editor: Editor[Emitter]) -> None:
    """Make each sparse gradient from all replicas' rows. This moves some backward ops."""
    training = editor.training
    for table, gradient in enumerate(each for each in training.gradients if each.var.sparse):
        extra_row = row_to_add(training.graph, gradient.parameter)
        editor.at(gradient.ready).replace_rows(
            GATHER_ROWS, row_producers(gradient), table, extra_row
        )
