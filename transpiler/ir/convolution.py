"""Paddle's ops for convolutions in two dimensions, and their gradients."""

from collections.abc import Iterator
from typing import NamedTuple

from .graph import Graph, Op, Var
from .paddle_ops import named

_TYPES = named("conv2d conv2d_grad depthwise_conv2d depthwise_conv2d_grad")
# Settings that are for other kernels than the plain one.
_SPECIAL = named("use_mkldnn use_onednn use_addto fuse_relu_before_depthwise_conv")


class Convolution(NamedTuple):
    op: Op
    operands: list[Var]  # x, w, and the gradient of y; or in its place x again
    made: dict[int, Var]  # by its place among x, w and y
    geometry: list[int]  # as csrc/paddle/convolution.cc reads it


def read_convolutions(graph: Graph) -> Iterator[Convolution]:
    """Those in float32, outside control flow."""
    for op in (op for op in graph.ops if op.type in _TYPES):
        (slots, given), results = graph.describe(op), graph.results(op)
        [x], [w] = slots["input"], slots["filter"]
        y = slots.get("outgrad") or slots.get("outputgrad")
        types = [graph.type_of(var) for var in (x, w)]
        is_float32 = all(
            each and each.dtype == "float32" and len(each.shape) == 4 for each in types
        )
        method, paddings = given["padding_algorithm"], list(given["paddings"])
        if not is_float32 or any(map(given.get, _SPECIAL)) or min(paddings) < 0:
            continue
        if len(paddings) == 2:
            paddings = [each for each in paddings for _ in range(2)]
        geometry = [
            *given["strides"],
            *given["dilations"],
            *([0] * 4 if method == "VALID" else paddings),
            *(given["groups"], method == "SAME", given["data_format"] == "NHWC"),
        ]
        places = {"inputgrad": 0, "filtergrad": 1, "out": 2, "output": 2}
        made = {places[name]: variables[0] for name, variables in results.items()}
        yield Convolution(op, [x, w, *(y or [x])], made, list(map(int, geometry)))
