"""Puts a function of ours before one of Paddle's."""

import functools
import types
from collections.abc import Callable
from typing import Any

from ..runtime.launch import say_once

Function = Callable[..., Any]


def redirect(owner: Any, name: str, ours: Function) -> None:
    """Change the function itself and not its name, of which scripts may hold any number.

    Ours gets Paddle's own as its first argument.
    """
    function = getattr(owner, name)
    paddles = types.FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    paddles.__kwdefaults__ = function.__kwdefaults__
    if function.__closure__:
        setattr(owner, name, functools.wraps(function)(lambda *a, **k: ours(paddles, *a, **k)))
        say_once(
            f"in this version of Paddle, patch_fleet() misses `{name}` wherever it has already "
            f"been imported from {owner.__name__}. Call patch_fleet() first."
        )
        return
    function.__wrapped__ = getattr(function, "__wrapped__", paddles)  # for its signature
    function.__code__, function.__defaults__ = _forward.__code__, None
    function.__kwdefaults__ = {"_to": functools.partial(ours, paddles)}


def redirect_if(is_ours: Callable[[], bool], owner: Any, name: str, ours: Function) -> None:
    def choose(paddles: Function, /, *arguments: Any, **named: Any) -> Any:
        return (ours if is_ours() else paddles)(*arguments, **named)

    redirect(owner, name, choose)


def _forward(*arguments: Any, _to: Function, **named: Any) -> Any:
    return _to(*arguments, **named)
