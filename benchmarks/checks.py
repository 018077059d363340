"""What the guard and the drift check's sample add to a step.

Neither can be turned off, and equal programs differ by more than they cost. So each is done once
more after a real step, with the caches as that has left them, and timed by itself.
"""

import ctypes
import time
from collections.abc import Callable
from statistics import median
from types import SimpleNamespace

import numpy as np
from binding import compiled
from pair import Pair, verdict
from workloads import DEEP, WIDE

STEPS = 10


def _guard_of(step) -> Callable[[], None]:
    """Both hooks, around functions that do nothing in place of Paddle's."""
    from paddle.base import executor

    from paddle_collective.transpiler.ir.executor import wrap
    from paddle_collective.transpiler.runtime.guard import guard

    given = step.keywords
    what = step.args[0], given["feed"], given["fetch_list"], "feed", "fetch"
    where = step.func.__self__.place, given["scope"]
    run = object.__new__(executor._ExecutorCache._CachedData)
    type(run).__init__.__wrapped__(run, *what, *where)
    key, hooks = run.key, SimpleNamespace(before=lambda *_: None, after=lambda: None)
    wrap(hooks, "before")(lambda paddles, *all_: (paddles(*all_), guard.before_run(run)))
    wrap(hooks, "after")(lambda paddles: (vars(hooks).pop("afterwards", None), paddles()))

    def again() -> None:
        run.key = key
        hooks.before(*what, *where)
        hooks.after()

    return again


def _sample_of(step) -> Callable[[], None]:
    scope, plan = step.keywords["scope"], step.plan
    tensors = [scope.find_var(name).get_tensor() for name in plan.spec.state.watched]
    data = (ctypes.c_void_p * len(tensors))(*(each._ptr() for each in tensors))
    sizes = (ctypes.c_size_t * len(tensors))(*(np.array(each).nbytes for each in tensors))
    counts = tuple(map(ctypes.c_size_t, (len(tensors), len(plan.buckets))))
    sample = compiled("checks.cc").sample
    return lambda: sample(data, sizes, *counts)


def time_in_rank(step, steps: int) -> list[float]:
    """The median seconds of the step, the guard and the sample."""
    for _ in range(STEPS):
        step()
    parts = [step, _guard_of(step), _sample_of(step)]
    seconds: list[list[float]] = [[], [], []]
    for _ in range(steps):
        for part, times in zip(parts, seconds, strict=True):
            start = time.perf_counter()
            part()
            times.append(time.perf_counter() - start)
    return list(map(median, seconds))


def measure(rounds: int) -> None:
    print(f"\n{'':6}{'step, ms':>10}{'guard, us':>11}{'sample, us':>12}{'share':>8}")
    for name, workload in {"deep": DEEP, "wide": WIDE}.items():
        with Pair("ours") as pair:
            step, guard, sample = np.max(pair.ask("checks", workload, STEPS * rounds), axis=0)
        share = (guard + sample) / step
        print(f"{name:6}{1e3 * step:10.2f}{1e6 * guard:11.1f}{1e6 * sample:12.1f}{share:8.2%}")
        verdict("the guard and the sample add under 1%", share < 0.01)
