"""Gives each lasting variable of a training program its role."""

import enum
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import TranspileError
from ..ir.batch_norm import BatchNorm, read_batch_norms
from ..ir.graph import Graph, Kind, Var
from ..ir.own_ops import Effect
from ..ir.paddle_ops import ASSIGNMENTS
from .gradients import NO_OPTIMIZER, Gradient, find_gradients, float_type, named_parameters
from .weight import Weight


class Role(enum.Enum):
    # Replicated.
    TRAINED = "trained"
    CONSTANT = "constant"  # no op writes it: frozen weights, the learning rate
    STATE = "state"  # the optimizer's, mostly
    SYNCHRONISED = "running statistics of all replicas"
    # What an algorithm adds. Where a checkpoint lacks it, the first is its parameter's copy.
    SNAPSHOT = "a parameter as all replicas last had it"
    ADDED = "the algorithm's state"
    # Local.
    INNER = "the inner optimizer's state"
    STATISTICS = "running statistics"
    COUNTER = "counts this rank's data"
    UNSHARED = "not on every rank"
    DISTRIBUTED = "is_distributed"

    @property
    def is_replicated(self) -> bool:
        return self in (Role.TRAINED, Role.CONSTANT, Role.STATE, Role.SYNCHRONISED)

    @property
    def is_added(self) -> bool:
        return self in (Role.SNAPSHOT, Role.ADDED)

    @property
    def is_local(self) -> bool:
        return not (self.is_replicated or self.is_added)

    @property
    def is_broadcast(self) -> bool:
        return self.is_replicated or self in (Role.INNER, Role.STATISTICS)


@dataclass(frozen=True)
class TrainingGraph:
    graph: Graph
    gradients: list[Gradient]
    roles: dict[Var, Role]
    # Only where replicas share gradients.
    weight: Weight | None = None
    batch_norms: Sequence[BatchNorm] = ()  # that are to look at all replicas


def analyse(graph: Graph, params_grads: Any = None) -> TrainingGraph:
    """For replicas that share their gradients."""
    gradients = find_gradients(graph, params_grads)
    _require_any(gradients, "gradient")
    trained = {gradient.parameter for gradient in gradients}
    trained.update(parameter for op in graph.ops for parameter, _ in op.updates)
    local = _holding_local_data(graph, (), {gradient.var for gradient in gradients})
    return TrainingGraph(graph, gradients, _roles(graph, trained, local - influencing(trained), ()))


def with_synchronised_batch_norms(training: TrainingGraph) -> TrainingGraph:
    try:
        layers = read_batch_norms(training.graph)
    except ValueError as obstacle:
        raise TranspileError(
            f"sync_batch_norm cannot serve this program's BatchNorm: {obstacle}. Leave it off, and "
            "each replica normalises by its own share of the batch."
        ) from None
    running = (v for each in layers for v in each.running if training.roles[v] is Role.STATISTICS)
    roles = training.roles | dict.fromkeys(running, Role.SYNCHRONISED)
    return replace(training, roles=roles, batch_norms=layers)


def analyse_local_updates(
    graph: Graph, params_grads: Any = None, shares_statistics: bool = False
) -> TrainingGraph:
    """For replicas that update alone, and share their parameters. No gradient has to be found."""
    trained = {var for var in graph.variables.values() if var.trainable and var.writers}
    for op in (each for outer in graph.ops for each in outer.walk()):
        trained.update((parameter for parameter, _ in op.updates), op.masters)
    trained -= _statistics(graph)
    if not trained:
        raise TranspileError(NO_OPTIMIZER)
    if params_grads is not None:
        trained |= named_parameters(graph, params_grads)
    _require_any(
        [var for var in trained if not var.distributed and float_type(graph, var).elements],
        "parameter",
    )
    if shares_statistics:
        trained |= _statistics(graph)
    local = _holding_local_data(graph, trained, ())
    sources = influencing(trained)
    # What the model itself reads, other than its parameters, no average would bring together.
    model = influencing((var for op in graph.ops if op.backward for var in op.inputs), trained)
    return TrainingGraph(graph, [], _roles(graph, trained, local - sources, local - model))


