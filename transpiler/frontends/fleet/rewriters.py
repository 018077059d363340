"""Chooses the rewriter that a strategy asks for."""

import functools
from typing import Any

from ...codecs import TopK
from ...codecs.codec import Compression
from ...errors import TranspileError
from ...rewriters.collective import Collective
from ...rewriters.grad_all_reduce.rewriter import GradAllReduce
from ...rewriters.local_sgd.rewriter import LocalSGD
from ...rewriters.sharded_optimizer.rewriter import ShardedOptimizer
from ...runtime.launch import say_once

_EXCLUDES = {
    "sharding": ("localsgd", "dgc", "fp16_allreduce", "lamb", "lars"),
    "localsgd": ("dgc", "gradient_merge", "sync_batch_norm"),
    "dgc": ("fp16_allreduce", "lamb", "lars"),
    "lamb": ("lars",),
}
_DGC_SPARSITY = 0.999  # fleet's, where the strategy lists none


def rewriter_for(strategy: Any) -> Collective:
    """This takes the protobuf."""
    for first, others in _EXCLUDES.items():
        for second in others:
            if getattr(strategy, first) and getattr(strategy, second):
                raise TranspileError(
                    f"strategy.{first} and strategy.{second} cannot be combined. Turn one off."
                )
    runs, bucket_bytes = _accumulate_steps(strategy), _bucket_bytes(strategy)
    if not (strategy.sharding or strategy.localsgd):
        return GradAllReduce(
            _count(strategy, "nccl_comm_num"),
            compression=_compression(strategy),
            bucket_bytes=bucket_bytes,
            accumulate_steps=runs,
            sync_batch_norm=strategy.sync_batch_norm,
        )
    if bucket_bytes:
        say_once(
            "under sharding and localsgd, fuse_all_reduce_ops and fuse_grad_size_in_MB are ignored."
        )
    if strategy.sharding:
        return ShardedOptimizer(accumulate_steps=runs, sync_batch_norm=strategy.sync_batch_norm)
    rewriter = LocalSGD(
        _count(strategy, "nccl_comm_num"),
        k_steps=_count(strategy, "localsgd_configs.k_steps"),
        begin_step=_count(strategy, "localsgd_configs.begin_step", least=0),
        compression=_compression(strategy),
    )
    rewriter.averages_statistics = True
    return rewriter


def _count(strategy: Any, field: str, least: int = 1) -> int:
    value: int = functools.reduce(getattr, field.split("."), strategy)
    if value < least:
        raise TranspileError(f"strategy.{field} must be {least} or more, not {value}.")
    return value


def _accumulate_steps(strategy: Any) -> int:
    merged = _count(strategy, "gradient_merge_configs.k_steps") if strategy.gradient_merge else 1
    own = _count(strategy, "sharding_configs.gradient_merge_acc_step") if strategy.sharding else 1
    if 1 < merged != own > 1:
        raise TranspileError(
            f"strategy.gradient_merge_configs.k_steps is {merged}, but "
            f"sharding_configs.gradient_merge_acc_step is {own}. Set only one of them."
        )
    return max(merged, own)


def _bucket_bytes(strategy: Any) -> int | None:
    if not strategy.fuse_all_reduce_ops:
        return 1
    if strategy.fuse_grad_size_in_MB == type(strategy)().fuse_grad_size_in_MB:
        return None
    return _count(strategy, "fuse_grad_size_in_MB", least=0) << 20 or 1


def _compression(strategy: Any) -> Compression:
    if not strategy.dgc:
        return "fp16" if strategy.fp16_allreduce else None
    # The protobuf holds 32 bits, in which 0.999 is 0.9990000129.
    levels = [round(level, 7) for level in strategy.dgc_configs.sparsity] or [_DGC_SPARSITY]
    if len(set(levels)) > 1 or not 0 <= levels[0] < 1:
        raise TranspileError(
            f"strategy.dgc_configs.sparsity must have one value, from 0 to below 1, not {levels}. "
            "In place of a ramp, raise rampup_begin_step: no step before it is compressed."
        )
    warmup_steps = _count(strategy, "dgc_configs.rampup_begin_step", least=0)
    return TopK(round(1 - levels[0], 7), warmup_steps)
