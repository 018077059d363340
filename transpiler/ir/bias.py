"""Paddle's op for the gradients of a sum, where one of its two terms is a bias."""

from collections.abc import Iterator
from typing import NamedTuple

from .graph import Graph, Op, Var

# For fewer values Paddle's own op is as fast.
_LEAST_VALUES = 128


class BiasGradient(NamedTuple):
    op: Op
    given: Var  # the gradient of the sum
    bias: Var
    axis: int  # of the sum, along which the bias's values lie
    of_bias: Var
    of_other: Var | None  # which equals `given`


def read_bias_gradients(graph: Graph) -> Iterator[BiasGradient]:
    """Those in float32, outside control flow."""
    for op in (op for op in graph.ops if op.type == "add_grad"):
        (slots, settings), results = graph.describe(op), graph.results(op)
        [other], [bias], [given] = (slots[name] for name in ("x", "y", "outgrad"))
        whole, own = graph.type_of(other), graph.type_of(bias)
        if not (whole and own and whole.dtype == own.dtype == "float32" and "ygrad" in results):
            continue
        first = settings["axis"] if settings["axis"] >= 0 else len(whole.shape) - len(own.shape)
        axes = [(axis, size) for axis, size in enumerate(own.shape, first) if size != 1]
        fits = 0 <= first <= len(whole.shape) - len(own.shape) and len(axes) == 1
        if fits and _LEAST_VALUES <= axes[0][1] == whole.shape[axes[0][0]]:
            of_other = results.get("xgrad", [None])[0]
            yield BiasGradient(op, given, bias, axes[0][0], results["ygrad"][0], of_other)
