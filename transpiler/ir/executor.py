"""Hooks in Paddle's executor, through which we see each program as it is about to run."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import paddle
from paddle.base import executor, framework

from .adapter import Program
from .legacy.pruning import targets_with_ours

# As far as we can tell: scope_guard() puts another in its place.
DEFAULT_SCOPE = paddle.static.global_scope()
_NOTES = "_paddle_collective_notes"


class Watcher(Protocol):
    def before_run(self, run: Any) -> AbstractContextManager[None] | None:
        """`run` is the executor's cache entry, with its program, scope, place, feed and key.

        The program has been pruned. What this returns goes around the run, once it has been fed.
        """

    def before_compiling(self, run: Any, copy: Program) -> None:
        """The copy is the executor's own, and has ops for the fetches."""

    def before_dataset(self, program: Program, scope: Any, place: Any, dataset: Any) -> None: ...


def notes_on(program: Program) -> dict[str, Any]:
    """What we keep with a program. A clone starts with a copy."""
    notes: dict[str, Any] = program.__dict__.setdefault(_NOTES, {})
    return notes


def as_run(program: Any) -> Program:
    """A CompiledProgram runs the graph that it was made with, whatever its program has become."""
    if isinstance(program, paddle.static.CompiledProgram):
        return framework.IrGraph(program._graph).to_program()
    compiled = getattr(program, "_graph", None)
    return as_run(compiled) if isinstance(compiled, paddle.static.CompiledProgram) else program


def renew_key(run: Any) -> None:
    """After its program has been changed."""
    given = run.program, run.scope, run.feed, run.fetch_list
    run.key = hash(executor._get_strong_program_cache_key_for_new_exe(*given))
    _complete_key(run)


def _complete_key(run: Any) -> None:
    """Paddle's key for a legacy program misses ops that were added before it was saved."""
    if isinstance(run.program, framework.Program):
        run.key = hash((run.key, len(run.program.global_block().ops)))


def is_cpu(place: Any) -> bool:
    general = paddle.base.core.Place()
    general.set_place(place)
    return bool(general.is_cpu_place())


def uses_onednn_everywhere() -> bool:
    """Tensors may then have layouts that only Paddle's own ops can read."""
    flags = paddle.base.core.globals()
    return any(name in flags and flags[name] for name in ("FLAGS_use_onednn", "FLAGS_use_mkldnn"))


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method by a function that gets Paddle's own as its first argument."""

    def install(ours: Callable[..., Any]) -> None:
        paddles = getattr(owner, name)

        @functools.wraps(paddles)
        def method(*arguments: Any, **named: Any) -> Any:
            return ours(paddles, *arguments, **named)

        setattr(owner, name, method)

    return install


@functools.cache
def watch_executors(watcher: Watcher) -> None:
    """This covers executors that exist already, and what they have compiled."""
    thread = threading.local()

    @wrap(executor._ExecutorCache._CachedData, "__init__")
    def _(paddles: Any, run: Any, *arguments: Any, **named: Any) -> None:
        paddles(run, *arguments, **named)
        _complete_key(run)
        thread.around, thread.run = watcher.before_run(run), run

    def before_compiling(copy: Program) -> Program:
        if run := vars(thread).pop("run", None):
            watcher.before_compiling(run, copy)
        return copy

    @wrap(executor, "_add_feed_fetch_ops")
    def _(paddles: Any, *arguments: Any, **named: Any) -> Program:
        return before_compiling(paddles(*arguments, **named))

    @wrap(executor, "_add_pir_fetch_ops")
    def _(paddles: Any, program: Program, *arguments: Any, **named: Any) -> None:
        paddles(program, *arguments, **named)
        before_compiling(program)

    @wrap(executor._StandaloneExecutor, "run")
    def _(paddles: Any, *arguments: Any, **named: Any) -> Any:
        thread.run = None
        with vars(thread).pop("around", None) or nullcontext():
            return paddles(*arguments, **named)

    @wrap(executor.Executor, "_prepare_trainer")
    def _(paddles: Any, runner: Any, **named: Any) -> Any:
        scope, trainer = paddles(runner, **named)
        # Our ops would notice too, but after an exception in its trainer Paddle hangs at exit.
        threads, names = trainer.proto_desc.thread_num, trainer._program.global_block().vars
        if threads > 1 and any(name.startswith("paddle_collective.") for name in names):
            raise RuntimeError(
                f"train_from_dataset would run a transpiled program on {threads} threads that "
                "share one model. Give it one thread, or train with MultiThread and Replicas."
            )
        watcher.before_dataset(trainer._program, scope, runner.place, named["dataset"])
        return scope, trainer

    prune = executor.Executor._prune_program

    def prune_with_ours(program: Any, feed: Any, fetch_list: Any, optimize_ops: Any) -> Any:
        plain = program._program if isinstance(program, paddle.static.CompiledProgram) else program
        targets = optimize_ops and targets_with_ours(plain, optimize_ops)
        return prune(program, feed, fetch_list, targets)

    executor.Executor._prune_program = staticmethod(prune_with_ours)

    for kind in (paddle.pir.Program, framework.Program):
        if hasattr(kind, "clone"):  # PIR's has none in 2.6
            wrap(kind, "clone")(_clone_with_notes)


def _clone_with_notes(paddles: Any, program: Program, *arguments: Any, **named: Any) -> Program:
    clone = paddles(program, *arguments, **named)
    # PIR's own gives the clone the very same dict.
    setattr(clone, _NOTES, dict(getattr(program, _NOTES, {})))
    return clone
