"""Finds the Python state that a function can read: globals, closures, attributes and entries.

Of an object it takes the attributes whose names some code on the way mentions. Of a Layer, it can
be told exactly which were read.
"""

import ctypes
import dis
import functools
import io
import random
import sys
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from multiprocessing.sharedctypes import Synchronized
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import paddle
import xxhash

from ..errors import TranspileError
from ..ir.tracing import is_from_paddle, is_library

ABSENT = object()
MAX_VALUES = 1_000_000

PLAIN = (bool, int, float, complex, str, bytes, np.generic)
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState
# A Layer keeps these for its whole life, so only what is in them can change.
_TABLES = ("_parameters", "_sub_layers", "_buffers", "_forward_pre_hooks", "_forward_post_hooks")
_UNWATCHED = {*_TABLES, "_built", "_forward_pre_hooks_with_kwargs_flag"}


class Entry(NamedTuple):
    """Of a dict, which may hold an object's attributes or a module's globals."""

    holder: dict[Any, Any]
    key: Any
    name: str
    layer: Any = None  # whose attribute it is


class Probe(NamedTuple):
    """Any other state, as a tuple."""

    read: Callable[[], tuple[Any, ...]]
    write: Callable[[tuple[Any, ...]], None] | None
    name: str


class Table(NamedTuple):
    """A dict, which may gain keys."""

    holder: dict[Any, Any]
    counts: Callable[[Any], bool]  # says whether a new key does
    name: str
    layer: Any = None


class LayerUse:
    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.read: set[str] = set()
        self.overwritten: set[str] = set()  # before they were read


