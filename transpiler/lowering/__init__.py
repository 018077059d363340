"""Which ops carry out a plan: our own, or Paddle's."""

from ...ops.cluster import Cluster
from ..decisions import Decisions
from ..ir.writer import Writer
from .lowering import SNAPSHOT_KEY, Lowering, Schedule
from .own_ops import OwnOps
from .paddle_ops import PaddleOps

__all__ = ["SNAPSHOT_KEY", "Lowering", "Schedule", "lowering_for"]


def lowering_for(writer: Writer, decisions: Decisions, cluster: Cluster, key: str) -> Lowering:
    kind = OwnOps if decisions.library is None else PaddleOps
    return kind(writer, decisions, cluster, key)
