"""What Paddle's ops do with the axes of their operands."""

from .graph import Graph, Op, Var
from .paddle_ops import named

_SHAPES = ("shape", "shape64")
# Their results are no data, whatever they are given.
MEASURES = frozenset({*_SHAPES, "numel"})
RESHAPES = frozenset({"reshape", "flatten", "flatten_contiguous_range"})
# Their results' sizes are no fixed multiples of their operands'.
_RESIZES = named(
    """bincount distribute_fpn_proposals generate_proposals graph_send_recv graph_send_ue_recv
    masked_select multiclass_nms3 nms nonzero repeat_interleave_with_tensor_index segment_pool
    send_u_recv send_ue_recv sequence_expand sequence_pool sequence_unpad unique unique_consecutive
    where_index"""
)
# These have as many rows as an operand with one of the names that follow.
_LOOKUPS = named(
    """gather gather_nd graph_send_uv index_select psroi_pool roi_align roi_pool send_uv
    take_along_axis"""
)
_INDICES = ("index", "indices", "boxes", "rois", "srcindex")
# These look at other rows, if their axis is the batch's.
_ALONG_AN_AXIS = named(
    """amax amin argsort cummax cummin cumprod cumsum flip frobenius_norm kthvalue log_softmax
    logcumsumexp logsumexp max mean mean_all median min mode nanmedian norm p_norm prod roll softmax
    sum top_k topk"""
)
_OF_ALL_VALUES = ("bincount", "histogram")
# These line their operands up by the last axis.
_BROADCASTING = named(
    """add divide equal greater_equal greater_than less_equal less_than logical_and logical_or
    maximum minimum multiply not_equal subtract where"""
)
_PRODUCTS = ("matmul", "bmm")


def all_axes(graph: Graph, var: Var) -> tuple[int, ...]:
    type_ = graph.type_of(var)
    return tuple(range(len(type_.shape) or 1)) if type_ else ()


def measured_axis(graph: Graph, op: Op) -> tuple[Var, int] | None:
    """For the slice in `paddle.shape(x)[axis]`."""
    slots, settings = graph.describe(op)
    shape = slots["input"][0].maker_before(op.index)
    if not (shape and shape.type in _SHAPES and settings.get("starts")):
        return None
    axes = all_axes(graph, shape.inputs[0])
    return (shape.inputs[0], axes[settings["starts"][0]]) if axes else None


def combined_axes(graph: Graph, op: Op) -> tuple[int, ...]:
    """Along which it combines or moves values; none if it does not, or if they are not known."""
    if op.type in _OF_ALL_VALUES:
        return (0,)
    if op.type in ("slice", "strided_slice"):
        # Bounds that are computed usually part two batches that were joined.
        slots, settings = graph.describe(op)
        is_fixed = all(not v.writers[0].inputs for v in _bounds(op, slots))
        return tuple(settings["axes"]) if is_fixed else ()
    if op.type not in _ALONG_AN_AXIS:
        return ()
    slots, settings = graph.describe(op)
    axes = all_axes(graph, slots["x"][0])
    given = settings.get("axis", settings.get("dim", None if slots.get("axis") else []))
    if given == [] or any(map(settings.get, ("reduce_all", "asvector", "flatten"))):
        return axes
    listed = given if isinstance(given, list) else [given] if isinstance(given, int | float) else []
    return tuple(sorted(axes[int(each)] for each in listed)) if axes else ()


def _bounds(op: Op, slots: dict[str, list[Var]]) -> list[Var]:
    sliced = slots.get("input") or slots["x"]
    return [var for var in op.inputs if var not in sliced and var.writers]


def sized_like(graph: Graph, op: Op, varying: list[Var]) -> list[Var]:
    """Those of its operands of varying size whose rows its results have."""
    if op.type in _RESIZES:
        return []
    if op.type == "concat":  # features may be joined along another axis
        return varying if graph.describe(op)[1].get("axis") else []
    if op.type not in _LOOKUPS:
        return varying
    slots, settings = graph.describe(op)
    if op.type == "take_along_axis":
        type_ = graph.type_of((slots.get("arr") or slots["input"])[0])
        if type_ and type_.shape[settings.get("axis", settings.get("Axis", 0))] > 0:
            return varying
    return [var for name in _INDICES for var in slots.get(name, ()) if var in varying] or varying


def is_product(op: Op) -> bool:
    return op.type in (*_PRODUCTS, "einsum")


def axis_in_result(graph: Graph, op: Op, operand: Var, axis: int) -> set[int | None]:
    """Where an axis ends up, counted from the result's end. None stands for "summed over".

    There may be two, if the op is given the operand twice. Empty for ops that we cannot read.
    """
    rank = len(all_axes(graph, operand))
    if op.type not in (*_BROADCASTING, *_PRODUCTS, "transpose", "einsum"):
        return set()
    slots, settings = graph.describe(op)
    if op.type == "transpose":
        order = settings.get("perm") or settings["axis"]
        return {[each % rank for each in order].index(axis) - rank}
    if op.type in _BROADCASTING:
        return {axis - rank} if settings.get("axis", -1) == -1 else set()
    if op.type == "einsum":
        given, _, result = settings["equation"].replace(" ", "").partition("->")
        if "." in given or not result or len(given.split(",")) != len(op.inputs):
            return set()
        pairs = zip(op.inputs, given.split(","), strict=True)
        letters = (its[axis] for var, its in pairs if var is operand)
        return {result.index(each) - len(result) if each in result else None for each in letters}
    found = set[int | None]()
    for name, other, kept in (("x", "y", -2), ("y", "x", -1)):
        if slots[name] != [operand]:
            continue
        has_vector = len(all_axes(graph, slots[other][0])) == 1
        flags = f"transpose_{name}", f"trans_{name}", f"transpose_{name.upper()}"
        if axis - rank < -2:
            found.add(axis - rank + has_vector)
        elif rank > 1 and (axis - rank == kept) != any(map(settings.get, flags)):
            found.add(-1 if has_vector else kept)
        else:
            found.add(None)
    return found
