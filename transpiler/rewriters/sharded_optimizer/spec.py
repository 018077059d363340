from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.graph import TensorType
from ...ir.own_ops import Effect, OwnOp
from ...ir.paddle_ops import Settings
from ...plan.explain import size, some
from ..grad_all_reduce.step import SharingSpec

# What these take is in csrc/core/algorithms/sharded_optimizer/sharded_optimizer.h.
SHARE_NORMS = OwnOp("share_norms", Effect.MAKES_EQUAL, writes=True)
UPDATE_SHARDS = OwnOp("update_shards", Effect.CONSUMES, writes=True)
SHOW_SHARD = OwnOp("show_shard", writes=True)
CLEAR_SHARD = OwnOp("clear_shard", writes=True)
SETTLE_SHARD = OwnOp("settle_shard", writes=True, numbers=("root",))


class ShardRule(NamedTuple):
    kind: str  # as an `Optimizer` has it
    settings: Settings
    elements: int
    # Which of the update's scalars, or -1.
    rate: int
    factor: int
    skip: int
    state: tuple[str, ...]  # the moments, and then any master copy

    def __str__(self) -> str:
        return ", ".join(
            filter(None, [self.kind, str(self.settings), "clipped" * (self.factor >= 0)])
        )


@dataclass(frozen=True, kw_only=True)
class ShardedSpec(SharingSpec):
    bucket_bytes: int
    accumulate_steps: int
    updated_by: dict[str, ShardRule]  # by parameter, in the order of the buckets
    scattered: tuple[bool, ...]  # by bucket; in the others, every rank gets the whole mean
    # These follow from the above.
    normed: tuple[int, ...] = field(compare=False)  # the parameter of each norm that clipping takes
    shard_types: dict[str, TensorType] = field(compare=False)  # whole, in the dtype that we keep
    masters: dict[str, str] = field(compare=False)  # those that are master copies, and of what
    offload_dir: str | None = field(default=None, compare=False)  # in which ranks may differ

    algorithm = "sharded_optimizer"
    works_alone = moves_ops = True

    @property
    def state_bytes(self) -> int:
        return sum(type_.nbytes for type_ in self.shard_types.values())

    def _whole(self, bucket: int, nbytes: int) -> Iterator[tuple[str, int]]:
        if nbytes:
            yield "reduce_scatter" if self.scattered[bucket] else "all_reduce", nbytes
        yield "all_gather", self.buckets[bucket].nbytes

    def explain_more(self) -> Iterator[str]:
        total, ranks = self.state_bytes, self.replicas
        where = f", swapped to {self.offload_dir}" if self.offload_dir else ", in memory"
        yield f"  sharded      a rank has {size(total // ranks)} of {size(total)} of state{where}"
        whole = [str(number) for number, each in enumerate(self.scattered) if not each]
        if (which := some(whole)) and ranks > 1:
            yield f"    other ops need the whole mean of bucket {which}: 1.5 times its traffic"
