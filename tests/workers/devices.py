"""Programs for devices that are not here. They are emitted and described, but cannot run."""

from unittest import mock

import paddle
from training import Training

from paddle_collective.transpiler import GradAllReduce, LocalSGD, MultiThread
from paddle_collective.transpiler.runtime.programs import averaging_program, broadcast_program

JOB = {"rank": 1, "endpoints": "127.0.0.2:6170,127.0.0.3:6170,127.0.0.3:6171"}
REWRITERS = [
    {"rewriter": GradAllReduce},
    {"rewriter": GradAllReduce, "accumulate_steps": 2},
    {"rewriter": LocalSGD, "k_steps": 4, "begin_step": 2, "outer_momentum": 0.5},
    {"rewriter": MultiThread, "trans_mode": "all_gather"},
]


def on(device):
    return mock.patch.object(paddle.device, "get_device", return_value=device)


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
        with on(device):
            plan = training.transpile(JOB, **options).plan
            between = broadcast_program(plan, 1), averaging_program(plan, plan._decisions.watched)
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
    with on("npu:0"):
        first.transpile(JOB)
        second.startup = first.startup
        second.transpile(JOB)
    return [op.type for op in first.startup.global_block().ops]
