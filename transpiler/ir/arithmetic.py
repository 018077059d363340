"""Paddle's ops as the arithmetic that leads from a batch's rows to its loss."""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...ops.communicator import REDUCTIONS
from .axes import all_axes, combined_axes, measured_axis
from .graph import Graph, Op, Var
from .own_ops import STATIC_ALL_REDUCE
from .paddle_ops import LINEAR


class Does(enum.Enum):
    COPY = enum.auto()  # the same values, in another shape or dtype
    ADD = enum.auto()  # or subtract, or lay side by side
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    INVERT = enum.auto()
    FLOOR = enum.auto()  # keeps a number away from zero
    COMPARE = enum.auto()
    SUM = enum.auto()
    MEAN = enum.auto()
    DIVIDED_SUM = enum.auto()  # a loss that sums its rows, and divides by a count of its own
    SIZE = enum.auto()
    MEAN_OVER_RANKS = enum.auto()


class Arithmetic(NamedTuple):
    does: Does
    operands: list[Var]
    axes: tuple[int, ...] = ()  # that it reduces or measures, from 0
    divisor: Var | None = None  # of a DIVIDED_SUM


_PLAIN = {
    name: does
    for does, names in {
        Does.COPY: """assign assign_out cast flatten flatten_contiguous_range reshape share_data
            squeeze transpose unsqueeze""",
        Does.ADD: "add add_n concat stack subtract",
        Does.MULTIPLY: "multiply scale",
        Does.DIVIDE: "divide",
        Does.INVERT: "reciprocal",
        Does.FLOOR: "clip fmax maximum where",
        Does.COMPARE: "equal greater_equal greater_than less_equal less_than not_equal",
    }.items()
    for name in names.split()
}
_REDUCTIONS = {"sum": Does.SUM, "mean": Does.MEAN, "mean_all": Does.MEAN}
# Two of these give the same values from the same operands and numbers.
_COMPARABLE = frozenset(
    {"fill_constant", "full", "full_int_array", "gather_nd", "logical_and", "logical_not"}
    | {"full_like", "logical_or", "sequence_mask", "slice", "strided_slice", "where"}
    | {name for name, does in _PLAIN.items() if does in (Does.COMPARE, Does.MULTIPLY)}
    | {"add", "mod", "remainder", "subtract"}
)
_NUMBERS = ("axes", "bias", "ends", "maxlen", "scale", "starts", "strides", "value")
# The most that is added only to guard against zero, and the least that Paddle passes for no limit.
_EPSILON, _NO_LIMIT = 1e-4, 1e9


def read_arithmetic(graph: Graph, op: Op) -> Arithmetic | None:
    """None for all other ops."""
    if op.type in _PLAIN:
        if _PLAIN[op.type] is Does.COPY and len(op.inputs) > 1:
            return Arithmetic(Does.COPY, graph.describe(op)[0]["x"])
        return Arithmetic(_PLAIN[op.type], op.inputs)
    if op.type in _REDUCTIONS:
        axes = combined_axes(graph, op)
        return Arithmetic(_REDUCTIONS[op.type], graph.describe(op)[0]["x"], axes) if axes else None
    if op.type == "numel":
        return Arithmetic(Does.SIZE, op.inputs, all_axes(graph, op.inputs[0]))
    if takes_mean_over_ranks(graph, op):
        return Arithmetic(Does.MEAN_OVER_RANKS, graph.describe(op)[0]["x"])
    if op.type not in ("slice", "nll_loss", "pow", "elementwise_pow"):
        return None
    slots, settings = graph.describe(op)
    if op.type == "slice":
        measured = measured_axis(graph, op)
        return Arithmetic(Does.SIZE, [measured[0]], measured[1:]) if measured else None
    if op.type == "nll_loss":
        if settings["reduction"] != "mean":
            return None
        count = graph.results(op)["totalweight"][0]
        return Arithmetic(Does.DIVIDED_SUM, slots["label"] + slots.get("weight", []), divisor=count)
    exponent = settings.get("factor", settings.get("y"))
    if (
        slots.get("y")
        and (constant := slots["y"][0].maker_before(op.index))
        and not constant.inputs
    ):
        exponent = graph.describe(constant)[1].get("value")
    return Arithmetic(Does.INVERT, slots["x"]) if exponent == -1 else None


