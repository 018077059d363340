"""What a plan with a codec has decided."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...ops._core import codec_pieces, codec_sizes
from ..ir.graph import TensorType
from .codec import Codec

# Of a codec's state. Checkpoints know what becomes of each when the workers change.
PIECE_KINDS = ("residual", "velocity", "server_residual", "factor")


class Shape(NamedTuple):
    """A tensor as a matrix. With at most one size above 1 it is a vector, and has one column."""

    rows: int
    columns: int
    momentum: float = 0  # for a codec that keeps each worker's velocity
    kept: float = 1  # the part of its residual that a block codec carries into the next step

    @classmethod
    def of(cls, type_: TensorType) -> "Shape":
        rows = next((size for size in type_.shape if size > 1), 1)
        return cls(rows, type_.elements // rows)


class CodecSetup(NamedTuple):
    name: str
    setting: float
    warmup_steps: int
    members: int  # the ranks between which packed bytes travel
    shapes: list[list[Shape]]  # by group


class Packing(NamedTuple):
    setup: CodecSetup
    groups: Sequence[tuple[str, ...]]  # the parameters that are packed together
    state_size: int  # the floats that a worker keeps
    packed_bytes: list[int]  # by group

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]


def plan_packing(
    codec: Codec, members: int, groups: Sequence[tuple[str, ...]], shapes: list[list[Shape]]
) -> Packing:
    setup = CodecSetup(codec.name, codec.setting, codec.warmup_steps, members, shapes)
    for kind in {piece[0] for piece in codec_pieces(setup, 0)}.difference(PIECE_KINDS):
        raise ValueError(f"{codec.name} has state of the kind {kind!r}, not one of {PIECE_KINDS}.")
    return Packing(setup, groups, *codec_sizes(setup))


def packed_bytes(codec: Codec, types: Iterable[TensorType]) -> int:
    return plan_packing(codec, 1, (), [list(map(Shape.of, types))]).packed_bytes[0]


def workers_of(hosts: Sequence[int], threads: int) -> list[list[int]]:
    """The replicas that each worker speaks for. The first of them keeps its state."""
    workers = defaultdict(list)
    spans_hosts = any(hosts)
    for replica in range(len(hosts) * threads):
        workers[hosts[replica // threads] if spans_hosts else replica].append(replica)
    return list(workers.values())
