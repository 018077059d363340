from typing import NamedTuple

from ..analysis.roles import TrainingGraph
from ..errors import TranspileError
from ..ir.graph import Op


class Weighting(NamedTuple):
    """What each run's gradient counts for."""

    source: str  # "loss", "given" or "none"
    number: float | None  # None if an op finds it. Ranks may differ in this
    crosses: bool  # whether gradients pass between replicas inside the backward pass
    looks_across: bool  # whether the loss depends on other replicas' rows
    text: str
    obstacles: tuple[str, ...]  # to one process's result


def weighting_of(training: TrainingGraph) -> Weighting | None:
    if (weight := training.weight) is None:
        return None
    crosses = bool(crossing_ops(training))
    if (
        crosses
        and weight.source == "given"
        and not weight.seeds
        and (weight.count or weight.number != 1)
    ):
        raise TranspileError(
            "gradients pass between replicas, so a weight must scale the start of the backward "
            "pass, but that begins at no loss. Use minimize(loss), or leave out weight=."
        )
    backward = weight.seeds[0].index if crosses and weight.seeds else training.gradients[0].ready
    if weight_is_known(training) > backward:
        raise TranspileError(
            "the weight is computed only after some gradients. Build it before the first "
            "minimize(), and pass it as weight=; or pass weight=1 for a plain mean."
        )
    number = None if weight.count else weight.number
    across = crosses or weight.uses_collectives or bool(training.batch_norms)
    return Weighting(weight.source, number, crosses, across, weight.text, weight.obstacles)


def crossing_ops(training: TrainingGraph) -> list[Op]:
    """The backward ops whose results have parts of other replicas' gradients."""
    norms = (each for layer in training.batch_norms for each in layer.backward)
    static = (op for op in training.graph.ops if op.sends_gradient)
    return [*(each.op for each in norms if each.made[0]), *static]


def weight_is_known(training: TrainingGraph) -> int:
    """The index of the first op that can see its count."""
    count = training.weight.count if training.weight else None
    parts = filter(None, (count.value, count.sized) if count else ())
    end = len(training.graph.ops)
    return max((op.index + 1 for var in parts if (op := var.maker_before(end))), default=0)
