"""With accumulation, several runs stand for one step of a single process. So state moves once."""

from collections.abc import Sequence

from .ir.graph import Op, Var
from .lowering import Lowering


def roll_back_until_due(lowering: Lowering, first: Op, variables: Sequence[Var]) -> None:
    """Let a run that only accumulates leave the variables as it found them.

    This is for writers that cannot be skipped, such as a step counter that the model reads.
    """
    if not variables:
        return
    writer = lowering.writer
    writer.go_before(first)
    kept = [writer.copy(var) for var in variables]
    writer.go_before(None)
    with writer.branch(lowering.update_is_due(by_optimizer=False)):
        for var, copy in zip(variables, kept, strict=True):
            writer.assign(var, copy)
    for var, copy in zip(variables, kept, strict=True):
        writer.assign(copy, var)