class Reach:
    """`uses` is by the id of a Layer. Without it, all of a Layer's own attributes count.

    `looked_up` has more names that count, by the id of their owner.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        uses: Mapping[int, LayerUse] | None,
        looked_up: Mapping[int, set[str]] | None = None,
    ) -> None:
        self._looked_up = looked_up or {}
        self.iterators: list[str] = []
        self.entries: dict[tuple[int, Any], Entry] = {}
        self.probes: list[Probe] = []
        self.tables: list[Table] = []
        self.generators: list[tuple[str, Any]] = []
        self.layers: list[Any] = []
        self.tensors: dict[int, str] = {}  # their names, by id
        self.holders: Counter[int] = Counter()  # of each tensor
        self.rebindable: set[str] = set()  # the names of globals and closures
        self.mentioned = {
            "forward",
            "__call__",
            "__getattr__",
            "__getitem__",
            "__iter__",
            "__len__",
        }
        self._uses, self._size = uses, 0
        self._code: list[CodeType] = []
        self._seen: dict[int, object] = {}
        self._objects: list[tuple[Any, str, set[str]]] = []  # with the names that were followed
        self._pending = deque((value, name) for name, value in roots.items())
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for owner, name, followed in self._objects:
                self._follow_attributes(owner, name, followed)

    def line_with(self, name: str) -> tuple[str, int] | None:
        """Where a name such as `model.count` is written, or else used."""
        parts = name.replace("[", ".").split(".")
        last = next((each for each in reversed(parts) if each in self.mentioned), None)
        found = [
            (not each.opname.startswith("STORE"), number, code.co_filename, line)
            for number, code in enumerate(self._code)
            for line, each in _instructions(code)
            if each.argval == last and isinstance(each.argval, str)
        ]
        return min(found)[2:] if found else None

    def _visit(self, value: Any, name: str) -> None:
        if value is None or value is ABSENT or isinstance(value, PLAIN):
            return
        if isinstance(value, paddle.Tensor):
            self.tensors.setdefault(id(value), name)
            self.holders[id(value)] += 1
            return
        if isinstance(value, tuple):
            return self._follow_items(value, name)
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.iterators.append(name)
        if isinstance(value, _GENERATORS):
            self.generators.append((name, value))
        elif isinstance(value, np.ndarray):
            self.probes.append(Probe(lambda: (value.shape, _digest(value)), None, name))
        elif isinstance(value, Synchronized | ctypes._SimpleCData):
            self.probes.append(Probe(functools.partial(_attribute, value, "value"), None, name))
        elif isinstance(value, list | deque | set):
            self.probes.append(Probe(lambda: tuple(value), functools.partial(_refill, value), name))
            self._follow_items(value, name)
        elif isinstance(value, dict):
            self._count(value, name)
            self._add_table(Table(value, lambda key: True, name))
        elif isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, MethodType):
            self._pending += (value.__func__, name), (value.__self__, "self")
        elif isinstance(value, functools.partial):
            self._pending += ((each, name) for each in (value.func, value.args, value.keywords))
        elif isinstance(value, property):
            self._pending.append((value.fget, name))
        elif isinstance(value, staticmethod | classmethod | functools.cached_property):
            self._pending.append((getattr(value, "__func__", None) or value.func, name))  # type: ignore[union-attr]
        elif isinstance(value, paddle.jit.dy2static.program_translator.StaticFunction):
            self._pending.append((value.dygraph_function, name))
        elif isinstance(value, paddle.nn.Layer):
            self._follow_layer(value, name)
        elif _owner(value) is not None:
            self._pending.append((_owner(value), name))
        elif not (isinstance(value, ModuleType) and is_library(value.__name__)):
            self._follow_object(value, name)

    def _count(self, values: Collection[Any], name: str) -> None:
        self._size += len(values)
        if self._size > MAX_VALUES:
            raise TranspileError(
                f"loss_fn can reach `{name}`, and so more than {MAX_VALUES:,} Python values, which "
                "every step would have to compare. Look data up outside loss_fn, and pass tensors."
            )

    def _follow_items(self, values: Collection[Any], name: str) -> None:
        self._count(values, name)
        self._pending += (
            (each, f"{name}[{at}]") for at, each in enumerate(values) if not isinstance(each, PLAIN)
        )

    def _add(self, entry: Entry, is_followed: bool = True) -> None:
        if self.entries.setdefault((id(entry.holder), entry.key), entry) is entry and is_followed:
            self._pending.append((entry.holder.get(entry.key), entry.name))

    def _add_table(self, table: Table) -> None:
        self.tables.append(table)
        for key in filter(table.counts, list(table.holder)):
            self._add(entry_in(table, key))

    def _follow_function(self, function: FunctionType) -> None:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_library(module):  # a decorator's, around a function of the user's
                self._pending += ((each, name) for each in _contents(cell) if callable(each))
            elif self._seen.setdefault(id(cell), marker := (cell,)) is marker:
                read, write = functools.partial(_contents, cell), functools.partial(_fill, cell)
                self.probes.append(Probe(read, write, name))
                self._pending += ((each, name) for each in read())
                self.rebindable.add(name)
        if is_library(module):
            self.mentioned.update(code.co_names if is_from_paddle(module) else ())
            return
        self._code.append(code)
        for _, each in _instructions(code):
            if each.opname.endswith("_GLOBAL"):
                self._add(Entry(function.__globals__, each.argval, each.argval))
                self.rebindable.add(each.argval)
            elif each.opname == "IMPORT_NAME":
                self._pending.append((sys.modules.get(each.argval), each.argval))
            if isinstance(each.argval, str) and "FAST" not in each.opname:
                self.mentioned.add(each.argval)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._pending += ((each, f"a default of {function.__name__}") for each in defaults)

    def _follow_layer(self, layer: Any, name: str) -> None:
        self.layers.append(layer)
        own, use = vars(layer), (self._uses or {}).get(id(layer)) or LayerUse(layer)
        for table in _TABLES:
            self._add_table(Table(own[table], lambda key: key not in use.overwritten, name, layer))
        if self._uses is None:
            self.tables.append(table_ := Table(own, lambda key: key not in _UNWATCHED, name, layer))
            for key in own.keys() - _UNWATCHED:
                self._add(entry_in(table_, key), is_followed=False)
        else:
            # With those that it lacks: one that is set later would hide the class's, or a default.
            for key in use.read - _UNWATCHED:
                if not (key.startswith("__") or key in own["_parameters"]):
                    self._add(Entry(own, key, f"{name}.{key}", layer))
            self.mentioned |= {key for key in use.read if not hasattr(paddle.nn.Layer, key)}
        self._objects.append((layer, name, set()))

    def _follow_object(self, value: Any, name: str) -> None:
        if isinstance(attributes := _attributes(value), dict):
            self.tables.append(Table(attributes, self.mentioned.__contains__, name, value))
        self._objects.append((value, name, set()))

    def _follow_attributes(self, owner: Any, name: str, followed: set[str]) -> None:
        is_layer, own = isinstance(owner, paddle.nn.Layer), _attributes(owner)
        more = self._looked_up.get(id(owner))
        names = self.mentioned | more if more else self.mentioned
        for key in names.intersection(own) - followed if isinstance(own, dict) else ():
            followed.add(key)
            if not is_layer:
                self._add(Entry(own, key, f"{name}.{key}"))
            elif self._uses is None and key not in _UNWATCHED:
                self._pending.append((own[key], f"{name}.{key}"))
        for kind in owner.__mro__ if isinstance(owner, type) else type(owner).__mro__:
            module = getattr(kind, "__module__", "builtins")  # a PyLayer's base has none
            if is_library(module) and (is_layer or not is_from_paddle(module)):
                continue
            for key in names.intersection(vars(kind)):
                if (mark := f"{kind.__qualname__}.{key}") not in followed:
                    followed.add(mark)
                    self._follow_member(owner, kind, key, f"{name}.{key}")

    def _follow_member(self, owner: Any, kind: type, key: str, name: str) -> None:
        member = vars(kind)[key]
        if isinstance(member, MemberDescriptorType):
            holder = owner
        elif hasattr(member, "__get__") or key.startswith("__"):
            return self._pending.append((member, name))
        else:
            holder = kind
        read = functools.partial(_attribute, holder, key)
        self.probes.append(Probe(read, lambda values: setattr(holder, key, *values), name))
        self._pending += ((each, name) for each in read())


def entry_in(table: Table, key: Any) -> Entry:
    name = f"{table.name}[{key!r}]" if table.layer is None else f"{table.name}.{key}"
    return Entry(
        table.holder, key, name, table.layer if isinstance(table.layer, paddle.nn.Layer) else None
    )


def _owner(value: Any) -> Any:
    """Of a method that is written in C, such as `random.random`."""
    return getattr(value, "__self__", None) if type(value).__name__.endswith("method") else None


def _attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _attribute(holder: Any, key: str) -> tuple[Any]:
    return (getattr(holder, key, ABSENT),)


@functools.cache
def _instructions(code: CodeType) -> list[tuple[int, dis.Instruction]]:
    """With their lines, and with those of the functions inside."""
    starts, line, found = dict(dis.findlinestarts(code)), code.co_firstlineno, []
    for each in dis.get_instructions(code):
        found.append((line := starts.get(each.offset) or line, each))
        found += _instructions(each.argval) if isinstance(each.argval, CodeType) else ()
    return found


def _contents(cell: Any) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _fill(cell: Any, values: Iterable[Any]) -> None:
    for each in values:
        cell.cell_contents = each


def _refill(collection: Any, values: Iterable[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(values)


def _digest(array: Any) -> int:
    is_plain = array.flags.c_contiguous and array.dtype.kind in "biufc"
    return xxhash.xxh3_64_intdigest(array if is_plain else array.tobytes())
