"""The numbers in the ops that lead from the gradients to the update, such as a clip's limit."""

from collections import Counter
from collections.abc import Collection

from ..ir.graph import Op
from ..ir.paddle_ops import WITHOUT_EFFECT
from .roles import TrainingGraph


def update_settings(training: TrainingGraph, known: Collection[Op]) -> tuple[str, ...]:
    """One line for each kind of op with the same numbers, in order. `known` ones are left out."""
    graph = training.graph
    first = next((op.index for op in graph.ops if op.backward), 0)
    pending = [op for op in graph.ops if any(each.updates for each in op.walk())]
    found = set(pending)
    while pending:
        for writer in (each for var in pending.pop().inputs for each in var.writers):
            is_constant = not writer.inputs
            if (
                writer not in found
                and not writer.backward
                and (writer.index > first or is_constant)
            ):
                found.add(writer)
                pending.append(writer)
    lines: Counter[str] = Counter()
    for op in sorted(found.difference(known), key=lambda op: op.index):
        settings = sorted(graph.describe(op)[1].items())
        numbers = [
            f"{name}={value:.7g}"
            for name, value in settings
            if isinstance(value, int | float) and name not in WITHOUT_EFFECT
        ]
        if numbers:
            lines[f"{op.type}({', '.join(numbers)})"] += 1
    return tuple(f"{count} x {line} before the update" for line, count in lines.items())
