"""Gives the executor faster kernels than Paddle's, in the copy of a program that it compiles.

So the script's own program keeps Paddle's ops, for export and pruning. And the copy has the
fetches as ops, so what is fetched is still computed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir import Program, adapter_for
from ..ir.bias import BiasGradient, read_bias_gradients
from ..ir.convolution import Convolution, read_convolutions
from ..ir.executor import uses_onednn_everywhere
from ..ir.own_ops import BIAS_GRADIENT, CONVOLUTION
from ..ir.writer import COUNTER, Writer
from ..plan.explain import count, some
from .fused_update import fusable_updates, fuse_updates


class Kernels(NamedTuple):
    update: bool = False
    convolution: bool = False
    bias: bool = False


def use_kernels(kernels: Kernels, copy: Program, handle: str, watched: Sequence[str]) -> None:
    """`handle` names the plan's, and `watched` are the drift check's variables."""
    if uses_onednn_everywhere():
        return
    ir = adapter_for(copy)
    graph = ir.read(copy)
    # All is read before anything is written.
    updates = list(fusable_updates(graph)) if kernels.update else []
    others: list[Convolution | BiasGradient] = []
    others += read_convolutions(graph) if kernels.convolution else ()
    others += read_bias_gradients(graph) if kernels.bias else ()
    with ir.writing(copy) as writer:
        for each in sorted(others, key=lambda each: each.op.index):
            writer.go_before(each.op)
            _compute(each, writer)
        token = writer.from_scope(handle, COUNTER) if writer.uses(handle) else None
        replaced = fuse_updates(graph, writer, updates, token, watched)
        replaced.update(each.op for each in others)
        writer.remove(sorted(replaced, key=lambda op: op.index))


def explain_kernels(kernels: Kernels, program: Program) -> Iterator[str]:
    graph = adapter_for(program).read(program)
    kernels = Kernels() if uses_onednn_everywhere() else kernels
    fused = {each.optimizer.op for each in fusable_updates(graph)} if kernels.update else set()
    updates = [each for op in graph.ops for each in op.walk() if each.updates]
    if fused:
        yield f"  update       one fused kernel for {count(len(fused), 'parameter')}"
    if kept := [var.name for op in updates if op not in fused for var, _ in op.updates]:
        yield f"  {'  and' if fused else 'update      '} Paddle's own ops for {some(kept)}"
    layers = sum(not each.op.backward for each in read_convolutions(graph))
    if kernels.convolution and layers:
        yield f"  convolution  oneDNN's, in {count(layers, 'layer')}"


def _compute(what: Convolution | BiasGradient, writer: Writer) -> None:
    if isinstance(what, Convolution):
        inputs = dict(zip("XWY", what.operands, strict=True))
        for place, var in what.made.items():
            writer.compute(CONVOLUTION, inputs, var, geometry=[place, *what.geometry])
        return
    inputs = {"Given": what.given, "Bias": what.bias}
    writer.compute(BIAS_GRADIENT, inputs, what.of_bias, axis=what.axis)
    if what.of_other:
        writer.copy_instead(what.given, what.of_other)
