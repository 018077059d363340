"""The arguments of one call of a step, as tensors and the form around them."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle

from ..errors import TranspileError
from .reach import PLAIN

Shape = tuple[int, ...]


class Call:
    def __init__(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        self._given = arguments, named
        self.tensors: list[Any] = []  # or their InputSpecs
        self.objects: list[Any] = []  # what is neither a tensor nor a plain value
        self.form = self._form_of(arguments), named and self._form_of(named)

    @classmethod
    def from_spec(cls, input_spec: Any) -> "Call":
        return cls(tuple(input_spec) if isinstance(input_spec, list | tuple) else (input_spec,), {})

    @property
    def is_empty(self) -> bool:
        return any(0 in each.shape for each in self.tensors)

    def _form_of(self, value: Any) -> Any:
        """Equal for arguments that one program may serve, if their sizes fit."""
        if isinstance(value, np.ndarray):
            value = paddle.to_tensor(value)
        if isinstance(value, paddle.Tensor | paddle.static.InputSpec):
            self.tensors.append(value)
            return value.dtype, len(value.shape)
        if isinstance(value, list | tuple):
            return type(value), [self._form_of(each) for each in value]
        if isinstance(value, dict):
            return [(key, self._form_of(each)) for key, each in value.items()]
        if value is None or isinstance(value, PLAIN):
            return repr(value)
        self.objects.append(value)
        return id(value)

    def apply(self, function: Callable[..., Any], tensors: Iterable[Any]) -> Any:
        """With those in the place of its own."""
        kinds, given = (np.ndarray, paddle.Tensor, paddle.static.InputSpec), iter(tensors)
        arguments, named = replaced(self._given, kinds, lambda _: next(given))
        return function(*arguments, **named)


def replaced(value: Any, kinds: Any, by: Callable[[Any], Any]) -> Any:
    """A copy of nested lists, tuples and dicts, in which each leaf of those kinds is replaced."""
    if isinstance(value, kinds):
        return by(value)
    if isinstance(value, list | tuple):
        items = [replaced(each, kinds, by) for each in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, dict):
        return {key: replaced(each, kinds, by) for key, each in value.items()}
    return value


def leaves(value: Any, kinds: Any) -> list[Any]:
    found: list[Any] = []
    replaced(value, kinds, found.append)
    return found


class Shapes:
    """A size stays fixed in the program, where Python can read it, until it is seen to vary."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], Shape] = {}

    def of(self, label: str, tensor: Any, has_rows: bool) -> Shape:
        sizes = [-1 if size is None else size for size in tensor.shape]
        which = label, len(sizes)
        if which not in self._known and has_rows and isinstance(tensor, paddle.Tensor) and sizes:
            sizes[0] = -1
        known = zip(self._known.get(which, sizes), sizes, strict=True)
        self._known[which] = tuple(old if old == new else -1 for old, new in known)
        return self._known[which]


def fits(shape: Shape, tensor: Any) -> bool:
    sizes = tensor.shape
    return len(sizes) == len(shape) and all(a in (b, -1) for a, b in zip(shape, sizes, strict=True))


def feed_of(names: Iterable[str], tensors: Iterable[Any]) -> dict[str, Any]:
    """It shares their memory."""
    feed = {}
    for name, tensor in zip(names, tensors, strict=True):
        if not isinstance(tensor, paddle.Tensor) or not tensor.is_dense():
            raise TranspileError(
                f"a step takes dense tensors or NumPy arrays, not this {type(tensor).__name__}."
            )
        whole = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
        feed[name] = paddle.base.core.DenseTensor()  # what get_tensor() gives keeps nothing alive
        feed[name]._share_data_with(whole.get_tensor())
    return feed
