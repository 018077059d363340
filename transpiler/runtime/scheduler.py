"""The state of a program's learning-rate scheduler, which lives in Python.

`state_dict()` leaves out some of it even for Paddle's classes, and all that a subclass adds. So
every attribute that has changed since `transpile()` counts too. The others are settings, which a
later job may choose anew.
"""

import copy
import io
import json
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MemberDescriptorType
from typing import Any

import numpy as np
from paddle.optimizer.lr import LRScheduler

from ..errors import CheckpointError
from ..ir import Program
from ..ir.executor import notes_on
from .values import ABSENT, decode, encode

_MODEL = ("paddle.base.", "paddle.nn.", "paddle.optimizer.")  # no part of a scheduler's state


class _Start:
    """A scheduler as it was at `transpile()`."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler, self.owners = scheduler, dict(_schedulers(scheduler))
        self.opaque: dict[int, object] = {}  # by id: what a copy has in its place
        self.marks = self.marks_of(scheduler, is_first=True)
        own = {id(each): each for each in self.owners.values()}
        for value in _attributes(scheduler).values():
            try:
                copy.deepcopy(value, self.opaque | own)
            except Exception:  # each class fails in its own way
                self.opaque[id(value)] = value
        self.copy = copy.deepcopy(scheduler, dict(self.opaque))
        self.values = _attributes(self.copy)

    def changes(self, scheduler: LRScheduler, marks: dict[str, object]) -> dict[str, Any]:
        """The attributes that no longer have these marks."""
        values, now = _attributes(scheduler), self.marks_of(scheduler)
        paths = (path for path in now | marks if now.get(path) != marks.get(path))
        return {path: values.get(path, ABSENT) for path in paths}

    def load(self, scheduler: LRScheduler, saved: dict[str, Any]) -> None:
        scheduler.set_state_dict(copy.deepcopy(saved["state"]))
        _assign(scheduler, self.decoded(saved))

    def decoded(self, saved: dict[str, Any]) -> dict[str, Any]:
        return {path: decode(each, self.values.get(path)) for path, each in saved["also"].items()}

    def covers(self, saved: dict[str, Any], path: str, value: object) -> bool:
        """Whether a new job would get this attribute back."""
        with suppress(Exception):  # of the user's set_state_dict()
            self.load(trial := copy.deepcopy(self.copy, dict(self.opaque)), saved)
            is_shared = _attributes(trial)[path] is value and not isinstance(value, FunctionType)
            return not is_shared and path not in self.changes(self.scheduler, self.marks_of(trial))
        return False

    def marks_of(self, scheduler: LRScheduler, is_first: bool = False) -> dict[str, object]:
        """For each attribute, what changes with its value and is equal for a copy."""
        places: dict[int, list[object]] = {}
        for path, each in _schedulers(scheduler):
            places.setdefault(id(each), [type(each)]).append(path)

        def mark(value: Any, seen: dict[int, tuple[int, object]]) -> object:
            kind = type(value)
            if kind in (list, tuple, set):  # JSON makes a list of a tuple
                items = [mark(each, seen) for each in value]
                return sorted(items, key=repr) if kind is set else items
            if isinstance(value, float):
                return value.hex()
            if value is None or kind in (bool, int, str, bytes) or issubclass(kind, type):
                return kind, value
            if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
                return value.dtype.str, value.shape, value.tobytes()
            if id(value) in places or id(value) in seen:
                return places.get(id(value)) or seen[id(value)][0]
            seen[id(value)] = len(seen), value
            if isinstance(value, Iterator) and not _is_output(value):
                if is_first:  # it may move unseen, so set_state_dict() has to make another
                    self.opaque[id(value)] = None
                return object() if is_first else Iterator
            if isinstance(value, np.random.BitGenerator):  # whatever its seed was
                return mark(value.state, seen)
            if isinstance(value, LRScheduler) or not kind.__module__.startswith(_MODEL):
                with suppress(Exception):  # a function, a lock: each fails in its own way
                    parts = value.__reduce_ex__(4)
                    if isinstance(parts, str):  # a global's name
                        return parts
                    return mark([*parts[:3], *(list(each or ()) for each in parts[3:5])], seen)
            if is_first:
                self.opaque[id(value)] = value
            return id(value) if id(value) in self.opaque else getattr(value, "__code__", kind)

        return {path: mark(value, {}) for path, value in _attributes(scheduler).items()}


def note_scheduler(main: Program) -> None:
    if (scheduler := getattr(main, "lr_scheduler", None)) is not None:
        notes_on(main)["scheduler"] = _Start(scheduler)


def start_of(rate: object) -> object:
    """Of a dygraph optimizer's learning rate, for `give_scheduler`."""
    return _Start(rate) if isinstance(rate, LRScheduler) else None


def give_scheduler(main: Program, rate: object, variable: str, start: object) -> None:
    main.lr_scheduler = rate if isinstance(rate, LRScheduler) else None
    main.lr_name, notes_on(main)["scheduler"] = variable, start


def rate_name(main: Program) -> str | None:
    """The variable that the executor fills from the scheduler."""
    scheduler = getattr(main, "lr_scheduler", None)
    return None if scheduler is None else getattr(main, "lr_name", None) or scheduler._var_name


