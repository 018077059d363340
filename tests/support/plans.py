"""For tests that read a plan, and run nothing."""

import paddle
import pytest
from training import ON_PAPER

from paddle_collective.transpiler import TranspileError
from paddle_collective.transpiler.ir import adapter_for
from paddle_collective.transpiler.rewrite.verifier import verify


def refusal(training, where=ON_PAPER, **options):
    before = training.text()
    with pytest.raises(TranspileError) as raised:
        training.transpile(where, **options)
    assert training.text() == before
    return str(raised.value)


def x():
    return paddle.static.data("x", [-1, 8], "float32")


def check(program, plan):
    verify(adapter_for(program, "program").read(program), plan.spec.state)


def without(program, bucket, names):
    copy = program.clone()
    for op in copy.global_block().ops:
        if op.name() in names and op.attrs()["bucket"] == bucket:
            op.result(0).replace_all_uses_with(op.operand_source(0))
            op.erase()
    return copy