def takes_mean_over_ranks(graph: Graph, op: Op) -> bool:
    return op.own is STATIC_ALL_REDUCE and graph.describe(op)[1]["op"] == REDUCTIONS["mean"]


def distorts(graph: Graph, op: Op) -> bool:
    """Whether an op that takes a count and constants changes more than a count of 0."""
    if _PLAIN.get(op.type) not in (Does.ADD, Does.FLOOR) and op.type != "scale":
        return False
    settings = graph.describe(op)[1]
    if op.type == "scale":
        return bool(abs(settings["bias"]) > _EPSILON)
    if op.type == "clip":
        return bool((settings.get("min") or 0) > 1 or (settings.get("max") or math.inf) < _NO_LIMIT)
    limit = _EPSILON if _PLAIN[op.type] is Does.ADD else 1
    return not chooses(op) and largest_constant(graph, op) > limit


def largest_constant(graph: Graph, op: Op) -> float:
    """Among its operands, without the sign."""
    makers = filter(None, (var.maker_before(op.index) for var in op.inputs))
    fills = (each for each in makers if not each.inputs or each.type == "full_like")
    return max((abs(graph.describe(each)[1].get("value") or 0) for each in fills), default=0)


def fills_a_scalar(graph: Graph, op: Op) -> bool:
    """As `zeros_like` of a scalar does, which takes nothing from its operand."""
    type_ = graph.type_of(op.outputs[0]) if op.type == "full_like" else None
    return (
        type_ is not None
        and set(type_.shape) <= {1}
        and graph.describe(op)[1].get("value") is not None
    )


def chooses(op: Op) -> bool:
    return op.type == "where"


def selectors(graph: Graph, op: Op) -> set[Var]:
    """Tensors that make what it takes from another count for nothing, where they are 0."""
    if op.type not in ("masked_select", "multiply", "where"):
        return set()
    found = {each for var in op.inputs for each in factors_of(graph, var, op.index)}
    tests = (w for var in found for w in var.writers if w.type in ("greater_than", "not_equal"))
    return found | {each for w in tests for each in factors_of(graph, w.inputs[0], w.index)}


def differentiated(graph: Graph) -> set[Var]:
    """Has what the backward pass takes a sum or mean of. Empty if Paddle has decomposed its ops."""
    ops = (op for op in graph.ops if op.backward and op.type.removesuffix("_grad") in _REDUCTIONS)
    return {var for op in ops if op.type.endswith("_grad") for var in op.inputs}


def numbers_of(graph: Graph, op: Op) -> tuple[Any, ...] | None:
    """With its operands, they decide its result. None if more may."""
    if op.type not in _COMPARABLE:
        return None
    settings = graph.describe(op)[1]
    return op.type, *(repr(settings.get(name)) for name in _NUMBERS)


def factors_of(graph: Graph, var: Var, index: int) -> set[Var]:
    """The tensors of which it is the product, as the op with that index sees it."""
    found, pending = set[Var](), {(var, index)}
    while pending:
        var, index = pending.pop()
        op = var.maker_before(index)
        if op and _PLAIN.get(op.type) in (Does.COPY, Does.MULTIPLY):
            step = read_arithmetic(graph, op)
            pending.update((each, op.index) for each in (step.operands if step else ()))
        elif op and op.type == "divide":
            pending.add((op.inputs[0], op.index))
        else:
            found.add(var)
    return found


def marks_ignored_labels(mask: Var) -> bool:
    """Whether it compares the labels of a cross-entropy, which is 0 for those that it ignores."""
    labels = (var for op in mask.writers if op.type == "not_equal" for var in op.inputs)
    return any("cross_entropy" in op.type for var in labels for op in var.readers)


def seeds(graph: Graph) -> Iterator[tuple[Op, Var]]:
    """The ops that begin a backward pass, each with the loss that it is for."""
    for op in graph.ops:
        if op.differentiates:
            yield op, op.differentiates
        elif op.type == "full_like" and _only_goes_backward(op):
            slots, settings = graph.describe(op)
            if settings.get("value") == 1:
                yield op, slots["x"][0]


def _only_goes_backward(op: Op) -> bool:
    pending, found = [op], False
    while pending:
        maker = pending.pop()
        for reader in (each for var in maker.outputs for each in var.readers):
            found |= reader.backward
            if not reader.backward and reader.index > maker.index:
                if reader.type not in LINEAR:
                    return False
                pending.append(reader)
    return found
