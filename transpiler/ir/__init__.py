"""The only code that touches Paddle's IR: one interface, and an adapter for each IR."""

import paddle

from ..errors import TranspileError
from .adapter import Adapter, Program
from .pir import PirAdapter

__all__ = ["Adapter", "Program", "adapter_for"]


def adapter_for(program: Program, argument: str) -> Adapter:
    if isinstance(program, paddle.pir.Program):
        return PirAdapter()
    if isinstance(program, paddle.base.framework.Program):
        raise TranspileError(
            f"{argument} is a legacy program, and only PIR programs are supported. "
            "Use Paddle 3.3 without FLAGS_enable_pir_api=0."
        )
    raise TranspileError(
        f"{argument} must be a paddle.static.Program, not {type(program).__name__}."
    )
