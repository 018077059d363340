"""Runs a PIR program from dygraph mode, on dygraph tensors."""

from typing import Any

import paddle
from paddle.base import core

from .adapter import Program
from .tracing import static_mode


class Runner:
    """For a program that nobody changes, and feeds that are known to fit it.

    So only the first `watched` runs go through the executor's Python, and our hooks in that.
    """

    def __init__(self, program: Program, fetch_list: list[Any], scope: Any, watched: float) -> None:
        self._program, self._fetch_list, self._scope = program, fetch_list, scope
        self._place, self._watched = paddle.CPUPlace(), watched
        self._executor = paddle.static.Executor(self._place)
        self._compiled: Any = None

    def __call__(self, feed: dict[str, Any]) -> list[Any]:
        if self._compiled:
            for name, tensor in feed.items():
                core.set_feed_variable(self._scope, tensor, name, 0)
            results = self._compiled.run(list(feed), False)
        else:
            with static_mode():
                results = self._through_executor(feed)
        # The next run fetches into the same memory.
        return [paddle.Tensor(each, self._place).clone() for each in results]

    def _through_executor(self, feed: dict[str, Any]) -> Any:
        given = self._program, feed, self._fetch_list, "feed", "fetch"
        results = self._executor.run(*given, self._scope, return_numpy=False)
        self._watched -= 1
        if self._watched == 0:
            cache, rest = self._executor._executor_cache, (self._scope, self._executor.plan)
            self._compiled = cache.get_pir_program_and_executor(*given, self._place, *rest)[1]
        return results
