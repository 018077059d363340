"""Puts our kernel in the place of SGD, Momentum, Adam and AdamW, with their clipping and decay.

It works on the same variables. Each update runs as early as its operands allow: so behind its own
bucket's wait, and behind the last reader of its parameter.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..analysis.folding import Folded, constants_only_for, fold, users_of
from ..analysis.gradients import has_type_of
from ..ir.graph import Graph, Op, Var
from ..ir.own_ops import FUSED_UPDATE
from ..ir.paddle_ops import MAKE_NEW_MEMORY, kind_of_optimizer, read_optimizer
from ..ir.writer import COUNTER, Writer

_KINDS = "sgd", "momentum", "nesterov", "adam"  # as in csrc/core/kernels/descent.h
# With less, an op costs more than it gains from finding the gradients in the cache.
_GROUP_BYTES = 1 << 20


@dataclass
class _Group:
    place: int  # the index of the op before which it runs
    latest: int
    nbytes: int = 0
    updates: list[Folded] = field(default_factory=list)


def fusable_updates(graph: Graph) -> Iterator[Folded]:
    for op in (op for op in graph.ops if op.updates and kind_of_optimizer(op) and not op.masters):
        try:
            optimizer = read_optimizer(graph, op)
        except ValueError:
            continue
        parameter, gradient = optimizer.parameter, optimizer.gradient
        type_, state = graph.type_of(parameter), [parameter, *optimizer.moments, *optimizer.powers]
        is_plain = type_ and type_.is_float and not type_.is_half and not gradient.sparse
        is_in_place = all(var.persists and var in op.outputs for var in state)
        if is_plain and is_in_place and has_type_of(graph, parameter, gradient):
            yield fold(graph, optimizer)


def fuse_updates(
    graph: Graph, writer: Writer, updates: list[Folded], handle: Var | None, watched: Sequence[str]
) -> set[Op]:
    """Returns the ops to remove."""
    numbers = {name: number for number, name in enumerate(watched)}
    for group in _groups(graph, updates):
        writer.go_before(graph.ops[group.place])
        _add(writer, handle or writer.full(COUNTER, 0), group.updates, numbers)
    replaced, sources = {op for each in updates for op in each.ops}, {u.source for u in updates}
    scalars = {var for each in updates for var in _read(each)[1:]}
    for op in graph.ops:
        if (
            op.own
            and op.own.lazily
            and all(
                var in sources
                and var not in scalars
                and not var.detached
                and replaced >= users_of(var, op.index + 1)
                for var in op.inputs[1:]
            )
        ):
            writer.serve_by(op, op.own.lazily)
    return replaced | constants_only_for(
        replaced, (v for each in updates for v in _read(each) if v)
    )


def _read(update: Folded) -> list[Var | None]:
    return [update.source, update.optimizer.rate, update.factor, update.optimizer.skip]


def _written(update: Folded) -> list[Var]:
    return [update.optimizer.parameter, *update.optimizer.moments, *update.optimizer.powers]


def _groups(graph: Graph, updates: list[Folded]) -> list[_Group]:
    groups: list[_Group] = []
    for place, update in sorted(((_earliest(each), each) for each in updates), key=lambda p: p[0]):
        latest, group = update.optimizer.op.index, groups[-1] if groups else None
        is_full = group and group.nbytes >= _GROUP_BYTES and place > group.place
        if group is None or is_full or place > group.latest:
            groups.append(group := _Group(place, latest))
        type_ = graph.type_of(update.optimizer.parameter)
        group.place, group.latest = place, min(group.latest, latest)
        group.nbytes += type_.nbytes if type_ else 0
        group.updates.append(update)
    return groups


def _earliest(update: Folded) -> int:
    before = [op for var in _read(update) if var for op in var.writers]
    before += (op for var in _with_views(_written(update)) for op in (*var.readers, *var.writers))
    last = update.optimizer.op.index
    return max(
        (op.index + 1 for op in before if op.index < last and op not in update.ops), default=0
    )


def _with_views(variables: Iterable[Var]) -> set[Var]:
    pending = list(found := set(variables))
    while pending:
        results = (var for op in pending.pop().readers if _may_view(op) for var in op.outputs)
        pending += (new := {var for var in results if not var.name} - found)
        found |= new
    return found


def _may_view(op: Op) -> bool:
    return not (op.own or op.updates or op.type.removesuffix("_grad") in MAKE_NEW_MEMORY)


def _add(writer: Writer, handle: Var, updates: list[Folded], watched: dict[str, int]) -> None:
    """csrc/core/replica/fused_update.cc reads these lists."""
    operands: dict[Var, int] = {}
    names, settings, places = [], list[float](), list[int]()
    for each in updates:
        names.append(name := each.optimizer.parameter.name)
        settings += map(float, each.settings)
        own = len(operands)
        operands.update((var, at) for at, var in enumerate(_written(each), own))
        places += _KINDS.index(each.optimizer.kind), watched.get(name, -1), own
        places += (operands.setdefault(var, len(operands)) if var else -1 for var in _read(each))
    writer.custom(FUSED_UPDATE, handle, [*operands], names=names, settings=settings, places=places)
