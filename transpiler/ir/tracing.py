"""Lets dygraph code add ops to a PIR program, by Paddle's own `to_static` machinery."""

import builtins
import functools
import importlib.util
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import numpy as np
import paddle
from paddle.base import framework
from paddle.base.libpaddle import pir

from .adapter import Program
from .in_place import InPlace, assign

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor"
_OPERATORS = [f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")]
_OPERATORS += ["__lt__", "__le__", "__gt__", "__ge__", "__getitem__", "__setitem__"]
_UNARY = ["__neg__", "__abs__", "__invert__", "__bool__", "__int__", "__float__"]


class Observer(Protocol):
    def declare(self, tensor: Any) -> Any:
        """The value that stands for a dygraph tensor. It is asked at each use."""

    def note_read(self, layer: Any, name: str) -> None: ...

    def note_write(self, layer: Any, name: str) -> None: ...

    def note_look_up(self, owner: Any, names: Iterable[str]) -> None:
        """By `getattr` or `vars`, so that the code need not have those names."""


def static_mode() -> AbstractContextManager[None]:
    """For this thread. Unlike `enable_static()`, it leaves dygraph's state as it is."""
    guard: AbstractContextManager[None] = framework._dygraph_guard(None)
    return guard


def is_from_paddle(module: str | None) -> bool:
    return (module or "").partition(".")[0] in ("paddle", "paddle_collective")


def is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return is_from_paddle(package) or package == "numpy" or package in sys.stdlib_module_names


@contextmanager
def at_top(program: Program) -> Iterator[None]:
    """Outside all control flow."""
    inside = pir.get_current_insertion_point()
    pir.set_insertion_point_to_block_end(program.global_block())
    try:
        yield
    finally:
        pir.set_insertion_point(inside)


def converted(function: Any) -> Any:
    """The same, but its `if`, `for` and `while` may depend on tensors."""
    if getattr(function, "__name__", None) == "<lambda>":
        return function
    if inspect.isfunction(function):
        with suppress(OSError):  # it has no source
            return paddle.jit.dy2static.convert_to_static(function)
        return function
    if isinstance(function, functools.partial):
        return functools.partial(converted(function.func), *function.args, **function.keywords)
    return paddle.jit.dy2static.Call(function)


def latest(value: Any) -> Any:
    """What stands for a value or a tensor by now: an op that works in place makes a new one."""
    return paddle.jit.dy2static.Ld(value)


def is_changed(value: Any) -> bool:
    """Whether an op writes to its memory."""
    places = {"pd_op.assign_out_": 1, "pd_op.set_value_": 0, "pd_op.set_value_with_tensor_": 0}
    writers = (op for op in value.all_used_ops() if op.name() in places)
    return any(op.operand_source(places[op.name()]).is_same(value) for op in writers)


@contextmanager
def tracing(main: Program, observer: Observer) -> Iterator[InPlace]:
    """In static mode, and under that program's guard."""
    is_recent = importlib.util.find_spec("paddle.jit.dy2static.parameter_recorder")
    package = "paddle.jit.dy2static" if is_recent else "paddle.jit.pir_dy2static"
    recorders = importlib.import_module(f"{package}.parameter_recorder")
    # A converted function has copies of its globals, which may have changed since.
    paddle.jit.dy2static.program_translator._FUNCTION_CACHE._converted_static_func_caches.clear()
    with ExitStack() as stack:
        stack.callback(recorders._global_inplace_map.pop, main)
        in_place = InPlace(main, recorders._global_inplace_map)
        stack.enter_context(in_place.following())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "In static graph mode|Tensor do not have")
        recorder = recorders._global_parameter_recorder
        value_of = lambda _, tensor: latest(observer.declare(tensor))  # noqa: E731
        stack.enter_context(mock.patch.object(recorder, "get", value_of))
        stack.enter_context(paddle.base.dygraph.base.to_static_mode_guard(True))
        stack.enter_context(
            paddle.pir.core.static_op_arg_cast_guard(paddle.pir.core._convert_into_value)
        )
        for kind, methods in (
            (paddle.nn.Layer, _layer_methods(observer)),
            (paddle.pir.Value, _value_methods()),
            (paddle.Tensor, _tensor_methods(observer)),
            (builtins, _built_ins(observer)),
        ):
            for name, method in methods.items():
                stack.enter_context(mock.patch.object(kind, name, method, create=True))
        yield in_place


def _built_ins(observer: Observer) -> dict[str, Any]:
    plain_getattr, plain_vars = getattr, vars

    def get_attribute(owner: Any, name: str, *default: Any) -> Any:
        observer.note_look_up(owner, (name,))
        return plain_getattr(owner, name, *default)

    def get_all(*owners: Any) -> Any:
        found = plain_vars(*owners) if owners else sys._getframe(1).f_locals
        if owners and not is_from_paddle(sys._getframe(1).f_globals.get("__name__")):
            observer.note_look_up(owners[0], found)
        return found

    return {"getattr": _as_it_is(get_attribute), "vars": _as_it_is(get_all)}


