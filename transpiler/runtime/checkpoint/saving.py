import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....ops.cluster import whole_number
from ...errors import CheckpointError
from ...plan import Plan
from ..scopes import has_value, read
from . import store, surroundings
from .job import SHARED, Job, Kept, owner_name
from .shards import settle, shard_tensors
from .together import together
from .unsent import describe_codec, unsent_tensors

MAX_EXTRA_BYTES = 16 << 20


def save_checkpoint(
    plan: Plan,
    directory: str | os.PathLike[str],
    extra: Mapping[str, Any] | None = None,
    *,
    keep: int = 2,
    scope: Any = None,
) -> None:
    """Add a checkpoint to a directory that all ranks see. All call it, after the same step.

    Args:
        extra: A dict of JSON values, which `load_checkpoint` returns. Rank 0's is stored.
        keep: How many of the newest checkpoints stay in the directory.
        scope: As for `broadcast_parameters`.
    """
    job, directory = Job(plan, scope), Path(directory)
    keep = whole_number("keep", keep, 1, 2**31 - 1)
    content: dict[str, Any] = {}

    def begin() -> str:
        content.update(_describe(job), extra=_as_json(extra))
        _require_same_model(job, directory)
        return store.begin(directory).name

    settle(job, clear=False)
    with together(job, is_load=False) as ranks:
        folder = directory / ranks.first(begin)
        try:
            written = ranks.each(lambda: _write_own(job, folder))
            content["parts"] = {owner: parts for each in written for owner, parts in each.items()}
            ranks.first(lambda: store.finish(folder, content, keep))
        finally:
            if plan.rank == 0:
                store.discard(folder)


def _describe(job: Job) -> dict[str, Any]:
    return {
        "rewriter": job.decisions.rewriter,
        "meets": bool(job.decisions.meeting),
        "replicas": job.decisions.replicas,
        "threads": job.decisions.threads,
        "steps": job.steps,
        "accumulate_steps": job.decisions.accumulate_steps,
        "model": job.model,
        "codec": describe_codec(job),
        "scheduler": json.loads(_dumps(surroundings.scheduler_state(job.plan.main_program))),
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
    """Or saving would remove checkpoints that are not ours."""
    if (directory / store.MANIFEST).exists():
        raise CheckpointError(f"{directory} is itself a checkpoint. Save to the folder above it.")
    for newest in store.finished(directory)[-1:]:
        with suppress(store.DamagedError):
            saved = store.Stored(newest).content["model"]
            if saved != job.model_as_in(saved):
                raise CheckpointError(
                    f"{newest} is a checkpoint of another model. Give each a directory of its own."
                )


def _write_own(job: Job, folder: Path) -> dict[str, list[store.Part]]:
    if not folder.is_dir():
        raise CheckpointError(f"rank 0 has made {folder}, but {store.NOT_SHARED}")
    owners = {owner_name(each): _own_tensors(job, n) for n, each in enumerate(job.replicas)}
    if job.plan.rank == 0:
        owners[SHARED] = _values(job.scopes[0], job.shared)
    return {owner: store.write_parts(folder, owner, tensors) for owner, tensors in owners.items()}


def _own_tensors(job: Job, thread: int) -> Iterator[tuple[str, store.Array]]:
    yield from _values(job.scopes[thread], job.local)
    yield from unsent_tensors(job, thread)
    if thread == 0:
        yield "generator", surroundings.generator_state()
    yield from shard_tensors(job)


def _values(scope: Any, kept: dict[str, Kept]) -> Iterator[tuple[str, store.Array]]:
    return (
        (key, read(scope, each.name)) for key, each in kept.items() if has_value(scope, each.name)
    )
