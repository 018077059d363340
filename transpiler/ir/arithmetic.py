"""Paddle's ops as the arithmetic that leads from a batch's rows to its loss."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from .graph import Graph, Op, Var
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
_SHAPES = ("shape", "shape64")
# Their results are no data, whatever they are given.
MEASURES = frozenset({*_SHAPES, "numel"})
RESHAPES = frozenset({"reshape", "flatten", "flatten_contiguous_range"})
# Their results' sizes are no fixed multiples of their operands'.
RESIZES = frozenset(
    {"concat", "masked_select", "nonzero", "unique", "unique_consecutive", "where_index"}
)
# These have as many rows as their index.
GATHERS = frozenset({"gather", "gather_nd", "index_select"})
# These look at other rows, if their axis is the batch's.
_ALONG_AN_AXIS = frozenset(
    {"amax", "amin", "argsort", "cumsum", "log_softmax", "logsumexp", "max", "mean", "min"}
    | {"p_norm", "prod", "softmax", "sum", "topk", "top_k"}
)
# Two of these give the same values from the same operands and numbers.
_COMPARABLE = frozenset(
    {"fill_constant", "full", "full_int_array", "gather_nd", "logical_and", "logical_not"}
    | {name for name, does in _PLAIN.items() if does in (Does.COMPARE, Does.MULTIPLY)}
    | {"add", "subtract"}
)


def read_arithmetic(graph: Graph, op: Op) -> Arithmetic | None:
    """None for all other ops."""
    if op.type in _PLAIN:
        if _PLAIN[op.type] is Does.COPY and len(op.inputs) > 1:
            return Arithmetic(Does.COPY, graph.describe(op)[0]["x"])
        return Arithmetic(_PLAIN[op.type], op.inputs)
    if op.type in _REDUCTIONS:
        axes = axes_of(graph, op)
        return Arithmetic(_REDUCTIONS[op.type], graph.describe(op)[0]["x"], axes) if axes else None
    if op.type == "numel":
        return Arithmetic(Does.SIZE, op.inputs, _all_axes(graph, op.inputs[0]))
    if op.type not in ("slice", "nll_loss", "pow", "elementwise_pow"):
        return None
    slots, settings = graph.describe(op)
    if op.type == "slice":
        shape = slots["input"][0].maker_before(op.index)
        if not (shape and shape.type in _SHAPES and settings.get("starts")):
            return None
        axes = _all_axes(graph, shape.inputs[0])
        return Arithmetic(Does.SIZE, shape.inputs, (axes[settings["starts"][0]],)) if axes else None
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


def _all_axes(graph: Graph, var: Var) -> tuple[int, ...]:
    type_ = graph.type_of(var)
    return tuple(range(len(type_.shape) or 1)) if type_ else ()


def axes_of(graph: Graph, op: Op) -> tuple[int, ...]:
    """Along which it combines values; none if it does not, or if they are not known."""
    if op.type not in _ALONG_AN_AXIS and op.type not in _REDUCTIONS:
        return ()
    slots, settings = graph.describe(op)
    axes = _all_axes(graph, slots["x"][0])
    given = settings.get("axis", settings.get("dim", None if slots.get("axis") else []))
    if given == [] or any(map(settings.get, ("reduce_all", "asvector", "flatten"))):
        return axes
    listed = given if isinstance(given, list) else [given] if isinstance(given, int | float) else []
    return tuple(sorted(axes[int(each)] for each in listed)) if axes else ()


def differentiated(graph: Graph) -> set[Var]:
    """Has what the backward pass takes a sum or mean of. Empty if Paddle has decomposed its ops."""
    ops = (op for op in graph.ops if op.backward and op.type.removesuffix("_grad") in _REDUCTIONS)
    return {var for op in ops if op.type.endswith("_grad") for var in op.inputs}


def numbers_of(graph: Graph, op: Op) -> tuple[Any, ...] | None:
    """With its operands, they decide its result. None if more may."""
    if op.type not in _COMPARABLE:
        return None
    settings = graph.describe(op)[1]
    return op.type, *(repr(settings.get(name)) for name in ("value", "scale", "bias"))


def factors_of(graph: Graph, var: Var, index: int) -> set[Var]:
    """The tensors of which it is the product, as the op with that index sees it."""
    found, pending = set[Var](), {(var, index)}
    while pending:
        var, index = pending.pop()
        op = var.maker_before(index)
        if op and _PLAIN.get(op.type) in (Does.COPY, Does.MULTIPLY):
            step = read_arithmetic(graph, op)
            pending.update((each, op.index) for each in (step.operands if step else ()))
        else:
            found.add(var)
    return found


def marks_ignored_labels(mask: Var) -> bool:
    """Whether it compares the labels of a cross-entropy, which is 0 for those that it ignores."""
    labels = (var for op in mask.writers if op.type == "not_equal" for var in op.inputs)
    return any("cross_entropy" in op.type for var in labels for op in var.readers)


def is_matrix_product(op: Op) -> bool:
    return op.type == "matmul"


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
