"""Paddle's ops for BatchNorm, where they normalise by a batch's own statistics."""

from typing import NamedTuple

from .graph import Graph, Op, Var


class Settings(NamedTuple):
    momentum: float
    epsilon: float
    has_channels_last: bool


class Backward(NamedTuple):
    op: Op
    given: Var  # the gradient of the result
    made: tuple[Var | None, ...]  # those of x, the scale and the bias


class BatchNorm(NamedTuple):
    op: Op
    settings: Settings
    x: Var
    y: Var
    scale: list[Var]  # if it has one
    running: list[Var]  # the mean and the variance
    saved: list[Var]  # the mean and the inverse deviation, for the backward pass
    backward: list[Backward]


def uses_batch_statistics(graph: Graph, op: Op) -> bool:
    """For a top-level op."""
    return op.type == "batch_norm" and not uses_stored_statistics(graph, op)


def uses_stored_statistics(graph: Graph, op: Op) -> bool:
    settings = graph.describe(op)[1] if op.type == "batch_norm" else {}
    is_evaluating = settings.get("is_test") and not settings.get("trainable_statistics")
    return bool(is_evaluating or settings.get("use_global_stats"))


def read_batch_norms(graph: Graph) -> list[BatchNorm]:
    """A ValueError says what stands in the way."""
    for op in (each for outer in graph.ops for each in outer.walk() if "batch_norm" in each.type):
        if graph.ops[op.index] is not op:
            raise ValueError(f"one stands inside `{graph.ops[op.index].type}`")
        if op.type == "batch_norm" and op.backward:
            raise ValueError("one is recomputed in the backward pass")
        if op.type not in ("batch_norm", "batch_norm_grad"):
            raise ValueError(f"it has an op `{op.type}`")
    return [_read(graph, op) for op in graph.ops if uses_batch_statistics(graph, op)]


def _read(graph: Graph, op: Op) -> BatchNorm:
    (slots, given), results = graph.describe(op), graph.results(op)
    if given["momentum"] is None:
        raise ValueError("one has a tensor for its momentum")
    layout = given.get("data_format") or given["data_layout"]
    settings = Settings(given["momentum"], given["epsilon"], layout.upper().endswith("C"))
    saved = results["savedmean"] + results["savedvariance"]
    for reader in (each for each in saved[0].readers if each.type != "batch_norm_grad"):
        raise ValueError(f"`{reader.type}` reads its statistics, as in a decomposed gradient")
    backward = [
        _read_backward(graph, each)
        for each in dict.fromkeys(saved[0].readers)
        if saved[0].maker_before(each.index) is op
    ]
    running = slots["mean"] + slots["variance"]
    [x], [y] = slots["x"], results.get("out") or results["y"]
    return BatchNorm(op, settings, x, y, slots.get("scale", []), running, saved, backward)


def _read_backward(graph: Graph, op: Op) -> Backward:
    slots, results = graph.describe(op)[0], graph.results(op)
    made = (results.get(name, [None])[0] for name in ("xgrad", "scalegrad", "biasgrad"))
    return Backward(op, (slots.get("outgrad") or slots["ygrad"])[0], tuple(made))
