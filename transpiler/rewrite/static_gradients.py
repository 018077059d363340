"""The gradient ops of the static collectives, in a program that is not transpiled."""

import itertools

from ..ir import Program, adapter_for
from ..ir.own_ops import FENCE
from ..ir.writer import STATIC_HANDLE


def order_static_gradients(program: Program, is_editable: bool) -> None:
    """Paddle's executor could take them in any order, and each rank's in another."""
    ir = adapter_for(program)
    with ir.writing(program) as writer:
        if not writer.uses(STATIC_HANDLE):
            return
    ops = ir.read(program).ops
    static = [op for op in ops if op.is_static_collective or op.own is FENCE]
    loose = [
        op for op, later in itertools.pairwise(static) if op.sends_gradient and later.sends_gradient
    ]
    if loose and not is_editable:
        raise RuntimeError(
            "the gradients of several static collectives cannot be kept in order in a "
            "CompiledProgram. Run the program itself, or transpile() it first."
        )
    with ir.writing(program) as writer:
        for op in loose:
            writer.go_before(ops[op.index + 1])
            writer.order_static_gradient()
