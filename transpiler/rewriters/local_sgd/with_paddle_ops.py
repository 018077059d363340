"""The same step for a backend on which Paddle's own collective ops move the data."""

from ...ir.writer import COUNTER
from ...rewrite.editor import Editor
from ...rewrite.paddle_emitter import PaddleEmitter
from .spec import SNAPSHOT, VELOCITY, LocalSgdSpec


def average_when_due(editor: Editor[PaddleEmitter], spec: LocalSgdSpec) -> None:
    emit, state = editor.at_start(), spec.state
    writer, both = emit.writer, map(emit.variables, (state.averaged, state.of_kind(SNAPSHOT)))
    pairs = list(zip(*both, strict=True))
    with writer.branch(writer.binary("equal", emit.step, writer.full(COUNTER, 1))):
        for parameter, snapshot in pairs:
            writer.assign(parameter, snapshot)

    past = editor.at_end().with_number("subtract", emit.step, spec.begin_step)
    if spec.begin_step:
        with writer.branch(emit.with_number("less_equal", past, 0)):
            _average(emit, 1.0, 0.0)
    is_past, is_due = (
        emit.with_number("greater_than", past, 0),
        emit.is_multiple(past, spec.k_steps),
    )
    with writer.branch(writer.binary("logical_and", is_past, is_due)):
        _average(emit, spec.outer_lr, spec.outer_momentum)


def _average(emit: PaddleEmitter, rate: float, momentum: float) -> None:
    state, binary = emit.spec.state, emit.writer.binary
    velocities = emit.packs(state.of_kind(VELOCITY)) if momentum else []
    both = zip(emit.packs(state.averaged), emit.packs(state.of_kind(SNAPSHOT)), strict=True)
    for index, (parameters, snapshots) in enumerate(both):
        dtype, start = parameters.dtype, emit.fuse(snapshots)
        own = binary("subtract", start, emit.fuse(parameters))
        delta = emit.all_reduce(own, dtype, emit.spec.replicas)
        if velocities:
            damped = emit.with_number("multiply", emit.fuse(velocities[index]), momentum, dtype)
            emit.unfuse(velocity := binary("add", damped, delta), velocities[index])
            delta = binary("add", delta, emit.with_number("multiply", velocity, momentum, dtype))
        change = emit.with_number("multiply", delta, rate, dtype)
        emit.unfuse(binary("subtract", start, change), parameters, snapshots)
