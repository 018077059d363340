import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ....ops._core import Occasion
from ....ops.cluster import whole_number
from ...analysis.roles import Role
from ...errors import CheckpointError
from ...plan.state import Entry
from ..job import Job
from ..plan import Plan, PlanOfStep
from ..programs import opened
from ..scheduler import scheduler_state
from ..scopes import has_value, read
from . import agreement, store
from . import directory as folders
from .dtypes import widened
from .generator import generator_state
from .shards import shard_tensors
from .store import SHARED, owner_name
from .together import Together, together
from .unsent import describe_codec, unsent_tensors

MAX_EXTRA_BYTES = 16 << 20


def save_checkpoint(
    plan: Plan | PlanOfStep,
    directory: str | os.PathLike[str],
    extra: Mapping[str, Any] | None = None,
    *,
    keep: int = 2,
    scope: Any = None,
) -> None:
    """Add a checkpoint to a directory that all ranks see. All call it, after the same step.

    Args:
        extra: A dict of JSON values, which `load_checkpoint` returns. Rank 0's is stored.
        keep: How many stay of the checkpoints that this job has saved there, or has resumed. The
            newest whose values are all finite stays besides, and so does all else in the directory.
        scope: As for `broadcast_parameters`.
    """
    keep = whole_number("keep", keep, 1, 2**31 - 1)
    with opened(plan, scope) as where:
        if isinstance(plan, PlanOfStep):
            plan.require_all_in_scope()
        job = Job(*where)
        if places := job.plan.places:
            given = str(folders.as_directory(directory)), _as_json(extra), keep
            places.call_together("save_checkpoint()", lambda: save(job, *given), given)
        else:
            save(job, directory, extra, keep)


def save(job: Job, directory: str | os.PathLike[str], extra: object, keep: int) -> None:
    content: dict[str, Any] = {}

    def describe() -> tuple[int, str]:
        folders.as_directory(directory)
        content.update(_describe(job))
        if job.plan.places and content["steps"] % job.spec.accumulate_steps:
            raise CheckpointError("a job with min_ranks saves only after a run that updates.")
        # As text, because a NaN equals nothing.
        return content["steps"], json.dumps(
            (content["scheduler"] or {}).get("state"), sort_keys=True
        )

    def begin() -> str:
        content.update(extra=_as_json(extra), earlier=list(job.checkpoints))
        _require_same_model(job, Path(directory))
        return folders.begin(Path(directory)).name

    def finish() -> list[str]:
        job.checkpoints.append(folders.finish(folder, content))
        for label in folders.remove_older(folder.parent, job.checkpoints, keep):
            job.checkpoints.remove(label)
        return job.checkpoints

    with together(job, Occasion.SAVE) as ranks:
        _require_same_run(ranks.each(describe))
        job.shards.settle()
        job.note_changes()
        writer = _Writer(job, _own_besides_local(job, ranks))
        folder = Path(directory, ranks.first(begin))
        try:
            written = ranks.each(lambda: writer.write(folder))
            content["parts"] = {
                owner: parts for each, *_ in written for owner, parts in each.items()
            }
            content["finite"] = all(is_finite for _, is_finite, _ in written)
            content["unset"] = sorted({name for *_, unset in written for name in unset})
            job.checkpoints[:] = ranks.first(finish)  # another rank may become the first
        finally:
            if job.plan.rank == 0:
                with suppress(OSError):
                    folders.remove(folder)


def _require_same_run(ranks: list[Any]) -> None:
    steps, scheduler = ranks[0]
    for rank, (its_steps, its_scheduler) in enumerate(ranks):
        if its_steps != steps:
            raise CheckpointError(
                f"rank 0 has made {steps} runs of the program and rank {rank} {its_steps}. Save "
                "after the same run on all. If ranks have different numbers of batches, wrap the "
                "loop in `with join(plan):`, and save after that block."
            )
        if its_scheduler != scheduler:
            raise CheckpointError(
                f"the learning-rate schedulers of rank 0 and rank {rank} differ. Step the "
                "scheduler on every rank alike, with the same arguments."
            )


