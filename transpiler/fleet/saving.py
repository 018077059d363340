"""What `fleet.save_persistables` and its siblings call, in the place of a runtime of Paddle's."""

import os
from typing import Any

import paddle

from ..ir import adapter_for
from ..runtime.plans import attached_to
from . import job

INFERENCE_PREFIX = "model"


class Runtime:
    """Scripts save on every rank or on the first alone, so nothing here may wait for another."""

    def _init_worker(self, scopes: Any = None) -> None:
        """There is no server to connect to."""

    def _stop_worker(self) -> None:
        """Nor one to stop."""

    def _save_persistables(
        self, executor: Any, dirname: Any, main_program: Any = None, mode: int = 0
    ) -> None:
        if _is_first():
            lasts = paddle.distributed.io.is_persistable
            main = _plain(main_program)
            if (plan := attached_to(main)) and plan._decisions.sharding and plan.size > 1:
                job.say_once(
                    "under strategy.sharding, fleet saves all parameters but only this worker's "
                    "part of the optimizer's state, so a job cannot resume from it. For that, "
                    "call save_checkpoint(plan_of(program), folder) on every worker."
                )
            paddle.static.save_vars(executor, os.fspath(dirname), main, predicate=lasts)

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
        job.say_once(f"only the first worker writes what fleet saves, and this is worker {rank}.")
    return rank == 0


def _plain(program: Any) -> Any:
    if isinstance(program, paddle.static.CompiledProgram):
        return program._program
    return paddle.static.default_main_program() if program is None else program
