"""The time for which each rewriter would communicate, at numbers of ranks that never ran."""

from collections.abc import Sequence
from typing import NamedTuple

from ...ops.cost_model import CostModel
from ..errors import TranspileError
from ..ir.graph import Graph
from ..plan.spec import Backend
from ..rewriters.collective import Collective, planner


class Prediction(NamedTuple):
    seconds: list[float | TranspileError]  # a step, for each number of ranks; or why it cannot be
    sparse: tuple[str, ...] = ()  # parameters that are left out: their rows depend on the data
    tables: tuple[str, ...] = ()  # that may go by rows


def predict(
    graph: Graph,
    rewriters: Sequence[Collective],
    cost: CostModel,
    ranks: Sequence[int],
    rows: int = 0,
) -> list[Prediction]:
    """Hosts keep the profile's number of ranks, or on shm all ranks are on one.

    `rows` is how many of each embedding table a rank looks up in a step, if that is known.
    """
    if graph.is_transpiled:
        raise TranspileError("this program has been transpiled. Save it before transpile().")
    if not any(op.updates for outer in graph.ops for op in outer.walk()):
        raise TranspileError(
            "this program has no optimizer. Save it by paddle.static.save(), after minimize()."
        )
    profile = cost.profile
    a_host = -(-profile.ranks // profile.hosts) if cost.crosses_hosts else max(ranks)
    predictions = []
    for rewriter in rewriters:
        try:
            specify = planner(rewriter, graph)
        except TranspileError as refusal:
            predictions.append(Prediction([refusal] * len(ranks)))
            continue
        seconds: list[float | TranspileError] = []
        sparse: tuple[str, ...] = ()
        tables: tuple[str, ...] = ()
        for size in ranks:
            # The profile says nothing of a job that fits into one of its hosts.
            width = min(a_host, size - 1) if cost.crosses_hosts else a_host
            groups = tuple(rank // width for rank in range(size))
            try:
                spec = specify(Backend(groups), cost)
                seconds.append(spec.using_rows(rows).seconds(cost))
                tables = spec.table_names
                sparse = spec.sparse
            except TranspileError as refusal:
                seconds.append(refusal)
        predictions.append(Prediction(seconds, sparse, tables))
    return predictions
