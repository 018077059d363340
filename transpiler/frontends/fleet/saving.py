"""What `fleet.save_persistables` and its siblings call, in the place of a runtime of Paddle's."""

import os
from pathlib import Path
from typing import Any

import paddle
from paddle.distributed.io import is_persistable

from ...ir import adapter_for
from ...rewriters.sharded_optimizer.spec import ShardedSpec
from ...runtime.launch import say_once
from ...runtime.plans import attached_to
from . import helpers, job
from .sharded_saving import save_whole

INFERENCE_PREFIX = "model"


class Runtime:
    """Scripts save on every rank or on the first alone, so no save here may wait for another."""

    def _init_worker(self, scopes: Any = None) -> None:
        """There is no server to connect to."""

    def _stop_worker(self) -> None:
        """Nor one to stop."""

    def _save_persistables(
        self, executor: Any, dirname: Any, main_program: Any = None, mode: int = 0
    ) -> None:
        main, folder = _plain(main_program), Path(dirname)
        if (plan := attached_to(main)) and isinstance(plan.spec, ShardedSpec):
            save_whole(plan, executor, folder, main)
        elif _is_first():
            paddle.static.save_vars(executor, str(folder), main, predicate=is_persistable)

    def _load_persistables(self, path: Any, mode: int = 0) -> None:
        helpers.barrier()  # others may still be saving
        executor, main = paddle.static.Executor(), _plain(None)
        paddle.static.load_vars(executor, os.fspath(path), main, predicate=is_persistable)

    def _save_inference_model(
        self,
        executor: Any,
        dirname: Any,
        feeded_var_names: list[str],
        target_vars: Any,
        main_program: Any = None,
        export_for_deployment: bool = True,
        mode: int = 0,
    ) -> None:
        main = _plain(main_program)
        names = [feeded_var_names] if isinstance(feeded_var_names, str) else feeded_var_names
        feeds = adapter_for(main).feeds(main)
        if unknown := [name for name in names if name not in feeds]:
            raise ValueError(f"the program has no feed `{unknown[0]}`, only {', '.join(feeds)}.")
        if _is_first():
            paddle.static.save_inference_model(
                os.path.join(dirname, INFERENCE_PREFIX),
                [feeds[name] for name in names],
                target_vars,
                executor,
                program=main,
            )


def _is_first() -> bool:
    if rank := job.cluster().rank:
        say_once(f"only the first worker writes what fleet saves, and this is worker {rank}.")
    return rank == 0


def _plain(program: Any) -> Any:
    if isinstance(program, paddle.static.CompiledProgram):
        return program._program
    return paddle.static.default_main_program() if program is None else program
