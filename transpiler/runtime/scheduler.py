"""The state of a program's learning-rate scheduler, which lives in Python.

`state_dict()` leaves out some of it even for Paddle's classes, and all that a subclass adds. So
every attribute that has changed since `transpile()` counts too. The others are settings, which a
later job may choose anew.
"""

import copy
import json
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from paddle.optimizer.lr import LRScheduler

from ..errors import CheckpointError
from ..ir import Program
from ..ir.executor import notes_on

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "dict": dict}


class _Start(NamedTuple):
    """Each attribute at `transpile()`, by its path."""

    scheduler: LRScheduler
    marks: dict[str, object]
    plain: dict[str, Any]  # encoded


def note_scheduler(main: Program) -> None:
    if (scheduler := getattr(main, "lr_scheduler", None)) is not None:
        start = notes_on(main)["scheduler"] = _Start(scheduler, {}, {})
        for path, owner, name in _attributes(scheduler):
            start.marks[path] = _mark(vars(owner)[name])
            with suppress(TypeError):
                start.plain[path] = _encode(vars(owner)[name])


def rate_name(main: Program) -> str | None:
    """The variable that the executor fills from the scheduler."""
    scheduler = getattr(main, "lr_scheduler", None)
    return None if scheduler is None else getattr(main, "lr_name", None) or scheduler._var_name


def scheduler_state(main: Program) -> dict[str, Any] | None:
    """As JSON values."""
    if (scheduler := getattr(main, "lr_scheduler", None)) is None:
        return None
    kind, start, changed = type(scheduler).__name__, _start_of(main), {}
    for path, owner, name in _attributes(scheduler):
        value = vars(owner)[name]
        if start.marks.get(path) == _mark(value) and not isinstance(value, Iterator):
            continue
        try:
            changed[path] = _encode(value)
        except TypeError as error:
            if start.marks and type(owner).state_dict.__module__.startswith("paddle."):
                raise CheckpointError(
                    f"the scheduler {kind} has state in `{path}` that cannot be carried over: "
                    f"{error}. Give its class a state_dict() and a set_state_dict() that cover "
                    "it with JSON values."
                ) from None
    try:
        state = json.loads(json.dumps(scheduler.state_dict(), default=lambda each: each.tolist()))
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"the state_dict() of the scheduler {kind} must hold only JSON values: {error}."
        ) from None
    return {"class": kind, "state": state, "also": changed, "variable": rate_name(main)}


def can_restore(main: Program, saved: dict[str, Any]) -> bool:
    """Whether a scheduler of the same class takes this state, and can go on from it."""
    try:
        also = {path: _decode(each) for path, each in saved["also"].items()}
    except (LookupError, OverflowError, TypeError, ValueError):
        return False
    owners = dict(_schedulers(main.lr_scheduler))
    return (
        _fits(saved["state"], main.lr_scheduler.state_dict())
        and all(_owner_of(path) in owners for path in also)
        and all(_is_number(value) for path, value in also.items() if _must_be_number(path))
    )


def restore_scheduler(main: Program, saved: dict[str, Any]) -> None:
    owners = dict(_schedulers(main.lr_scheduler))

    def assign(values: dict[str, Any]) -> None:
        for path, value in values.items():
            vars(owners[_owner_of(path)])[path.rpartition(".")[2]] = _decode(value)

    assign(_start_of(main).plain)
    main.lr_scheduler.set_state_dict(copy.deepcopy(saved["state"]))
    assign(saved["also"])


def _start_of(main: Program) -> _Start:
    start: _Start | None = notes_on(main).get("scheduler")
    is_same = start is not None and start.scheduler is main.lr_scheduler
    return start if start and is_same else _Start(main.lr_scheduler, {}, {})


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
        for name, value in vars(scheduler).items():
            for index, inner in _inner(value).items():
                yield from _schedulers(inner, f"{path}{name}{index}.", (*outer, scheduler))


def _attributes(scheduler: LRScheduler) -> Iterator[tuple[str, LRScheduler, str]]:
    for path, owner in _schedulers(scheduler):
        # The optimizer writes `_var_name`.
        names = (name for name, value in vars(owner).items() if not _inner(value))
        yield from ((path + name, owner, name) for name in names if name != "_var_name")


def _owner_of(path: str) -> str:
    return "".join(path.rpartition(".")[:2])


def _mark(value: object) -> object:
    """It changes with the value, as far as that can be seen."""
    with suppress(TypeError):
        return repr(_encode(value))
    try:
        return pickle.dumps(value)
    except Exception:  # a lambda, a lock, a program: each fails in its own way
        return id(value)


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return ["array" if kind is np.ndarray else "scalar", value.tolist(), value.dtype.name]
    if kind is deque:
        return ["deque", list(map(_encode, value)), value.maxlen]
    if kind in _COLLECTIONS.values():
        items = list(map(_encode, value.items() if kind is dict else value))
        return [kind.__name__, sorted(items, key=repr) if kind is set else items]
    raise TypeError(f"it holds a {kind.__name__}")


def _decode(value: Any) -> Any:
    match value:
        case ["array", values, str(dtype)]:
            return np.array(values, dtype)
        case ["scalar", number, str(dtype)]:
            return np.array(number, dtype)[()]
        case ["deque", list(items), limit]:
            return deque(map(_decode, items), limit)
        case [str(kind), list(items)]:
            return _COLLECTIONS[kind](map(_decode, items))
        case list() | dict():
            raise ValueError(value)
    return value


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
