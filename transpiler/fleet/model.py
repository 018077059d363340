"""Makes `paddle.Model` data-parallel in static mode.

Paddle builds and starts its programs as for one process, and we then transpile the one that trains.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import paddle
from paddle.hapi import model as hapi

from ..ir.executor import wrap
from ..runtime.between_steps import synchronize
from ..runtime.plans import attach, attached_to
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
    model._optimizer = inner = given and ours._layers[-1]
    with building():
        paddles(adapter)
    for label in adapter._label_vars["test"]:
        if isinstance(label, paddle.pir.Value):  # or predict() would ask for it to be fed
            label.get_defining_op().erase()
    adapter._label_vars["test"] = []
    if given:
        main = adapter._compiled_progs["train"] = adapter._progs["train"]
        ours._transpile(None, main, started_in=paddle.static.global_scope())
        attach(ours.plan, adapter._orig_prog)  # for plan_of()
        if model._optimizer is inner:
            model._optimizer = ours


def _is_ours(model: Any) -> bool:
    is_static = not isinstance(model._adapter, hapi.DynamicGraphAdapter)
    return is_static and not job.is_left_to_paddle() and job.cluster().size > 1


def _run_epoch(
    paddles: Any, model: Any, loader: Any, callbacks: Any, mode: str, *rest: Any, **named: Any
) -> Any:
    if not _is_ours(model):
        return paddles(model, loader, callbacks, mode, *rest, **named)
    adapter, sampler = model._adapter, getattr(loader, "batch_sampler", None)
    is_split = isinstance(sampler, paddle.io.DistributedBatchSampler) and sampler.nranks > 1
    adapter._rows_left = len(loader.dataset) if is_split and mode != "train" else None
    try:
        results = paddles(model, loader, callbacks, mode, *rest, **named)
    finally:
        adapter._rows_left = None
    if mode == "train" and (plan := attached_to(adapter._progs["train"])):
        # So that all ranks evaluate, and the first saves, one and the same model.
        synchronize(plan)
    return results


def _run_batch(paddles: Any, adapter: Any, inputs: Any, labels: Any = None) -> Any:
    """Where the ranks share out a data set to evaluate or predict, each gets the whole result."""
    if getattr(adapter, "_rows_left", None) is None:
        return paddles(adapter, inputs, labels)
    model, left = adapter.model, adapter._rows_left
    shape = hapi.to_list(inputs)[0].shape
    rows = (shape() if callable(shape) else shape)[0]
    adapter._rows_left -= rows * job.cluster().size

    def joined(own: Any) -> Any:
        """The sampler fills up the last batch with rows from the first."""
        return np.concatenate(helpers.gather_arrays(own))[:left]

    def has_rows(array: Any) -> bool:
        return bool(array.shape[:1] == (rows,))

    def update(metric: Any, *state: Any) -> Any:
        if all(map(has_rows, state)):
            return metric.update(*map(joined, state))
        for of_rank in zip(*map(helpers.gather_arrays, state), strict=True):
            result = metric.update(*of_rank)
        return result

    metrics = model._metrics
    model._metrics = [
        SimpleNamespace(update=lambda *state, of=each: update(of, *state)) for each in metrics
    ]
    try:
        results = paddles(adapter, inputs, labels)
    finally:
        model._metrics = metrics
    if adapter.mode == "test":
        return [joined(each) if has_rows(each) else each for each in results]
    if model._loss:
        # Callbacks stop training or lower the rate by it, and must do so on all ranks alike.
        losses = results[0] if metrics else results
        losses[:] = [helpers.gather_arrays(each).mean(axis=0) for each in losses]
    return results


def _load(paddles: Any, model: Any, *arguments: Any, **named: Any) -> Any:
    if _is_ours(model):
        helpers.barrier()  # the first rank may still be saving
    return paddles(model, *arguments, **named)
