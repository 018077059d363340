"""Chooses the ops of an update: to skip while gradients accumulate, or to repeat."""

from ..errors import TranspileError
from ..ir.graph import Graph, Op, Var
from .roles import Role, TrainingGraph, influencing

_WAY_OUT = "Use accumulate_steps=1."


def update_ops(training: TrainingGraph) -> list[Op]:
    """The ops after the backward pass that change replicated state, and those that serve them."""
    graph, roles = training.graph, training.roles
    backward_end = training.gradients[-1].ready
    for var, role in roles.items():
        if role is Role.DISTRIBUTED and any(op.updates for op in var.writers):
            raise TranspileError(
                f"the gradient of `{var.name}` cannot be accumulated: it has is_distributed set. "
                + _WAY_OUT
            )
    replicated = {var for var, role in roles.items() if role.is_replicated}
    _refuse_early_use(training, replicated)
    writers = {op for op in graph.ops[backward_end:] if not replicated.isdisjoint(op.outputs)}
    if not writers:
        raise TranspileError(f"no op updates a parameter, so nothing can be skipped. {_WAY_OUT}")
    span = graph.ops[backward_end : max(op.index for op in writers) + 1]

    gated: set[Op] = set()
    changed: set[Var] = set()
    used: set[Var] = set()
    for op in span:
        # Gated ops move to the end of the span, and take along those that must come after them.
        if op in writers or not (changed.isdisjoint(op.inputs) and used.isdisjoint(op.outputs)):
            gated.add(op)
            used.update(op.inputs, op.outputs)
            changed.update(op.outputs)
    for op in gated:
        if op.is_static_collective:
            raise TranspileError(
                "a static collective reads what the update writes, so it would be skipped in runs "
                f"that only accumulate. Put it before minimize(), or in another program. {_WAY_OUT}"
            )
        made = (var for var in op.outputs if not var.persists and var.writers[0] is op)
        if not all(gated.issuperset(var.readers) for var in made):
            raise TranspileError(
                f"a result of `{op.type}` is used after the update, but would exist only in runs "
                f"that update. {_WAY_OUT}"
            )
    for op in reversed(span):
        if op not in gated and _only_serves(graph, op, gated):
            gated.add(op)
    return [op for op in span if op in gated]


def repeated_ops(training: TrainingGraph) -> list[Op]:
    """The ops after the backward pass on which the parameters depend."""
    backward_end = training.gradients[-1].ready
    way_out = 'Use trans_mode="fuse_all_reduce".'
    for gradient in training.gradients:
        if gradient.var.sparse or gradient.needed < backward_end:
            fault = "sparse" if gradient.var.sparse else "used before the last one is ready"
            raise TranspileError(
                f"the gradient of `{gradient.parameter.name}` is {fault}, so the optimizer cannot "
                f"be applied once for each replica. {way_out}"
            )
    sources = influencing(var for var, role in training.roles.items() if role is Role.TRAINED)
    ops = [op for op in training.graph.ops[backward_end:] if not sources.isdisjoint(op.outputs)]
    if not ops:
        raise TranspileError(f"no op updates a parameter, so none can be repeated. {way_out}")
    for op in ops:
        if op.body or op.is_static_collective:
            raise TranspileError(
                f"the update has an `{op.type}`, which cannot be repeated. {way_out}"
            )
    return ops


def _refuse_early_use(training: TrainingGraph, replicated: set[Var]) -> None:
    """Amid the backward pass, a gradient is sometimes one run's own and sometimes the mean."""
    parameter_of = {gradient.var: gradient.parameter for gradient in training.gradients}
    ready = {gradient.var: gradient.ready for gradient in training.gradients}
    derived: set[Var] = set()
    for op in training.graph.ops[: training.gradients[-1].ready]:
        derived.update(var for var in op.inputs if ready.get(var, op.index + 1) <= op.index)
        if derived.isdisjoint(op.inputs):
            continue
        derived.update(op.outputs)
        for var in op.outputs:
            if var in replicated:
                raise TranspileError(
                    f"`{var.name}` is updated before the last gradient is ready, so gradients "
                    "cannot be accumulated. Give each optimizer a program of its own."
                )
            if var in parameter_of and var.writers[0] is op:
                raise TranspileError(
                    f"the gradient of `{parameter_of[var].name}` is computed from another "
                    "parameter's, which accumulating would count twice. Name gradients that do not "
                    "depend on each other, as with params_grads=optimizer.minimize(loss)."
                )


def _only_serves(graph: Graph, op: Op, gated: set[Op]) -> bool:
    """Whether skipping the op saves work and loses nothing.

    A gated value cannot be fetched, so single numbers stay outside: users log the gradient's norm.
    """
    for var in op.outputs:
        type_ = graph.type_of(var)
        if var.persists or not var.readers or not gated.issuperset(var.readers):
            return False
        if type_ is None or type_.elements == 1 or len(var.writers) > 1:
            return False
    # Moved to the end, it must not miss an input that an op outside overwrites in between.
    return bool(op.outputs) and all(
        writer.index < op.index or writer in gated for var in op.inputs for writer in var.writers
    )
