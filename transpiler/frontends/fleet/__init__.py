"""Stands in for Paddle's fleet in static, collective scripts."""

from .optimizer import distributed_optimizer
from .patch import patch_fleet

__all__ = ["distributed_optimizer", "patch_fleet"]
