"""What transpile() does to a fresh process."""

import ctypes
import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import paddle
from training import ALONE, Training, outcome

FLAGS = "FLAGS_enable_pir_in_executor_trace_run", "FLAGS_eager_delete_tensor_gb"


def _faults():
    """Of a block that glibc would give back to the system each time."""
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        block = bytearray(64 << 20)
        del block
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def state(before=""):
    if before == "a product":
        paddle.disable_static()
        paddle.ones([8, 8]) @ paddle.ones([8, 8])
        paddle.enable_static()
    if before == "set_flags":
        paddle.set_flags({FLAGS[1]: 0.5})
    training = Training()
    if refusal := outcome(lambda: training.transpile(ALONE), ValueError):
        return refusal
    mkl = ctypes.CDLL(str(Path(paddle.__file__).parent / "libs/libmklml_intel.so"))
    inherited = subprocess.check_output(["env"], text=True)
    return {
        "explained": training.start().train(range(1)).plan.explain(),
        "flags": list(paddle.get_flags(list(FLAGS)).values()),
        "faults": _faults(),
        "path": mkl.mkl_serv_cpu_detect(),
        "leaks": "MKL_DEBUG_CPU_TYPE" in inherited and "MKL_DEBUG_CPU_TYPE" not in os.environ,
    }


def changes():
    """The result after each change to a program that has run, and how often it was printed."""
    training, printed = Training().transpile(ALONE).start(), []
    with training.building():
        one, two = paddle.full([1], 1.0), paddle.full([1], 2.0)
        scaled = paddle.scale(one, bias=10.0)
        made = []
        result = paddle.static.nn.cond(
            one > 0, lambda: made.append(paddle.scale(scaled, bias=100.0)) or made[0], lambda: two
        )
    feed = {"x": np.ones((2, 8)), "y": np.zeros(2)}
    found, paddles = [], paddle.pir.Program.__str__
    paddle.pir.Program.__str__ = lambda program: printed.append(1) or paddles(program)

    def run():
        found.append(training.run(feed, [result])[0].item())
        printed.clear()
        assert training.run(feed, [result])[0].item() == found[-1] and not printed

    run()
    scaled.get_defining_op().operand(0).set_source(two)
    run()
    made[0].get_defining_op().operand(0).set_source(two)
    run()
    with training.building():
        paddle.pir.set_insertion_point(one.get_defining_op())
        made[0].get_defining_op().operand(0).set_source(other := paddle.full([1], 3.0))
    run()
    with training.building():
        paddle.pir.set_insertion_point_after(other.get_defining_op())
        shifted = paddle.scale(other, 2.0, bias=1.0)
    made[0].get_defining_op().operand(0).set_source(shifted)
    run()
    shifted.get_defining_op().set_bool_attr("bias_after_scale", False)
    run()
    return found
