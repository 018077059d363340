import os
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ....ops._core import Occasion, resume
from ...analysis.roles import Role
from ...errors import CheckpointError
from ...plan.state import Entry, Resize
from ..job import Job
from ..plan import Plan, PlanOfStep
from ..programs import opened
from ..scheduler import can_restore, rate_name, restore_scheduler
from ..scopes import has_value, read
from . import directory as folders
from .dtypes import narrowed, stored_as, widened
from .generator import restore_generator
from .shards import ShardLoader, is_state
from .store import SHARED, Array, Stored, owner_name
from .together import Together, together
from .unsent import UnsentLoader

# The 312 words of a std::mt19937_64, and its position.
_GENERATOR = re.compile(rb"[0-9]{1,20}( [0-9]{1,20}){312}")


def load_checkpoint(
    plan: Plan | PlanOfStep,
    directory: str | os.PathLike[str],
    *,
    missing_ok: bool = False,
    scope: Any = None,
) -> dict[str, Any] | None:
    """Go on from the newest checkpoint in a directory, or from the one whose folder is given.

    All ranks call it, after the startup program. If it raises, nothing has changed on any.
    Returns the `extra` that was saved; or None, with `missing_ok`, if there is no checkpoint.
    `scope` is as for `broadcast_parameters`.
    """
    with opened(plan, scope) as where:
        if places := where[0].places:
            places.require_no_loop("load_checkpoint()")
        return _load(Job(*where), directory, missing_ok)


def _load(job: Job, directory: str | os.PathLike[str], missing_ok: bool) -> dict[str, Any] | None:
    loads: list[_Load] = []
    with together(job, Occasion.LOAD) as ranks:
        newest = ranks.each(lambda: _newest(folders.as_directory(directory)))
        for rank, name in enumerate(newest):
            if name != newest[0]:
                raise CheckpointError(
                    f"in {directory}, rank 0 finds {newest[0] or 'no checkpoint'} and rank {rank} "
                    f"{name or 'none'}: {folders.NOT_SHARED}"
                )
        if newest[0] is None:
            if missing_ok:
                return None
            raise CheckpointError(
                f"there is no checkpoint in {directory}. To start afresh in that case, pass "
                "missing_ok=True."
            )
        ranks.each(lambda: loads.append(_Load(job, Stored(Path(directory, newest[0])))))
        loads[0].load_shards(ranks)
    return loads[0].apply()


def _newest(directory: Path) -> str | None:
    older = folders.finished(directory)
    return "." if folders.is_checkpoint(directory) else older[-1].name if older else None


def _fits(values: Array, entry: Entry) -> bool:
    type_ = entry.type
    if values.dtype != stored_as(type_.dtype):
        return False
    # A metric's counts, and the bytes of an RNN's dropout, may outgrow their stated shapes.
    if entry.role is Role.COUNTER or type_.dtype == "uint8" or -1 in type_.shape:
        return True
    # The IRs differ in whether a scalar has an axis.
    return values.shape == type_.shape or values.size == type_.elements == 1


