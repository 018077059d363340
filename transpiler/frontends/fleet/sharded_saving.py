"""`fleet.save_persistables` under sharding, which gives the files of a job that is not sharded.

No worker waits. Each leaves its part of the optimizer's state in a hidden folder, and the one that
finds all parts there puts them together. Until then, the files of that state hold only the first
worker's shard, which no job trains from.
"""

import json
import os
import secrets
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import safetensors
from paddle.distributed.io import is_persistable

from ....ops._core import shard_history
from ...ir import Program
from ...plan.state import Placement
from ...rewriters.sharded_optimizer.access import history_of, unsafe_to_save
from ...runtime.checkpoint import store
from ...runtime.checkpoint.directory import look_again
from ...runtime.checkpoint.dtypes import narrowed, stored_as
from ...runtime.checkpoint.shards import place_of, shard_tensors
from ...runtime.job import Job
from ...runtime.plan import Plan
from ...runtime.programs import require_plan
from ...runtime.scopes import read

_PREFIX = ".paddle-collective-shards-"

_saves: Counter[Path] = Counter()  # of the same state to the same folder


def save_whole(plan: Plan, executor: Any, folder: Path, main: Program) -> None:
    require_plan(plan)
    job = Job(plan, None)
    history = shard_history(job.handles[0])
    # What has been loaded since the last update is not in the shard yet.
    state = job.state.placed(Placement.SHARDED)
    names = [name for name in state if history_of(read(job.scopes[0], name)) == history]
    group = folder.absolute() / f"{_PREFIX}{history:016x}"
    _saves[group] += 1
    parts = group.with_name(f"{group.name}-{_saves[group]}")
    if plan.rank == 0:
        unsafe = unsafe_to_save(plan.spec, job.scopes[0])
        for name in unsafe:
            (folder / name).unlink(missing_ok=True)
        paddle.static.save_vars(
            executor,
            str(folder),
            main,
            predicate=lambda var: is_persistable(var) and var.name not in unsafe,
        )
        for older in folder.glob(f"{_PREFIX}*"):
            if not older.name.startswith(group.name):
                shutil.rmtree(older, ignore_errors=True)
    if names and (complete := _leave_part(job, parts)):
        _put_together(job, executor, complete, names, main)


def _leave_part(job: Job, parts: Path) -> Path | None:
    """If it was the last, renames the folder, as only one worker can do, and returns that."""
    owner = store.owner_name(job.plan.rank)
    parts.mkdir(parents=True, exist_ok=True)
    for left in parts.glob(f"{owner}.*"):  # by a job that was killed here, and resumed
        left.unlink()
    (parts / f"{owner}.list").write_text(
        json.dumps(store.write_parts(parts, owner, shard_tensors(job)))
    )
    (parts / f"{owner}.list").rename(parts / f"{owner}.json")
    look_again(parts / owner)
    with suppress(FileNotFoundError):
        if sum(name.endswith(".json") for name in os.listdir(parts)) == job.plan.size:
            return parts.rename(parts.with_suffix(f".{secrets.token_hex(4)}"))
    return None


def _put_together(job: Job, executor: Any, parts: Path, names: list[str], main: Program) -> None:
    """One variable at a time, so that the whole state is never in memory."""
    files = [part for each in parts.glob("*.json") for part in json.loads(each.read_text())]
    pieces: dict[str, list[tuple[str, str]]] = {name: [] for name in names}
    for file, key in ((part["file"], key) for part in files for key in part["tensors"]):
        pieces.get(place_of(key)[0], []).append((file, key))
    variables = {var.name: var for var in main.list_vars() if var.persistable}
    scope = paddle.static.Scope()
    for name in names:
        type_ = job.state.types[name]
        whole = np.empty(type_.elements, stored_as(type_.dtype))
        for file, key in pieces[name]:
            with safetensors.safe_open(parts / file, "numpy") as opened:
                values = opened.get_tensor(key)
            whole[place_of(key)[1] :][: len(values)] = narrowed(values, type_.dtype)
        tensor = scope.var(name).get_tensor()
        tensor.set(whole.reshape(type_.shape), job.places[0])
        with paddle.static.scope_guard(scope):
            paddle.static.save_vars(executor, str(parts), main, vars=[variables[name]])
        tensor._clear()
        (parts / name).replace(parts.parent / name)
    shutil.rmtree(parts)
