"""After a codec's warm-up, takes the momentum before the codec, and updates by our own ops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...analysis.optimizers import OptimizerReader
from ...analysis.roles import TrainingGraph
from ...codecs.packing import Shape
from ...ir import Program, adapter_for, paddle_ops
from ...ir.graph import Var
from ...ir.own_ops import Effect, OwnOp
from ...ir.paddle_ops import Optimizer, Settings, read_optimizer
from ...plan.buckets import Bucket
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter
from .step import START_ALL_REDUCE, WAIT, all_reduce, share_rows

# Where only the optimizer uses the gradients, as the backward pass leaves them. A start cannot
# declare that it writes: Paddle would give it second tensors over them, which would seem shared.
START_UPDATE = OwnOp("update_start", Effect.STARTS, numbers=("bucket", "reuse_memory"))
FINISH_UPDATE = OwnOp("update_wait", Effect.UPDATES, writes=True, numbers=("bucket",))
_AFTER_WARM_UP: dict[str, Any] = {
    "instead_of": (START_ALL_REDUCE, WAIT),
    "way_out": "After the warm-up no mean gradient exists, because the momentum is taken before "
    'the codec: GradAllReduce(compression="int8") keeps one.',
}
START_LATE = OwnOp("late_update_start", Effect.STARTS, False, ("bucket",), **_AFTER_WARM_UP)
FINISH_LATE = OwnOp("late_update_wait", Effect.UPDATES, True, ("bucket",), **_AFTER_WARM_UP)
SHARE_OVERFLOW = OwnOp("share_overflow", Effect.MAKES_EQUAL, True, **_AFTER_WARM_UP)


class Rule(NamedTuple):
    kind: str  # "momentum", "codec momentum" or "frozen adam": csrc/core/kernels/momentum_first.h
    settings: Settings
    rate: int  # which of its bucket's learning rates

    def __str__(self) -> str:
        return str(self.settings)


def has_momentum(buckets: Sequence[Bucket]) -> bool:
    ops = (op for bucket in buckets for each in bucket.gradients for op in each.parameter.writers)
    return any(op.type in paddle_ops.MOMENTUM for op in ops)


def read_rules(
    training: TrainingGraph,
    reader: OptimizerReader,
    buckets: Sequence[Bucket],
    matrices: str,
    accumulates: bool,
) -> dict[str, Rule]:
    """By parameter. `matrices` is the kind of rule for them. No codec keeps a vector's velocity."""
    found = reader.read((each for bucket in buckets for each in bucket.gradients), accumulates)
    rules = {}
    for bucket in buckets:
        rates = _rates([found[each] for each in bucket.gradients])
        for gradient in bucket.gradients:
            name, optimizer = gradient.parameter.name, found[gradient]
            for type_ in (gradient.type, training.graph.type_of(optimizer.gradient)):
                if type_ is None or type_.dtype not in ("float32", "float64"):
                    reader.refuse(
                        f"the update of `{name}` is in {type_}, not in float32 or float64"
                    )
            is_plain = optimizer.kind == "momentum" and Shape.of(gradient.type).columns <= 1
            kind = "momentum" if is_plain else matrices
            rules[name] = Rule(kind, optimizer.settings, rates.index(optimizer.rate))
    return rules


def update_through_codec(editor: Editor[Emitter], can_reuse: Callable[[Bucket], bool]) -> None:
    """What the optimizer is given must be sent as it gets it. So behind clipping or the like, the
    warm-up needs an allreduce of its own, and what follows it cannot overlap the backward pass.
    """
    graph, buckets, is_raw = editor.training.graph, editor.buckets, True
    optimizers: list[list[Optimizer]] = [[] for _ in buckets]
    for number, gradient in ((own.number, each) for own in buckets for each in own.gradients):
        [op] = (op for op in gradient.parameter.writers if op.updates)
        optimizers[number].append(read_optimizer(graph, op))
        users = *gradient.var.readers, *gradient.var.writers
        is_raw &= {each for each in users if each.index >= gradient.ready} == {op}
    ops = sorted((each.op for own in optimizers for each in own), key=lambda op: op.index)

    if is_raw:
        for bucket, emit in editor.after_producers():
            operands = _operands(optimizers[bucket.number])
            emit.add(START_UPDATE, operands, bucket.number, can_reuse(bucket))
    else:
        all_reduce(editor, can_reuse, buckets)
    share_rows(editor)
    for op in (op for op in graph.ops if op.type == paddle_ops.UNSCALE):
        flags = (var for var in op.outputs if (type_ := graph.type_of(var)) and not type_.is_float)
        editor.after(op).add(SHARE_OVERFLOW, [next(flags)])
    emit = editor.after(ops[-1])
    for number, own in enumerate(() if is_raw else optimizers):
        emit.claim([each.gradient for each in own])
        emit.add(START_LATE, _operands(own), number)
    for number, own in enumerate(optimizers):
        emit.add(FINISH_UPDATE if is_raw else FINISH_LATE, _operands(own) + _rates(own), number)
    editor.only_if_due(ops)


def _operands(optimizers: Sequence[Optimizer]) -> list[Var]:
    state = (var for each in optimizers for var in (each.parameter, *each.moments, *each.powers))
    return [*(each.gradient for each in optimizers), *state]


def _rates(optimizers: Sequence[Optimizer]) -> list[Var]:
    return list(dict.fromkeys(each.rate for each in optimizers))


def require_no_gradient(program: Program, fetch_list: Sequence[Any]) -> None:
    ir = adapter_for(program)
    graph = ir.read(program)
    starts = (op for op in graph.ops if op.own in (START_ALL_REDUCE, START_UPDATE, START_LATE))
    gradients = {var for op in starts for var in op.inputs[1:] if not var.persists}
    for number, fetched in enumerate(fetch_list):
        if (value := ir.fetched(program, fetched)) is not None and graph.find(value) in gradients:
            raise RuntimeError(
                f"fetch_list[{number}] is a gradient, but this plan takes the momentum before the "
                "codec, so after the warm-up no mean gradient exists. Leave it out, or use "
                'GradAllReduce(compression="int8"), which keeps one.'
            )