def roles_of_gained(graph: Graph, known: Mapping[str, bool]) -> dict[Var, Role]:
    """For the lasting variables of a rewritten program that are not `known` to be local or not."""
    variables = graph.variables
    gained = {var for name, var in variables.items() if var.persists and name not in known}
    if not gained:
        return {}
    own = {variables[n] for n in variables.keys() & known if known[n]}
    equal = {variables[name] for name in variables.keys() & known} - own
    equal.update(var for op in graph.ops if op.effect is Effect.COMPLETES for var in op.inputs)
    # What an op writes late in one step, an earlier op may read in the next.
    while not own >= (local := _holding_local_data(graph, own, equal)):
        own |= local
    # A parameter that a late optimizer trains on local data must not pass for a counter.
    updated = {parameter for op in graph.ops for each in op.walk() for parameter, _ in each.updates}
    roles = _roles(graph, (), own - updated, ())
    return {var: role for var, role in roles.items() if var in gained}


def trained_alone(graph: Graph, shared: Collection[str]) -> str | None:
    """A parameter that an untranspiled program trains: by an optimizer, or a `shared` one by hand.

    Setting weights, from a feed or from a moving average, is no training.
    """
    for op in (each for outer in graph.ops for each in outer.walk()):
        for parameter, _ in op.updates:
            if not parameter.distributed:
                return parameter.name
    parameters = {var for name, var in graph.variables.items() if name in shared}
    from_feeds = {var for var in graph.variables.values() if var.kind is Kind.FEED}
    from_parameters, learned = set(parameters), set[Var]()
    for op in graph.ops:
        sources = op.inputs[:1] if op.type in ASSIGNMENTS else op.inputs
        reads = [not each.isdisjoint(sources) for each in (from_feeds, from_parameters, learned)]
        reads[2] |= op.backward or (reads[0] and reads[1])
        for each, is_read in zip((from_feeds, from_parameters, learned), reads, strict=True):
            each.update(op.outputs if is_read else ())
    return min((var.name for var in (learned & parameters) - _statistics(graph)), default=None)


def influencing(variables: Iterable[Var], but_not_through: Collection[Var] = ()) -> set[Var]:
    """All that the replicated ones among the variables depend on, in this step or the next."""
    found = {var for var in variables if not var.distributed}
    pending = list(found)
    seen = set()
    while pending:
        written = pending.pop()
        for op in () if written in but_not_through else written.writers:
            if op not in seen:
                seen.add(op)
                # The handle that static collectives pass on carries no data.
                data = (var for var in op.inputs if var.kind is not Kind.OURS)
                new = [var for var in data if var not in found and not var.distributed]
                found.update(new)
                pending += new
    return found


def _require_any(found: Collection[Any], noun: str) -> None:
    if not found:
        raise TranspileError(
            f"the program has no {noun} to average: every parameter is frozen or has "
            "is_distributed set. Run it without transpile()."
        )


def _statistics(graph: Graph) -> set[Var]:
    return {var for op in graph.ops for each in op.walk() for var in each.statistics}


def _roles(
    graph: Graph, trained: Collection[Var], counters: Collection[Var], inner: Collection[Var]
) -> dict[Var, Role]:
    statistics = _statistics(graph)

    def role(var: Var) -> Role:
        if var.distributed:
            return Role.DISTRIBUTED
        if var in trained:
            return Role.TRAINED
        if var in statistics:
            return Role.STATISTICS
        if var in counters and not var.trainable:
            return Role.COUNTER
        if var in inner:
            return Role.INNER
        return Role.STATE if var.writers else Role.CONSTANT

    return {var: role(var) for _, var in sorted(graph.variables.items()) if var.persists}


def _holding_local_data(graph: Graph, own: Iterable[Var], averaged: Collection[Var]) -> set[Var]:
    local = {var for var in graph.variables.values() if var.kind is Kind.FEED or var.distributed}
    local.update(own)
    for op in graph.ops:
        if op.varies or not local.isdisjoint(op.inputs):
            local.update(var for var in op.outputs if var not in averaged)
    return local
