"""Finds each parameter's raw gradient: after the backward pass, before clipping and weight decay.

PIR ops carry no role, and a legacy op's says too little, so this goes by dataflow. It follows what
the gradient ops produce up to the optimizer's ops, and on each such way picks the place at which to
take the mean.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import TranspileError
from ..ir.graph import Graph, Op, TensorType, Var
from ..ir.paddle_ops import LINEAR, LOSS_SCALING, SUM, SUMMARIES

NO_OPTIMIZER = (
    "the main program has no optimizer: call optimizer.minimize(loss) before transpile(), "
    "under paddle.enable_static(), and pass the startup program first and the main one "
    "second. If it updates parameters by hand, pass params_grads=."
)
_WAY_OUT = (
    "Pass transpile(params_grads=...) the raw gradients, from before any clipping, as minimize() "
    "or append_backward() returned them. A parameter with several may be listed several times."
)


@dataclass(frozen=True)
class Gradient:
    parameter: Var
    var: Var
    type: TensorType
    ready: int  # the index of the first op that can see it
    needed: int  # the index of the first op that does

    @property
    def is_read_early(self) -> bool:
        """Whether the backward pass uses this rank's own, as for a parameter made from another."""
        return any(op.index < self.ready and op not in self.var.writers for op in self.var.readers)


@dataclass(frozen=True)
class _Way:
    """How a value derives from the backward pass."""

    # Values that could be averaged in its stead, earliest first. Empty if none is known.
    places: tuple[Var, ...]
    is_linear: bool  # no other op has followed the last of them


def find_gradients(graph: Graph, params_grads: Any = None) -> list[Gradient]:
    """The gradients to average, in the order in which they become ready."""
    backward = {op for op in graph.ops if op.backward}
    inner = _leading_to(graph, backward)
    if params_grads is None:
        pairs = _follow(graph, backward, inner)
    else:
        pairs = _look_up(graph, params_grads, inner)
    # A value that is given to two parameters is averaged once.
    unique = {var: parameter for parameter, var in pairs}
    # Under weight_norm, one parameter's gradient is made from another's.
    inner |= _leading_to(graph, {var.writers[0] for var in unique if var.writers})
    gradients = [_describe(graph, parameter, var, inner) for var, parameter in unique.items()]
    return sorted(gradients, key=lambda gradient: gradient.ready)


def named_parameters(graph: Graph, params_grads: Any) -> set[Var]:
    return {parameter for parameter, _ in _pairs(graph, params_grads)}


def row_producers(gradient: Gradient) -> list[Op]:
    """The ops that make a sparse gradient out of ids and rows, in order."""
    found = []
    pending = [op for op in gradient.var.writers if op.index < gradient.ready]
    while pending:
        op = pending.pop()
        found.append(op)
        if op.type == SUM:
            pending += (w for var in op.inputs for w in var.writers if w.index < op.index)
        elif not op.looks_up_rows:
            raise TranspileError(
                f"the gradient of `{gradient.parameter.name}` is sparse and comes from "
                f"`{op.type}`, but only an embedding's own can be sent. Build it with sparse=False."
            )
    return sorted(set(found), key=lambda op: op.index)


def row_to_add(graph: Graph, table: Var) -> int:
    """The one without which the optimizer would misread a sparse gradient, or -1."""
    is_needed = any(each.needs_last_row for op in table.writers for each in op.walk())
    return float_type(graph, table).shape[0] - 1 if is_needed else -1


def unsafe_lookups(graph: Graph) -> list[tuple[Op, Var]]:
    """The gradient ops of the embeddings that have such a row, each with its table."""
    pairs = ((op, var) for op in graph.ops if op.looks_up_rows for var in op.inputs)
    return [(op, var) for op, var in pairs if var.persists and row_to_add(graph, var) >= 0]


def _leading_to(graph: Graph, ends: set[Op]) -> set[Op]:
    """Those ops, and all whose temporaries they go on to use. These need this rank's own values."""
    found, used = set(), set[Var]()
    for op in reversed(graph.ops):
        if op in ends or not used.isdisjoint(op.outputs):
            found.add(op)
            used.update(var for var in op.inputs if not var.persists)
    return found


def _follow(graph: Graph, backward: set[Op], inner: set[Op]) -> list[tuple[Var, Var]]:
    ways: dict[Var, _Way] = {}
    summaries: set[Var] = set()
    found = []
    backward_end = 0
    for op in graph.ops:
        if any(each.updates for each in op.walk() if each is not op):
            raise TranspileError(f"an optimizer runs inside `{op.type}`. {_WAY_OUT}")
        if op in backward:
            backward_end = op.index
            ways.update((var, _Way((var,), True)) for var in op.outputs)
        elif op.updates:
            for parameter, given in op.updates:
                places = ways[given].places if given in ways else ()
                found.append((parameter, places, backward_end))
        else:
            _pass_on(op, ways, summaries)
    if not found:
        raise TranspileError(NO_OPTIMIZER)
    own = set[Var]().union(*(places for parameter, places, _ in found if parameter.distributed))
    uses = Counter(var for _, places, _ in found for var in places)
    return [
        # Where two parameters get copies of one value, each has its own copy averaged.
        (
            parameter,
            _choose(
                graph, parameter, [v for v in places if uses[v] == 1] or places, own, inner, end
            ),
        )
        for parameter, places, end in found
        if not parameter.distributed
    ]


