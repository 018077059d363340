"""Finds the dense gradients that are zero but for the rows that an embedding has looked up."""

from collections.abc import Iterator
from typing import NamedTuple

from ...analysis.roles import TrainingGraph
from ...ir.graph import Op, TensorType, Var
from ...ir.own_ops import OwnOp
from ...ir.paddle_ops import LOOKUP_GRADIENTS, SUM, ids_of
from ...plan.buckets import buckets_in
from ...plan.spec import Spec
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter

NOTE_ROWS = OwnOp("note_rows", numbers=("table",))

# A smaller one is not worth the round trip for the counts of rows.
_LEAST_BYTES = 256 << 10
_MOST_ROWS = 2**32 - 1


class Table(NamedTuple):
    name: str
    bucket: int
    position: int  # in that
    rows: int


def can_go_by_rows(type_: TensorType) -> bool:
    return type_.nbytes >= _LEAST_BYTES and len(type_.shape) == 2 and type_.shape[0] <= _MOST_ROWS


def find_tables(training: TrainingGraph, spec: Spec) -> Iterator[Table]:
    if spec.codec or spec.backend.on_gpu or spec.backend.library or spec.replicas == 1:
        return
    for bucket in buckets_in(training, spec.buckets) if spec.threads == 1 else ():
        for position, each in enumerate(bucket.gradients):
            if can_go_by_rows(each.type) and _lookups(each.var, each.ready):
                yield Table(each.parameter.name, bucket.number, position, each.type.shape[0])


def note_rows(editor: Editor[Emitter], tables: tuple[Table, ...]) -> None:
    for number, table in enumerate(tables):
        gradient = editor.buckets[table.bucket].gradients[table.position]
        for op in _lookups(gradient.var, gradient.ready):
            editor.at(op.index).add(NOTE_ROWS, [ids_of(editor.training.graph, op)], number)


def _lookups(var: Var, index: int) -> list[Op]:
    """The gradient ops whose sum it is at that place. Empty if anything else adds to it."""
    op = var.maker_before(index)
    if op is None or var.detached:
        return []
    if op.type in LOOKUP_GRADIENTS:
        return [op]
    parts = [_lookups(each, op.index) for each in op.inputs] if op.type == SUM else []
    return [each for part in parts for each in part] if all(parts) else []
