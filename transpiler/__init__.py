"""Rewrites a single-process static Paddle program into a data-parallel one."""

from . import static
from .codecs import OneBit, PowerSGD, TopK
from .errors import CheckpointError, TranspileError
from .frontends.fleet import distributed_optimizer, patch_fleet
from .rewriters.collective import Collective
from .rewriters.grad_all_reduce.rewriter import GradAllReduce
from .rewriters.local_sgd.rewriter import LocalSGD
from .rewriters.multi_thread import MultiThread, SingleProcessMultiThread
from .rewriters.one_bit_adam import OneBitAdam
from .rewriters.sharded_optimizer.rewriter import ShardedOptimizer
from .runtime.between_steps import broadcast_parameters, synchronize
from .runtime.checkpoint import load_checkpoint, save_checkpoint
from .runtime.elastic.loop import elastic
from .runtime.join import join
from .runtime.plan import Plan
from .runtime.plans import plan_of
from .runtime.replicas import Replicas

__all__ = [
    "CheckpointError",
    "Collective",
    "GradAllReduce",
    "LocalSGD",
    "MultiThread",
    "OneBit",
    "OneBitAdam",
    "Plan",
    "PowerSGD",
    "Replicas",
    "ShardedOptimizer",
    "SingleProcessMultiThread",
    "TopK",
    "TranspileError",
    "broadcast_parameters",
    "distributed_optimizer",
    "elastic",
    "join",
    "load_checkpoint",
    "patch_fleet",
    "plan_of",
    "save_checkpoint",
    "static",
    "synchronize",
]