def _as_it_is(function: Any) -> Any:
    return paddle.jit.not_to_static(function)


def _layer_methods(observer: Observer) -> dict[str, Any]:
    call, store = paddle.nn.Layer._dygraph_call_func, paddle.nn.Layer.__setattr__

    def read(layer: Any, name: str) -> Any:
        observer.note_read(layer, name)
        return object.__getattribute__(layer, name)

    def write(layer: Any, name: str, value: Any) -> None:
        observer.note_write(layer, name)
        if isinstance(value, paddle.pir.Value) and not hasattr(type(layer), name):
            # Paddle would overwrite a buffer's memory, which the backward pass may still need.
            vars(layer)[name] = value
        else:
            store(layer, name, value)

    def run(layer: Any, *inputs: Any, **named: Any) -> Any:
        """Paddle converts only the Layers that converted code calls, and a lambda is none."""
        if paddle.in_dynamic_mode() or isinstance(layer.forward, functools.partial):
            return call(layer, *inputs, **named)
        own = vars(layer).get("forward")
        vars(layer)["forward"] = converted(layer.forward)
        try:
            return call(layer, *inputs, **named)
        finally:
            del vars(layer)["forward"]
            vars(layer).update({"forward": own} if own else {})

    return {"__getattribute__": read, "__setattr__": write, "_dygraph_call_func": run}


def _value_methods() -> dict[str, Any]:
    """Where a value would otherwise act unlike a tensor."""
    item = paddle.pir.Value.item

    def attribute(value: Any, name: str) -> Any:
        module = sys._getframe(1).f_globals.get("__name__")
        if name == "shape" and not is_from_paddle(module):
            return paddle.jit.dy2static.Shape(value)
        # isinstance() asks for this, where the type does not fit.
        if name == "__class__" and not is_library(module):
            return paddle.Tensor
        return object.__getattribute__(value, name)

    def set_value(value: Any, new: Any) -> None:
        assign(latest(new), value)

    def taking_tensors(name: str) -> Callable[..., Any]:
        plain = getattr(paddle.pir.Value, name)
        return lambda value, *others: plain(value, *map(latest, others))

    operators = (name for name in (*_OPERATORS, "__eq__") if hasattr(paddle.pir.Value, name))
    return {name: taking_tensors(name) for name in operators} | {
        "item": lambda value, *place: item(value, *place).detach(),
        "set_value": _as_it_is(set_value),
        "__getattribute__": attribute,
    }


def _tensor_methods(observer: Observer) -> dict[str, Any]:
    """Code that is not converted would compute with a tensor at once, and so only once."""

    def deferring(name: str) -> Callable[..., Any]:
        eager = getattr(paddle.Tensor, name)

        def method(tensor: Any, *arguments: Any, **named: Any) -> Any:
            if paddle.in_dynamic_mode():  # another thread's
                return eager(tensor, *arguments, **named)
            return getattr(latest(observer.declare(tensor)), name)(*arguments, **named)

        return method

    names = [name for name in dir(paddle.pir.Value) if not name.startswith(("_", "is_"))]
    return {
        name: deferring(name)
        for name in (*names, *_OPERATORS, *_UNARY)
        if all(callable(getattr(kind, name, None)) for kind in (paddle.Tensor, paddle.pir.Value))
    }


def users_line(frames: traceback.StackSummary) -> tuple[str, int] | None:
    """The innermost outside Paddle and NumPy, as it stands in the source and not as converted."""
    origins = paddle.jit.dy2static.origin_info.global_origin_info_map
    converted_in = paddle.jit.dy2static.utils.get_temp_dir()
    libraries = *paddle.__path__, *np.__path__, converted_in, Path(__file__).parents[2]
    for frame in reversed(frames):
        file, line = frame.filename, frame.lineno or 0
        if origin := origins.get((file, line)):
            file, line = origin.location.filepath, origin.location.lineno
        if not any(map(Path(file).is_relative_to, libraries)):
            return file, line
    return None


def parameter(name: str, tensor: Any, is_trained: bool) -> Any:
    """A variable of the scope, with what an optimizer reads from a parameter."""
    options = ("optimize_attr", "regularizer", "need_clip")
    value = paddle.pir.core.create_parameter(
        tensor.dtype,
        tensor.shape,
        name,
        initializer=paddle.nn.initializer.Constant(),  # in a startup program that never runs
        trainable=is_trained,
        **{each: getattr(tensor, each) for each in options if hasattr(tensor, each)},
    )
    value.is_distributed = bool(getattr(tensor, "is_distributed", False))
    return value


def clone_with(program: Program, values: list[Any]) -> tuple[Program, list[Any]]:
    mapping = pir.IrMapping()
    return program.clone(mapping), list(map(mapping.look_up, values))
