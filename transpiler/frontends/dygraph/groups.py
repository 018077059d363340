"""`init_parallel_env` and `new_group`, and whether a dygraph job is ours at all."""

import os
from typing import Any

import paddle
from paddle.distributed import collective, parallel, parallel_helper

from ....ops import Communicator
from ....ops.cluster import Cluster, under_launcher
from ....ops.process import tune_process
from ...errors import TranspileError, checking_arguments
from ...runtime.launch import launched_cluster, say_once
from ..redirect import Function
from .process_group import ProcessGroup

_OTHER_DEGREES = ("mp", "pp", "sharding", "sep", "cp", "ep", "moe_sharding")


class _Job:
    def __init__(self) -> None:
        self.ranks: Communicator | None = None  # once it has been made, in a job that is ours
        self.cluster: Cluster | None = None
        self.is_model_parallel = False
        self.next_group: Communicator | None = None


job = _Job()


def is_ours() -> bool:
    return job.ranks is not None and paddle.in_dynamic_mode()


def why_left_to_paddle() -> str | None:
    if job.ranks:
        return None
    if "PADDLE_PSERVERS_IP_PORT_LIST" in os.environ:
        return "it has parameter servers"
    if job.is_model_parallel:
        return "it is model-parallel"
    if (device := paddle.device.get_device()) != "cpu":
        return f"it runs on {device}"
    if parallel_helper._is_parallel_ctx_initialized():
        return "init_parallel_env() was called before patch_fleet()"
    return None


def has_peers() -> bool:
    """In a job that is ours, or would be if the script had asked for one."""
    if job.ranks:
        return True
    return under_launcher() and not why_left_to_paddle() and launched_cluster().size > 1


def init_fleet(paddles: Function, fleet: Any, *arguments: Any, **named: Any) -> Any:
    strategy: Any = arguments[2] if len(arguments) > 2 else named.get("strategy")
    configs = strategy.strategy.hybrid_configs if hasattr(strategy, "strategy") else None
    split = [each for each in _OTHER_DEGREES if getattr(configs, f"{each}_degree", 1) > 1]
    if split and paddle.in_dynamic_mode():
        if job.ranks:
            raise TranspileError(
                f"{split[0]}_degree needs Paddle's own groups, but init_parallel_env() has already "
                "made ours. Leave that call out: fleet.init() makes it."
            )
        job.is_model_parallel = True
    return paddles(fleet, *arguments, **named)


def init_parallel_env(paddles: Function, *arguments: Any, **named: Any) -> Any:
    if not paddle.in_dynamic_mode():
        return paddles(*arguments, **named)
    if reason := why_left_to_paddle():
        say_once(f"this dygraph job stays Paddle's own, because {reason}.")
        return paddles(*arguments, **named)
    with checking_arguments():
        tune_process()
    if (cluster := launched_cluster()).size == 1:
        return paddles(*arguments, **named)
    if not job.ranks:
        job.ranks, job.cluster = Communicator(cluster.rank, cluster.endpoints), cluster
        # Paddle's samplers read these, which a job of two variables lacks.
        os.environ.setdefault("PADDLE_TRAINER_ID", str(cluster.rank))
        os.environ.setdefault("PADDLE_TRAINERS_NUM", str(cluster.size))
        parallel._global_parallel_env = collective._global_env = None
        name, ranks = collective._default_group_name, list(range(cluster.size))
        group = collective.Group(cluster.rank, 0, ranks, ProcessGroup(job.ranks), name)
        collective._set_default_backend("gloo")
        collective._group_map[0] = collective._group_map_by_name[name] = group
        collective._group_map_backend[group] = "gloo"
        parallel_helper._set_parallel_ctx(True)
    if not paddle.distributed.is_initialized():  # also after destroy_process_group()
        collective._add_new_group(collective._group_map[0])
    return collective._group_map[0]


def new_group(paddles: Function, ranks: Any = None, *arguments: Any, **named: Any) -> Any:
    """Paddle asks only the members for their process group, but ours is made by all ranks."""
    if is_ours():
        assert job.ranks
        members = sorted(range(job.ranks.size) if ranks is None else ranks)
        is_part = len(members) > 1 and members != list(range(job.ranks.size))
        job.next_group = job.ranks.new_group(members) if is_part else job.ranks
    return paddles(ranks, *arguments, **named)


def new_process_group(*_: Any, **__: Any) -> ProcessGroup:
    assert job.next_group
    return ProcessGroup(job.next_group)
