"""Makes `paddle.Model` data-parallel in static mode.

Paddle builds and starts its programs as for one process, and we then transpile the one that trains.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import paddle
from paddle.hapi import model as hapi

from ...ir.executor import wrap
from ...runtime.between_steps import synchronize
from ...runtime.plans import attach, attached_to
from ..dygraph import groups
from . import helpers, job
from .optimizer import DistributedOptimizer, building


def patch_model() -> None:
    for name in ("StaticGraphAdapter", "StaticPIRGraphAdapter"):
        if adapter := getattr(hapi, name, None):
            wrap(adapter, "prepare")(_prepare)
            wrap(adapter, "_run")(_run_batch)
    wrap(hapi.Model, "_run_one_epoch")(_run_epoch)
    wrap(hapi.Model, "load")(_load)


def _prepare(paddles: Any, adapter: Any) -> None:
    if job.is_left_to_paddle() or adapter._progs:
        paddles(adapter)
        return
    model, adapter._nranks = adapter.model, 1
    given = model._optimizer
    ours = getattr(given, "_given_to_fleet", given)
    if given and not isinstance(ours, DistributedOptimizer):
        ours = DistributedOptimizer(given, None)
    model._optimizer = inner = given and ours.fleet_layers[-1]
    with building():
        paddles(adapter)
    for label in adapter._label_vars["test"]:
        if isinstance(label, paddle.pir.Value):  # or predict() would ask for it to be fed
            label.get_defining_op().erase()
    adapter._label_vars["test"] = []
    if given:
        main = adapter._compiled_progs["train"] = adapter._progs["train"]
        ours.transpile_for_fleet(None, main, started_in=paddle.static.global_scope())
        attach(ours.plan, adapter._orig_prog)  # for plan_of()
        if model._optimizer is inner:
            model._optimizer = ours


def _is_ours(model: Any) -> bool:
    is_static = not isinstance(model._adapter, hapi.DynamicGraphAdapter)
    return is_static and not job.is_left_to_paddle() and job.cluster().size > 1


@dataclass
class _Pass:
    """Over a data set that the ranks evaluate or predict together, a batch each in every round."""

    batches_left: int
    outputs: list[list[Any]] = field(default_factory=list)

    def gather(self, own: Sequence[Any]) -> list[list[Any]]:
        """Without those of ranks that had no batch left, and ran the first once more."""
        return helpers.gather_arrays(own)[: self.batches_left]


def _run_epoch(
    paddles: Any, model: Any, loader: Any, callbacks: Any, mode: str, *rest: Any, **named: Any
) -> Any:
    def run(loader: Any) -> Any:
        return paddles(model, loader, callbacks, mode, *rest, **named)

    if not _is_ours(model):
        return run(loader)
    adapter, cluster = model._adapter, job.cluster()
    if mode == "train":
        logs = run(loader)
        if plan := attached_to(adapter._progs["train"]):
            synchronize(plan)  # so that all ranks evaluate, and the first saves, the same model
        return logs
    sampler: Any = getattr(loader, "batch_sampler", None)
    if type(sampler) is not paddle.io.DistributedBatchSampler or sampler.nranks != cluster.size:
        return run(loader)

    # That sampler repeats rows to make the shares equal. So deal out one process's batches instead.
    rows = range(len(sampler.dataset))
    batches = [*paddle.io.BatchSampler(rows, None, False, sampler.batch_size, sampler.drop_last)]
    own = copy.copy(loader)
    own._persistent_workers = False
    filled = batches + batches[:1] * (-len(batches) % cluster.size)
    own.batch_sampler = filled[cluster.rank :: cluster.size]
    adapter._pass = shared = _Pass(len(batches))
    try:
        results = run(own)
    finally:
        adapter._pass = None
    return (results[0], shared.outputs) if mode == "predict" else results


def _run_batch(paddles: Any, adapter: Any, inputs: Any, labels: Any = None) -> Any:
    if not (shared := getattr(adapter, "_pass", None)):
        return paddles(adapter, inputs, labels)

    def update(metric: Any, *state: Any) -> Any:
        return [metric.update(*of_rank) for of_rank in shared.gather(state)][-1]

    model, metrics = adapter.model, adapter.model._metrics
    model._metrics = [SimpleNamespace(update=partial(update, each)) for each in metrics]
    try:
        results = paddles(adapter, inputs, labels)
    finally:
        model._metrics = metrics
    if adapter.mode == "test":
        shared.outputs += shared.gather(results)
    elif model._loss:
        # Callbacks stop training or lower the rate by it, and must do so on all ranks alike.
        losses = results[0] if metrics else results
        losses[:] = shared.gather(losses)[-1]
    shared.batches_left -= job.cluster().size
    return results


def _load(paddles: Any, model: Any, *arguments: Any, **named: Any) -> Any:
    if _is_ours(model) or groups.is_ours():
        helpers.barrier()  # the first rank may still be saving
    return paddles(model, *arguments, **named)