def scheduler_state(main: Program) -> dict[str, Any] | None:
    """As JSON values."""
    if (scheduler := getattr(main, "lr_scheduler", None)) is None:
        return None
    kind, start = type(scheduler).__name__, _start_of(main)
    try:
        state = json.loads(json.dumps(scheduler.state_dict(), default=lambda each: each.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"the state_dict() of the scheduler {kind} must hold only JSON values: {error}."
        ) from None
    saved = {"class": kind, "state": state, "also": {}, "variable": rate_name(main)}
    left_out = []
    for path, value in start.changes(scheduler, start.marks).items():
        try:
            saved["also"][path] = encode(value, start.values.get(path))
        except TypeError as error:
            left_out.append((path, value, error))
    for path, value, reason in left_out:
        if not start.covers(saved, path, value):
            raise CheckpointError(
                f"the scheduler {kind} has state in `{path}` that cannot be carried over: "
                f"{reason}. Give its class a state_dict() and a set_state_dict() that cover "
                "it with JSON values."
            )
    return saved


def can_restore(main: Program, saved: dict[str, Any]) -> bool:
    """Whether a scheduler of the same class takes this state, and can go on from it."""
    try:
        also = _start_of(main).decoded(saved)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        return False
    owners = dict(_schedulers(main.lr_scheduler))
    return (
        _fits(saved["state"], main.lr_scheduler.state_dict())
        and all(_owner_of(path) in owners for path in also)
        and all(_is_number(value) for path, value in also.items() if _must_be_number(path))
    )


def restore_scheduler(main: Program, saved: dict[str, Any]) -> None:
    scheduler, start, plain = main.lr_scheduler, _start_of(main), {}
    changed = start.changes(scheduler, start.marks)
    for path in changed:
        with suppress(TypeError):
            first = start.values.get(path, ABSENT)
            plain[path] = decode(encode(first, first), first)
    _assign(scheduler, plain)
    start.load(scheduler, saved)
    if plain.keys() == changed.keys():
        return
    # An object may have changed only after the save. It becomes what a new job would have.
    trial = copy.deepcopy(start.copy, dict(start.opaque))
    own = {id(each): start.owners[path] for path, each in _schedulers(trial)}
    kept = list(_schedulers(trial))  # so that their ids stay theirs
    start.load(trial, saved)
    values = _attributes(trial)
    for _ in kept:  # putting back a held scheduler changes what the paths through it mean
        stale = {
            path: values.get(path, ABSENT)
            for path, value in start.changes(scheduler, start.marks_of(trial)).items()
            if not isinstance(value, Iterator)
        }
        _assign(scheduler, copy.deepcopy(stale, start.opaque | own))


def _start_of(main: Program) -> _Start:
    start: _Start | None = notes_on(main).get("scheduler")
    if start is None or start.scheduler is not main.lr_scheduler:
        start = _Start(main.lr_scheduler)
        start.marks = {}  # what has changed is unknown, so all counts
    return start


def _inner(value: object) -> dict[str, LRScheduler]:
    """Those that an attribute holds, as a warm-up or a sequence does."""
    if isinstance(value, LRScheduler):
        return {"": value}
    items: Any = enumerate(value) if isinstance(value, list | tuple) else ()
    items = value.items() if isinstance(value, dict) else items
    return {f"[{key}]": each for key, each in items if isinstance(each, LRScheduler)}


def _schedulers(
    scheduler: LRScheduler, path: str = "", outer: tuple[LRScheduler, ...] = ()
) -> Iterator[tuple[str, LRScheduler]]:
    if all(scheduler is not each for each in outer):
        yield path, scheduler
        for name, value in _fields(scheduler).items():
            for index, inner in _inner(value).items():
                yield from _schedulers(inner, f"{path}{name}{index}.", (*outer, scheduler))


def _slots(owner: LRScheduler) -> list[str]:
    members = (member for kind in type(owner).__mro__ for member in vars(kind).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _fields(owner: LRScheduler) -> dict[str, Any]:
    slots = {name: getattr(owner, name) for name in _slots(owner) if hasattr(owner, name)}
    return {**vars(owner), **slots}


def _attributes(scheduler: LRScheduler) -> dict[str, Any]:
    return {
        path + name: value
        for path, owner in _schedulers(scheduler)
        for name, value in _fields(owner).items()
        if name != "_var_name"  # the optimizer writes it
    }


def _assign(scheduler: LRScheduler, values: dict[str, Any]) -> None:
    for path, owner in list(_schedulers(scheduler)):
        for name in (each.removeprefix(path) for each in values if _owner_of(each) == path):
            if (value := values[path + name]) is ABSENT:
                with suppress(AttributeError):
                    object.__delattr__(owner, name)
            elif name in _slots(owner):
                object.__setattr__(owner, name, value)
            else:
                vars(owner)[name] = value


def _owner_of(path: str) -> str:
    return "".join(path.rpartition(".")[:2])


def _is_output(value: object) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or value.writable())


def _must_be_number(path: str) -> bool:
    return path.rpartition(".")[2] in ("last_epoch", "last_lr", "T_cur", "T_i")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not (value >= 2**63 or value <= -(2**63))


def _fits(saved: object, now: dict[str, Any]) -> bool:
    if not isinstance(saved, dict) or not saved.keys() >= now.keys():
        return False
    inner = "LinearWarmup_LR"
    return all(_is_number(saved[key]) for key in now if _must_be_number(key)) and (
        inner not in now or _fits(saved[inner], now[inner])
    )
