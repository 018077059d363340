"""Programs for devices that are not here. They are emitted and described, but cannot run."""

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import paddle
from paddle.base import core
from training import Training, outcome, own_rank

from paddle_collective.ops import Communicator
from paddle_collective.transpiler import (
    GradAllReduce,
    LocalSGD,
    MultiThread,
    load_checkpoint,
    save_checkpoint,
)
from paddle_collective.transpiler.ir.writer import RING
from paddle_collective.transpiler.rewrite import paddle_emitter
from paddle_collective.transpiler.runtime.programs import broadcast_program, program_of

JOB = {"rank": 1, "endpoints": "127.0.0.2:6170,127.0.0.3:6170,127.0.0.3:6171"}
REWRITERS = [
    {"rewriter": GradAllReduce},
    {"rewriter": GradAllReduce, "accumulate_steps": 2},
    {"rewriter": LocalSGD, "k_steps": 4, "begin_step": 2, "outer_momentum": 0.5},
    {"rewriter": MultiThread, "trans_mode": "all_gather"},
]


def on(device):
    return mock.patch.object(paddle.device, "get_device", return_value=device)


@contextlib.contextmanager
def on_paper(device: str) -> Iterator[None]:
    """With no peers to meet."""
    endpoints = JOB["endpoints"].split(",")
    with on(device), mock.patch.object(paddle_emitter, "connect_device", return_value=endpoints):
        yield


def faults(op):
    """How an op departs from its definition in the installed Paddle."""
    proto = paddle.base.framework.OpProtoHolder.instance().get_op_proto(op.type)
    known = {each.name for each in proto.attrs} | set(paddle.base.core.get_op_extra_attrs(op.type))
    found = [f"attribute {name}" for name in op.attr_names if name not in known]
    for slots, given in ((proto.inputs, op.input_names), (proto.outputs, op.output_names)):
        found += (f"slot {name}" for name in set(given) - {slot.name for slot in slots})
        found += (f"no {s.name}" for s in slots if not s.dispensable and s.name not in given)
    return [f"{op.type}: {fault}" for fault in found]


def legacy_programs(device):
    """For each rewriter: the ops of each program, and all faults."""
    results = []
    for options in REWRITERS:
        training = Training("plain", "momentum")
        with on_paper(device):
            plan = training.transpile(JOB, **options).plan
            names = plan.spec.state.broadcast
            between = (
                broadcast_program(plan, 1),
                program_of(plan, lambda emit, names=names: emit.average(names)),
            )
        programs = [
            [op for block in program.blocks for op in block.ops]
            for program in (training.startup, training.main, *between)
        ]
        described = [[(op.type, _plain(op.all_attrs())) for op in ops] for ops in programs]
        defined = (op for ops in programs for op in ops if not op.type.endswith("_grad"))
        results.append((described, [fault for op in defined for fault in faults(op)]))
    return results


def _plain(attributes):
    return {name: value for name, value in attributes.items() if name != "sub_block"}


def bkcl_programs():
    """No wheel on PyPI defines BKCL's op, so it gets the definition of its twin."""
    holder = paddle.base.framework.OpProtoHolder.instance()
    holder.op_proto_map["c_gen_bkcl_id"] = holder.op_proto_map["c_gen_xccl_id"]
    with mock.patch.object(paddle.base.core.OpDesc, "check_attrs"):
        return legacy_programs("xpu:0")


def two_programs_on_one_startup():
    first = Training("plain")
    second = Training("plain")
    with on_paper("npu:0"):
        first.transpile(JOB)
        second.startup = first.startup
        second.transpile(JOB)
    return [op.type for op in first.startup.global_block().ops]


def _refusals(where: dict[str, Any]) -> dict[str, Any]:
    odd = Training("plain", "sgd" if where["rank"] else "momentum")
    before = odd.text()
    return {
        "odd plan": outcome(lambda: odd.transpile(where)),
        "is unchanged": odd.text() == before,
    }


def _own_job() -> dict[str, Any]:
    """Which differs from the launcher's: the ranks change places."""
    return {"rank": 1 - own_rank(), "endpoints": os.environ["PADDLE_TRAINER_ENDPOINTS"].split(",")}


def _through(store: Any, rank: int) -> bytes:
    store.set(f"from {rank}", f"rank {rank}")
    return store.get(f"from {1 - rank}")


def pir_job(device: str) -> dict[str, Any]:
    """All is real but the device's ring. Gloo's takes its place, made from the same store."""
    where, rings = _own_job(), mock.Mock()
    with on(device), mock.patch.object(core, "CommContextManager", rings):
        found = _refusals(where)
        training = Training().transpile(where, timeout=30)
        Training().transpile(where, rewriter=LocalSGD)
        found["other job"] = outcome(lambda: Training().transpile(JOB), ValueError)
    *earlier, (name, (store, ring, *member), _) = rings.mock_calls
    found["calls"] = [(name, ring, *member[-3:]), *((each[0], *each[1]) for each in earlier)]
    found["backend"] = training.plan.explain()
    found["ops"] = [op.name() for op in training.startup.global_block().ops]
    core.CommContextManager.create_gloo_comm_context(store, str(RING), where["rank"], 2)

    training.start().train(range(10))
    save_checkpoint(training.plan, "saved", {"step": 10}, scope=training.scope)
    training.train(range(3))
    found["extra"] = load_checkpoint(training.plan, "saved", scope=training.scope)
    found["parameters"] = training.train(range(10, 20)).parameters()
    with Communicator(**where) as ranks:
        ranks.barrier()
        found["everyone"] = ranks.all_gather(np.array(ranks.rank)).tolist()
    return found


def legacy_job(has_launcher: bool) -> dict[str, Any]:
    """What `c_gen_*_id` and `c_comm_init` would find."""
    where, training = _own_job(), Training("plain")
    if not has_launcher:
        del os.environ["PADDLE_TRAINER_ENDPOINTS"]
    before = dict(os.environ)
    with on("npu:0"):
        found = _refusals(where)
        training.transpile(where, timeout=30)
    found["changed"] = [name for name, _ in set(os.environ.items()) ^ set(before.items())]
    ops = {op.type: op for op in training.startup.global_block().ops}
    found["member"] = [ops["c_comm_init"].attr(name) for name in ("rank", "nranks", "endpoints")]
    address, port = ops["c_gen_xccl_id"].attr("endpoint").split(":")
    with Communicator(**where) as ranks, socket.create_server((address, int(port))):
        found["through store"] = _through(core.create_or_get_global_tcp_store(), where["rank"])
        ranks.barrier()
    return found


def transpile_on_a_gpu() -> None:
    with on("gpu:0"):
        Training().transpile()
