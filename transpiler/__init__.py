"""Rewrites a single-process static Paddle program into a data-parallel one."""

from .errors import TranspileError
from .plan import Plan
from .rewriters.collective import Collective
from .rewriters.grad_all_reduce import GradAllReduce
from .runtime.broadcast import broadcast_parameters

__all__ = ["Collective", "GradAllReduce", "Plan", "TranspileError", "broadcast_parameters"]
