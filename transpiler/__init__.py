"""Rewrites a single-process static Paddle program into a data-parallel one."""

from . import static
from .errors import TranspileError
from .plan import Plan
from .rewriters.collective import Collective
from .rewriters.grad_all_reduce import GradAllReduce
from .rewriters.local_sgd import LocalSGD
from .rewriters.threads import MultiThread, SingleProcessMultiThread
from .runtime.between_steps import broadcast_parameters, synchronize
from .runtime.replicas import Replicas

__all__ = [
    "Collective",
    "GradAllReduce",
    "LocalSGD",
    "MultiThread",
    "Plan",
    "Replicas",
    "SingleProcessMultiThread",
    "TranspileError",
    "broadcast_parameters",
    "static",
    "synchronize",
]
