"""Finds the loss scale in whose units gradients are when they are sent or accumulated."""

from ..errors import TranspileError
from ..ir.graph import Op, Var
from ..ir.paddle_ops import UNSCALE, unscaled_by
from .roles import TrainingGraph


def scale_to_follow(training: TrainingGraph, codec: str | None) -> Var | None:
    """`codec` names one whose residuals need it."""
    scales = _scales(training)
    if len(scales) == 1 and (scale := next(iter(scales))) and scale.persists:
        return scale
    if codec and any(scales):
        raise TranspileError(
            f"{codec} keeps what it has not sent in the units of one loss scale, but "
            "these gradients do not all have the same variable for theirs. Use "
            'compression="fp16" or "bf16", which keep nothing.'
        )
    return None


def _scales(training: TrainingGraph) -> set[Var | None]:
    """With None if some gradient is not scaled."""
    graph = training.graph
    found: dict[Var, Var | None] = {gradient.var: None for gradient in training.gradients}
    ready = {gradient.var: gradient.ready for gradient in training.gradients}
    for op in graph.ops:
        if op.type == UNSCALE:
            scaled, scale = unscaled_by(graph, op)
            for var in _sources(scaled, op).intersection(found):
                found[var] = scale if ready[var] <= op.index else None
    return set(found.values())


def _sources(variables: list[Var], before: Op) -> set[Var]:
    """These, and what they are made from after the backward pass, as by a cast."""
    found, pending = set(variables), list(variables)
    while pending:
        for op in pending.pop().writers:
            if not op.backward and op.index < before.index:
                new = {var for var in op.inputs if not var.persists} - found
                found |= new
                pending += new
    return found
