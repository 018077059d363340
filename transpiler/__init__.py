"""Rewrites a single-process static Paddle program into a data-parallel one."""

from . import static
from .compression import OneBit, PowerSGD, TopK
from .errors import CheckpointError, TranspileError
from .fleet import distributed_optimizer, patch_fleet
from .plan import Plan
from .rewriters.collective import Collective
from .rewriters.grad_all_reduce import GradAllReduce
from .rewriters.local_sgd import LocalSGD
from .rewriters.one_bit_adam import OneBitAdam
from .rewriters.sharded_optimizer import ShardedOptimizer
from .rewriters.threads import MultiThread, SingleProcessMultiThread
from .runtime.between_steps import broadcast_parameters, synchronize
from .runtime.checkpoint import load_checkpoint, save_checkpoint
from .runtime.join import join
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
    "join",
    "load_checkpoint",
    "patch_fleet",
    "plan_of",
    "save_checkpoint",
    "static",
    "synchronize",
]