class _Load:
    """Reads and checks all that this rank needs. Only `load_shards` and `apply` change anything."""

    def __init__(self, job: Job, stored: Stored) -> None:
        self._job, self._stored, self._saved = job, stored, stored.content
        self._main = job.plan.main_program
        self._is_resized = self._saved["replicas"] != job.spec.replicas
        self._require_fit()
        self._require_scheduler()
        self._shards = ShardLoader(job, stored)
        shared = stored.tensors(SHARED, self._is_plain) | self._shards.whole
        merged = [each for each in job.local if self._is_resized and each.on_resize is Resize.MEAN]
        # From a job without sync_batch_norm.
        merged += (e for e in job.shared if e.role is Role.SYNCHRONISED and e.key not in shared)
        shared |= self._means({each.key: each for each in merged})
        self._variables: list[dict[str, Array]] = []
        self._sums: list[list[bytes]] = []
        self._generator = None
        for replica in job.replicas:
            own = stored.tensors(owner_name(replica % self._saved["replicas"]), self._is_plain)
            unsent = UnsentLoader(job, stored, replica, own)
            self._steps = unsent.steps
            self._variables.append(self._variables_of(replica, own | shared) | unsent.variables())
            self._sums.append(unsent.sums())
            # Not another replica's, or two would draw the same numbers.
            if replica == job.replicas[0] < self._saved["replicas"]:
                self._generator = own.get("generator")
                if self._generator is None:
                    is_whole = replica % self._saved["threads"] > 0  # a rank's threads share one
                else:
                    is_whole = bool(_GENERATOR.fullmatch(self._generator.tobytes()))
                if not is_whole:
                    raise stored.misfit("generator")

    def _is_plain(self, key: str) -> bool:
        return not is_state(self._job, key)

    def _require_fit(self) -> None:
        job, saved, path = self._job, self._saved, self._stored.manifest
        model, trained = job.model_as_in(saved["model"]), job.state.with_role(Role.TRAINED)
        for name in (*trained, *model, *saved["model"]):
            there, here = (each.get(name, "absent") for each in (saved["model"], model))
            if there != here:
                raise CheckpointError(
                    f"{path} is of another model or optimizer: `{name}` is {there} there, and "
                    f"{here} in this program. Build the same layers in the same order."
                )
        if saved["meets"] != bool(job.state.averaged):
            raise self._other_rewriter()
        unfit = job.state.where(lambda each: each.on_resize is Resize.REFUSE)
        for name in unfit if self._is_resized else ():
            raise CheckpointError(
                f"{path} has a `{name}` for each of {saved['replicas']} replicas, because it has "
                f"is_distributed set. Load it on as many, not on {job.spec.replicas}."
            )

    def _other_rewriter(self) -> CheckpointError:
        return CheckpointError(
            f"{self._stored.manifest} was saved under {self._saved['rewriter']}, and cannot go on "
            f"under {self._job.spec.rewriter}. Move the weights with paddle.static.save and load."
        )

    @property
    def _schedulers(self) -> tuple[str | None, str | None]:
        """The classes of the checkpoint's and of the program's."""
        saved, now = self._saved["scheduler"], getattr(self._main, "lr_scheduler", None)
        return saved and saved["class"], None if now is None else type(now).__name__

    def _require_scheduler(self) -> None:
        saved, now = self._schedulers
        if now and saved == now and not can_restore(self._main, self._saved["scheduler"]):
            raise CheckpointError(
                f"{self._stored.manifest} has a state that this program's {now} cannot "
                "take. Build the scheduler as the job that saved it did."
            )

    def _checked(self, tensors: dict[str, Array], entry: Entry) -> Array:
        if entry.key not in tensors or not _fits(tensors[entry.key], entry):
            raise self._stored.misfit(entry.key)
        return tensors[entry.key]

    def _means(self, entries: dict[str, Entry]) -> dict[str, Array]:
        replicas = self._saved["replicas"]
        sums: dict[str, Any] = dict.fromkeys(entries, 0)
        for replica in range(replicas) if entries else ():
            old = self._stored.tensors(owner_name(replica), entries.__contains__)
            for key, entry in entries.items():
                sums[key] += widened(self._checked(old, entry))
        return {key: narrowed(sums[key] / replicas, old[key].dtype) for key in entries}

    def _variables_of(self, replica: int, tensors: dict[str, Array]) -> dict[str, Array]:
        job, variables = self._job, {}
        for entry in job.shared + job.local:
            name, is_there = entry.name, entry.key in tensors
            if entry.source and not is_there:
                variables[name] = self._made_anew(entry, tensors)
            elif entry.on_resize is Resize.RESET and replica >= self._saved["replicas"]:
                continue
            elif name in job.state.gained and name not in self._saved["model"]:
                variables |= {name: self._checked(tensors, entry)} if is_there else {}
            elif is_there or self._needs_value(entry):
                variables[name] = self._checked(tensors, entry)
        if self._saved["scheduler"] and not rate_name(self._main):  # a constant rate stays
            variables.pop(self._saved["scheduler"].get("variable"), None)
        for name in job.library_sums:
            variables[name] = np.zeros_like(read(job.scopes[0], name))
        if job.step_counter:
            variables[job.step_counter] = np.array([self._steps], "int64")
        return variables

    def _made_anew(self, entry: Entry, tensors: dict[str, Array]) -> Array:
        """State that the algorithm adds with this plan's options, and did not with the old ones."""
        kind, is_snapshot = entry.key.partition("/")[0], entry.role is Role.SNAPSHOT
        has_others = any(each.startswith(f"{kind}/") for each in tensors)
        if self._saved["rewriter"] != self._job.spec.rewriter:
            raise self._other_rewriter()
        if has_others or (is_snapshot and self._saved["replicas"] > 1):
            raise self._stored.misfit(entry.key)
        if not is_snapshot:
            return np.zeros(entry.type.shape, stored_as(entry.type.dtype))
        of = f"variable/{entry.source}"
        first = {} if self._is_resized else self._stored.tensors(owner_name(0), of.__eq__)
        return self._checked(tensors | first, entry._replace(key=of))

    def _needs_value(self, entry: Entry) -> bool:
        """A scheduler's rate, and the bytes of an RNN's dropout, get theirs in the first run."""
        rates = rate_name(self._main), (self._saved["scheduler"] or {}).get("variable")
        is_late = entry.name in (*rates, *self._saved["unset"]) or entry.type.dtype == "uint8"
        is_needed = entry.role is not Role.UNSHARED and not is_late
        return is_needed and has_value(self._job.scopes[0], entry.name)

    def load_shards(self, ranks: Together) -> None:
        if self._job.shards.types:
            with self._shards.failing_the_job():
                ranks.each(self._shards.apply)

    def apply(self) -> dict[str, Any]:
        job = self._job
        if missing := sorted(job.model.keys() - self._saved["model"].keys()):
            warnings.warn(
                f"paddle-collective: {self._stored.manifest} has no `{missing[0]}`, which the "
                "program gained after transpile(). All such variables keep their present values.",
                RuntimeWarning,
                stacklevel=4,
            )
        saved, now = self._schedulers
        if saved != now:
            warnings.warn(
                f"paddle-collective: the checkpoint's scheduler is {saved} and the program's is "
                f"{now}, so none is restored.",
                RuntimeWarning,
                stacklevel=4,
            )
        elif saved:
            restore_scheduler(self._main, self._saved["scheduler"])
        for scope, place, variables in zip(job.scopes, job.places, self._variables, strict=True):
            for name, values in variables.items():
                scope.var(name).get_tensor().set(values, place)
        for handle, sums in zip(job.handles, self._sums, strict=False):
            resume(handle, self._steps, sums)
        if self._generator is not None:
            restore_generator(self._generator)
        job.accept_changes()
        label = folders.label(self._stored.manifest.parent.resolve(), self._stored.checksum)
        job.checkpoints[:] = dict.fromkeys([*job.checkpoints, *self._saved["earlier"], label])
        return dict(self._saved["extra"])