def _pass_on(op: Op, ways: dict[Var, _Way], summaries: set[Var]) -> None:
    if op.type in LOSS_SCALING:
        ways.update((var, _Way(ways[var].places, False)) for var in op.outputs if var in ways)
        return
    incoming = {ways[var] for var in op.inputs if var in ways}
    sees_summary = not summaries.isdisjoint(op.inputs)
    outputs = [var for var in op.outputs if not var.persists]
    if not incoming or op.type in SUMMARIES:
        if incoming or sees_summary:
            summaries.update(outputs)
        return
    histories = {way.places for way in incoming}
    places = histories.pop() if len(histories) == 1 else ()
    linear = op.type in LINEAR and not sees_summary and all(way.is_linear for way in incoming)
    for var in outputs:
        ways[var] = _Way((*places, var), True) if linear else _Way(places, False)


def _choose(
    graph: Graph,
    parameter: Var,
    places: Iterable[Var],
    own: set[Var],
    inner: set[Op],
    backward_end: int,
) -> Var:
    possible = [var for var in places if var not in own and has_type_of(graph, parameter, var)]
    fitting = [var for var in possible if inner.isdisjoint(var.readers)]
    fitting = fitting or [var for var in possible if _can_be_averaged_late(var, inner)]
    if not fitting:
        raise TranspileError(
            f"cannot tell which value is the gradient of `{parameter.name}`. {_WAY_OUT}"
        )
    # Ops amid the backward pass belong to it, and should not have to wait for the mean. Those
    # after it may be the user's, and the gradient that the user holds must be the mean.
    amid = [var for var in fitting if var.writers[0].index <= backward_end]
    return amid[-1] if amid else fitting[0]


def _can_be_averaged_late(var: Var, inner: set[Op]) -> bool:
    """Whether those ops only carry it further back, and are done with it before any other reads."""
    early = [op for op in var.readers if op in inner]
    return early == var.readers[: len(early)] and all(
        op.backward
        or (
            op.type in LINEAR
            and all(_can_be_averaged_late(each, inner) for each in op.outputs if each is not var)
        )
        for op in early
    )


def has_type_of(graph: Graph, parameter: Var, var: Var) -> bool:
    wanted, found = graph.type_of(parameter), graph.type_of(var)
    if wanted is None or found is None or found.dtype != wanted.dtype:
        return False
    if wanted.shape == () and found.shape == (1,):  # as legacy clipping declares it
        return True
    return len(found.shape) == len(wanted.shape) and all(
        size in (-1, known) for size, known in zip(found.shape, wanted.shape, strict=True)
    )


def _pairs(graph: Graph, params_grads: Any) -> list[tuple[Var, Var]]:
    match params_grads:
        # All that minimize() returns: the optimizer's ops, and then the pairs.
        case [[*_], [[_, _], *_] as given]:
            pass
        case [_, *_] as given:
            pass
        case _:
            given = [params_grads]
    pairs = []
    for pair in given:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TranspileError(
                "params_grads must be what minimize() returns, or a list of one or more "
                "(parameter, gradient) pairs."
            )
        if pair[1] is None:
            continue
        parameter, var = map(graph.find, pair)
        if parameter is None or var is None or not parameter.persists:
            raise TranspileError(
                "params_grads has a pair that is not a parameter and a gradient of the main "
                "program. Pass the program that they belong to, not a clone of it."
            )
        if not has_type_of(graph, parameter, var):
            raise TranspileError(
                f"params_grads gives `{parameter.name}`, {graph.type_of(parameter)}, a gradient of "
                f"{graph.type_of(var)}. Give it a dense one of its own shape and dtype."
            )
        pairs.append((parameter, var))
    return pairs


def _look_up(graph: Graph, params_grads: Any, inner: set[Op]) -> list[tuple[Var, Var]]:
    pairs = _pairs(graph, params_grads)
    own = {var for parameter, var in pairs if parameter.distributed}
    pairs = [(parameter, var) for parameter, var in pairs if not parameter.distributed]
    for parameter, var in pairs:
        if var in own or not _can_be_averaged_late(var, inner):
            raise TranspileError(
                f"the gradient of `{parameter.name}` is also needed as it is on this rank. "
                "Give the optimizer, and params_grads, a copy of it: paddle.assign(gradient)."
            )
    return pairs


def float_type(graph: Graph, parameter: Var) -> TensorType:
    type_ = graph.type_of(parameter)
    if type_ is None or not type_.is_float:
        raise TranspileError(
            f"`{parameter.name}` is {type_}, and only float16, bfloat16, float32 and float64 "
            "values can be averaged. Keep it as real numbers, or freeze it."
        )
    return type_


def _describe(graph: Graph, parameter: Var, var: Var, inner: set[Op]) -> Gradient:
    if any(op.is_static_collective for op in var.readers):
        raise TranspileError(
            f"a static collective reads the gradient of `{parameter.name}`, which after "
            "transpile() is already the mean over ranks. Leave out either it or transpile()."
        )
    # Later writers, if any, work in place on the mean.
    makers = [op for op in var.writers if op.backward] or var.writers[:1]
    early = inner.intersection(var.readers) if _can_be_averaged_late(var, inner) else ()
    ready = max((op.index + 1 for op in (*makers, *early)), default=0)
    users = (op.index for op in (*var.readers, *var.writers) if op.index >= ready)
    needed = min(users, default=len(graph.ops))
    return Gradient(parameter, var, float_type(graph, parameter), ready, needed)
