"""Keeps `train_from_dataset` from running a transpiled program on several threads of one scope.

Our ops notice that too, but after an exception in its trainer Paddle hangs when the process exits.
"""

import functools
from typing import Any

import paddle


@functools.cache
def guard_train_from_dataset() -> None:
    prepare = paddle.static.Executor._prepare_trainer

    @functools.wraps(prepare)
    def checked(*args: Any, **kwargs: Any) -> Any:
        scope, trainer = prepare(*args, **kwargs)
        threads, names = trainer.proto_desc.thread_num, trainer._program.global_block().vars
        if threads > 1 and any(name.startswith("paddle_collective.") for name in names):
            raise RuntimeError(
                f"train_from_dataset would run a transpiled program on {threads} threads that "
                "share one model. Give it one thread, or train with MultiThread and Replicas."
            )
        return scope, trainer

    paddle.static.Executor._prepare_trainer = checked
