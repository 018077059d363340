"""Keeps a script from fetching a mean gradient that our own update never computes."""

from collections.abc import Sequence
from typing import Any

from ..ir import Program, adapter_for
from ..ir.writer import OpType


def require_no_gradient(program: Program, fetch_list: Sequence[Any] | None) -> None:
    if not fetch_list:
        return
    ir = adapter_for(program)
    graph = ir.read(program)
    starts = (op for op in graph.ops if op.type in (OpType.ALL_REDUCE_START, OpType.UPDATE_START))
    gradients = {var for op in starts for var in op.inputs[1:] if not var.persists}
    for number, fetched in enumerate(fetch_list):
        if (value := ir.fetched(program, fetched)) is not None and graph.find(value) in gradients:
            raise RuntimeError(
                f"fetch_list[{number}] is a gradient, but this plan takes the momentum before the "
                "codec, so after the warm-up no mean gradient exists. Leave it out, or use "
                'GradAllReduce(compression="int8"), which keeps one.'
            )
