"""With an optimizer's ops in `fetch_list`, Paddle runs only what those need. That is not ours."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ..adapter import Program
from .writer import NAME_SCOPE


def targets_with_ours(program: Program, given: list[Any]) -> list[Any]:
    """Add our ops, if the given ones make the whole update. Ours serve no part of it alone."""
    original, ops = getattr(program, "_origin_program", None), program.global_block().ops
    if original is None:
        return given
    # We may have moved the given ones into a branch of ours, or replaced them.
    present = [op for op in given if op.block.program is program and op.block.idx == 0]
    if _updated_by(original.global_block().ops) - _updated_by(given):
        if len(present) < len(given):
            raise RuntimeError(
                "fetch_list has only some of the optimizer's ops, but this transpiled program "
                "updates as a whole. Leave them out, or give each optimizer a program of its own."
            )
        return given
    ours = (
        op for op in ops if op.has_attr("op_namescope") and op.attr("op_namescope") == NAME_SCOPE
    )
    return [*present, *_with_bodies(program, ours)]


def _with_bodies(program: Program, ops: Iterable[Any]) -> Iterator[Any]:
    """Paddle prunes inside a branch too."""
    for op in ops:
        yield op
        if op.has_attr("sub_block"):
            yield from _with_bodies(program, program.block(op._block_attr_id("sub_block")).ops)


def _updated_by(ops: Iterable[Any]) -> Counter[str]:
    updates = (op for op in ops if {"Param", "Grad"} <= set(op.input_names))
    return Counter(name for op in updates for name in op.input("Param"))
