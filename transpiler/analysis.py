"""What a training program consists of: its gradients, and the role of each lasting variable."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .errors import TranspileError
from .gradients import Gradient, find_gradients
from .ir.graph import Graph, Kind, Var


class Role(enum.Enum):
    # Replicated.
    TRAINED = "trained"
    CONSTANT = "constant"  # no op writes it: frozen weights, the learning rate
    STATE = "state"  # the optimizer's, mostly
    # Local.
    STATISTICS = "BatchNorm statistics"
    COUNTER = "counts this rank's data"
    DISTRIBUTED = "is_distributed"

    @property
    def is_replicated(self) -> bool:
        return self in (Role.TRAINED, Role.CONSTANT, Role.STATE)

    @property
    def is_broadcast(self) -> bool:
        return self.is_replicated or self is Role.STATISTICS


@dataclass(frozen=True)
class TrainingGraph:
    graph: Graph
    gradients: list[Gradient]
    roles: dict[Var, Role]


def analyse(graph: Graph, params_grads: Any = None) -> TrainingGraph:
    gradients = find_gradients(graph, params_grads)
    if not gradients:
        raise TranspileError(
            "the program has no gradient to average: every parameter is frozen or has "
            "is_distributed set. Run it without transpile()."
        )
    trained = {gradient.parameter for gradient in gradients}
    trained.update(parameter for op in graph.ops for parameter, _ in op.updates)
    statistics = {var for op in graph.ops for each in op.walk() for var in each.statistics}
    counters = _holding_local_data(graph, gradients) - _influencing(graph, trained)

    def role(var: Var) -> Role:
        if var.distributed:
            return Role.DISTRIBUTED
        if var in trained:
            return Role.TRAINED
        if var in statistics:
            return Role.STATISTICS
        if var in counters and not var.trainable:
            return Role.COUNTER
        return Role.STATE if var.writers else Role.CONSTANT

    lasting = (var for _, var in sorted(graph.variables.items()) if var.persists)
    return TrainingGraph(graph, gradients, {var: role(var) for var in lasting})


def _holding_local_data(graph: Graph, gradients: list[Gradient]) -> set[Var]:
    averaged = {gradient.var for gradient in gradients}
    local = {var for var in graph.variables.values() if var.kind is Kind.FEED or var.distributed}
    for op in graph.ops:
        if op.varies or not local.isdisjoint(op.inputs):
            local.update(var for var in op.outputs if var not in averaged)
    return local


def _influencing(graph: Graph, parameters: Iterable[Var]) -> set[Var]:
    """All that the replicated ones among the parameters depend on, in this step or the next."""
    found = {var for var in parameters if not var.distributed}
    pending = list(found)
    seen = set()
    while pending:
        for op in pending.pop().writers:
            if op not in seen:
                seen.add(op)
                new = [var for var in op.inputs if var not in found and not var.distributed]
                found.update(new)
                pending += new
    return found
