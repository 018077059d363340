"""Remembers Python state, to tell what has changed in it since."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import paddle

from .reach import ABSENT, PLAIN, Entry, Reach, entry_in


class Change(NamedTuple):
    name: str
    value: Any  # the new one
    write: Callable[[Any], None] | None  # as the script itself would
    undo: Callable[[], object]
    entry: Entry | None = None


class Watch:
    def __init__(self, reach: Reach) -> None:
        self.reach, self._entries = reach, list(reach.entries.values())
        self._holders = [each.holder for each in self._entries]
        self._keys = [each.key for each in self._entries]
        self._values = list(self._read())
        self._tables = [each.holder for each in reach.tables]
        self._sizes, self._known = list(map(len, self._tables)), list(map(set, self._tables))
        self._probed = [each.read() for each in reach.probes]

    def _read(self) -> Iterator[Any]:
        return map(dict.get, self._holders, self._keys, itertools.repeat(ABSENT))

    def _differences(self) -> Iterator[tuple[Any, Change]]:
        """By identity, each with the old value. This runs in every step, and seldom finds any."""
        differs = map(operator.is_not, self._read(), self._values)
        for entry, old in itertools.compress(
            zip(self._entries, self._values, strict=True), differs
        ):
            yield old, _change_of(entry, old)
        if list(map(len, self._tables)) != self._sizes:
            for table, known, size in zip(self.reach.tables, self._known, self._sizes, strict=True):
                gained = table.holder.keys() - known if len(table.holder) != size else ()
                for key in filter(table.counts, gained):
                    yield ABSENT, _change_of(entry_in(table, key), ABSENT)
        for (read, write, name), old in zip(self.reach.probes, self._probed, strict=True):
            new = read()
            if len(new) != len(old) or any(map(operator.is_not, new, old)):
                yield old, Change(name, new, write, functools.partial(write or len, old))

    def take_back(self) -> list[Change]:
        """Undo all changes, and return them."""
        changes = [each for old, each in self._differences() if not _is_same(old, each.value, None)]
        for each in changes:
            each.undo()
        return changes

    def compare(
        self, fed: Collection[int], fixed: Collection[int], written: Collection[str]
    ) -> str | dict[int, Any]:
        """The name of what has changed; or else the tensors that now stand in the place of some.

        `fed` and `fixed` have the ids of those that the program is given, or keeps in its scope.
        `written` names the places that the step sets by itself.
        """
        successors = {}
        for old, change in self._differences():
            pairs: list[tuple[Any, Any]] = []
            if not _is_same(old, change.value, pairs):
                return change.name
            for first, now in pairs:
                if id(first) in fed and self.reach.holders[id(first)] == 1:
                    successors[id(first)] = now
                elif id(first) in fed or id(first) in fixed:
                    return change.name
                elif change.name not in written and first.shape != now.shape:
                    return change.name  # Python may have read its sizes
        return successors


def _is_same(old: Any, new: Any, pairs: list[tuple[Any, Any]] | None) -> bool:
    """With `pairs`, a tensor may have become another, and is then added to those."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, paddle.Tensor) and pairs is not None:
        pairs.append((old, new))
        return True
    if isinstance(old, tuple) or (isinstance(old, list) and pairs is not None):
        return len(old) == len(new) and all(map(_is_same, old, new, itertools.repeat(pairs)))
    return isinstance(old, PLAIN) and repr(old) == repr(new)


def _change_of(entry: Entry, old: Any) -> Change:
    def put(value: Any) -> None:
        if value is ABSENT:
            entry.holder.pop(entry.key, None)
        else:
            entry.holder[entry.key] = value

    def write(value: Any) -> None:
        # A Layer keeps a tensor as a buffer.
        if entry.layer is not None and isinstance(value, paddle.Tensor):
            setattr(entry.layer, entry.key, value)
        else:
            put(value)

    return Change(entry.name, entry.holder.get(entry.key, ABSENT), write, lambda: put(old), entry)