def _own_besides_local(job: Job, ranks: Together) -> set[Entry]:
    """Raises unless the replicas agree in all that they must. Returns what else differs."""
    odd = agreement.differing(job, ranks, job.shared)
    own = agreement.may_differ(job, odd)
    if drift := agreement.find_drift(job, ranks, {k: v for k, v in odd.items() if k not in own}):
        raise CheckpointError(drift)
    return own


def _describe(job: Job) -> dict[str, Any]:
    return {
        "rewriter": job.spec.rewriter,
        "meets": bool(job.state.averaged),
        "replicas": job.spec.replicas,
        "threads": job.spec.threads,
        "steps": job.steps,
        "accumulate_steps": job.spec.accumulate_steps,
        "model": job.model,
        "codec": describe_codec(job),
        "scheduler": scheduler_state(job.plan.main_program),
    }


def _dumps(value: object) -> str:
    def plain(number: Any) -> Any:
        if getattr(number, "size", None) == 1:  # NumPy's, or Paddle's
            return number.item()
        raise TypeError(f"it holds a {type(number).__name__}")

    return json.dumps(value, default=plain)


def _as_json(extra: object) -> Any:
    try:
        if not isinstance(extra, Mapping | None):
            raise TypeError(f"it is a {type(extra).__name__}")
        text = _dumps(dict(extra or {}))
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"extra must be a dict of JSON values, but {error}.") from error
    if len(text) > MAX_EXTRA_BYTES:
        raise CheckpointError(
            f"extra has {len(text):,} bytes of JSON, and the limit is {MAX_EXTRA_BYTES:,}. Keep "
            "large data in a file of your own."
        )
    return json.loads(text)


def _require_same_model(job: Job, directory: Path) -> None:
    """Or the job that saved there could no longer resume."""
    if folders.is_checkpoint(directory):
        raise CheckpointError(f"{directory} is itself a checkpoint. Save to the folder above it.")
    for newest in folders.finished(directory)[-1:]:
        with suppress(store.DamagedError):
            saved = store.Stored(newest).content["model"]
            if saved != job.model_as_in(saved):
                raise CheckpointError(
                    f"{newest} is a checkpoint of another model. Give each a directory of its own."
                )


class _Writer:
    """Writes this rank's files."""

    def __init__(self, job: Job, differing: set[Entry]) -> None:
        self._job = job
        self._own = job.local + [each for each in job.shared if each in differing]
        self._shared = [each for each in job.shared if each not in differing]
        # A mask, or the least loss so far, may well be infinite.
        given = (Role.CONSTANT, Role.COUNTER)
        self._given = {each.key for each in job.state.entries if each.role in given}
        self._is_finite, self._unset = True, set[str]()

    def write(self, folder: Path) -> tuple[dict[str, list[store.Part]], bool, list[str]]:
        """Their descriptions by owner, whether all is finite, and the variables with no value."""
        job = self._job
        if not folders.appears(folder):
            raise CheckpointError(f"rank 0 has made {folder}, but {folders.NOT_SHARED}")
        owners = {owner_name(each): self._own_tensors(n) for n, each in enumerate(job.replicas)}
        if job.plan.rank == 0:
            owners[SHARED] = self._values(job.scopes[0], self._shared)
        parts = {
            owner: store.write_parts(folder, owner, map(self._inspect, tensors))
            for owner, tensors in owners.items()
        }
        return parts, self._is_finite, list(self._unset)

    def _inspect(self, tensor: tuple[str, store.Array]) -> tuple[str, store.Array]:
        key, values = tensor
        if key not in self._given and (values.dtype.kind == "f" or values.dtype == "uint16"):
            floats = widened(values, "float32") if values.dtype == "uint16" else values
            self._is_finite &= bool(np.isfinite(floats).all())
        return tensor

    def _own_tensors(self, thread: int) -> Iterator[tuple[str, store.Array]]:
        yield from self._values(self._job.scopes[thread], self._own)
        yield from unsent_tensors(self._job, thread)
        if thread == 0:
            yield "generator", generator_state()
        yield from shard_tensors(self._job)

    def _values(self, scope: Any, kept: list[Entry]) -> Iterator[tuple[str, store.Array]]:
        for each in kept:
            if has_value(scope, each.name):
                yield each.key, read(scope, each.name)
            else:
                self._unset.add(each.name)
