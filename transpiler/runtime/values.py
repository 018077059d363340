"""Python's numbers, collections and small arrays as JSON values, which keep their types."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

ABSENT = ...  # the value of an attribute that is deleted, or not yet made
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, dict, Counter, OrderedDict)}
_FACTORIES = _COLLECTIONS | {kind.__name__: kind for kind in (bool, int, float, str)}


def encode(value: Any, first: Any = None) -> Any:
    """A defaultdict may keep any factory that the attribute had at first."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return ["array" if kind is np.ndarray else "scalar", value.tolist(), value.dtype.name]
    if kind is deque:
        return ["deque", list(map(encode, value)), value.maxlen]
    if value is ABSENT:
        return ["absent"]
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return ["defaultdict", encode(dict(value)), value.default_factory.__name__]
    if kind is type(first) is defaultdict and value.default_factory is first.default_factory:
        return ["defaultdict", encode(dict(value)), None]
    if kind in _COLLECTIONS.values():
        items = list(map(encode, value.items() if isinstance(value, dict) else value))
        return [kind.__name__, sorted(items, key=repr) if kind is set else items]
    raise TypeError(f"it holds a {kind.__name__}")


def decode(value: Any, first: Any = None) -> Any:
    match value:
        case ["array", values, str(dtype)]:
            return np.array(values, dtype)
        case ["scalar", number, str(dtype)]:
            return np.array(number, dtype)[()]
        case ["deque", list(items), limit]:
            return deque(map(decode, items), limit)
        case ["absent"]:
            return ABSENT
        case ["defaultdict", items, name]:
            return defaultdict(_FACTORIES[name] if name else first.default_factory, decode(items))
        case ["Counter", list(items)]:
            return Counter(dict(map(decode, items)))
        case [str(kind), list(items)]:
            return _COLLECTIONS[kind](map(decode, items))
        case list() | dict():
            raise ValueError(value)
    return value
