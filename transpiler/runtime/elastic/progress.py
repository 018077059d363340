"""How far a member has come, in a form that it can go back to, or give to a newcomer."""

from collections import deque
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np
import paddle

from ...analysis.roles import Role
from ..job import Job
from ..scheduler import restore_scheduler, scheduler_state
from ..scopes import has_value
from ..values import decode, encode


@dataclass
class Progress:
    step: int
    runs: int  # of the main program
    rounds: int = 0  # the runs in which the replicas have met, since the job started
    is_fresh: bool = True  # there has been no run since then
    # Where replicas update alone, a failure finds them at different steps.
    apart_until: int = -1  # the last of those
    is_overdue: bool = False  # a round has been put off


class Script:
    """What a loop's body changes in Python."""

    def __init__(self, main: Any, state: dict[Any, Any] | None, optimizer: Any) -> None:
        """`optimizer` is a compiled step's."""
        self._main, self._state = main, {} if state is None else state
        self._optimizer = optimizer if getattr(main, "lr_scheduler", None) is None else None

    def save(self) -> list[Any]:
        """As JSON values."""
        try:
            state = encode(dict(self._state))
        except TypeError as error:
            raise TypeError(
                f"elastic()'s state must be a dict of JSON values, but {error}. Convert a tensor "
                "with float() or tolist()."
            ) from None
        return [state, scheduler_state(self._main), self._optimizer and self._optimizer.get_lr()]

    def restore(self, saved: list[Any]) -> None:
        state, scheduler, rate = saved
        _refilled(self._state, decode(state))
        if scheduler:
            restore_scheduler(self._main, scheduler)
        if self._optimizer:
            self._optimizer.set_lr(rate)


def _refilled(old: Any, new: Any) -> Any:
    """The script may hold the old collection, or one inside it, under a name of its own."""
    if isinstance(old, dict) and isinstance(new, dict):
        items = {key: _refilled(old.get(key), each) for key, each in new.items()}
        old.clear()
        for key, each in items.items():
            old[key] = each
    elif isinstance(old, list | deque) and type(old) is type(new):
        values = list(map(_refilled, chain(old, repeat(None)), new))
        old.clear()
        old.extend(values)
    elif isinstance(old, set) and isinstance(new, set):
        old.clear()
        old.update(new)
    elif isinstance(old, np.ndarray) and (old.shape, old.dtype) == (
        np.shape(new),
        getattr(new, "dtype", None),
    ):
        old[...] = new
    else:
        return new
    return old


class Mark:
    """The beginning of an update. Until that is made, its runs change only local tensors."""

    def __init__(self, job: Job, script: Script) -> None:
        self._scope, self._script = job.scopes[0], script
        # A script may set such a number, as a learning rate.
        numbers = (e for e in job.shared if e.role is Role.CONSTANT and e.type.elements == 1)
        self._names = [e.name for e in (*job.local, *numbers) if has_value(self._scope, e.name)]

    def set(self, progress: Progress) -> None:
        self.step, self.runs, self._saved = progress.step, progress.runs, self._script.save()
        self._values = [np.array(self._scope.find_var(name).get_tensor()) for name in self._names]

    def restore_tensors(self) -> None:
        for name, values in zip(self._names, self._values, strict=True):
            self._scope.find_var(name).get_tensor().set(values, paddle.CPUPlace())

    def restore_script(self) -> None:
        self._script.restore(self._saved)
