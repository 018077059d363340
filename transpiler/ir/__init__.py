"""The only code that touches Paddle's IR: one interface, and an adapter for each IR."""

import paddle

from ..errors import TranspileError
from .adapter import Adapter, Program
from .legacy import LegacyAdapter
from .pir import PirAdapter

__all__ = ["Adapter", "Program", "adapter_for"]


def adapter_for(program: Program, argument: str = "main_program") -> Adapter:
    if isinstance(program, paddle.pir.Program):
        return PirAdapter()
    if isinstance(program, paddle.base.framework.Program):
        return LegacyAdapter()
    raise TranspileError(
        f"{argument} must be a paddle.static.Program, not {type(program).__name__}."
    )
