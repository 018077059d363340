"""What a new rewriter gets with no edit elsewhere."""

from dataclasses import dataclass

import pytest
from training import ALONE, ON_PAPER, Training

from paddle_collective.transpiler import (
    CheckpointError,
    GradAllReduce,
    TranspileError,
    load_checkpoint,
    save_checkpoint,
)
from paddle_collective.transpiler.analysis.roles import Role
from paddle_collective.transpiler.ir.own_ops import OwnOp
from paddle_collective.transpiler.rewriters.grad_all_reduce.rewriter import GradAllReduceSpec


@dataclass(frozen=True, kw_only=True)
class KeepingSpec(GradAllReduceSpec):
    source: str


class Keeping(GradAllReduce):
    """Keeps a copy of each parameter, or of its gradient before that is averaged."""

    def __init__(self, source="parameter"):
        super().__init__()
        self.source = source

    def _plan(self, training, draft):
        state = draft.state.adding("copy", draft.state.with_role(Role.TRAINED))
        return super()._plan(training, draft).extended(KeepingSpec, state=state, source=self.source)

    def _rewrite(self, editor, spec):
        for gradient in editor.training.gradients:
            emit = editor.at(gradient.ready)
            [copy] = emit.variables([f"{gradient.parameter.name}@COPY"])
            emit.writer.assign(getattr(gradient, spec.source), copy)
        super()._rewrite(editor, spec)


def test_a_ranks_own_data_may_not_reach_added_state():
    with pytest.raises(TranspileError, match=r"writes `\S+@COPY` from the feed"):
        Training().transpile(ON_PAPER, rewriter=Keeping, source="var")


def test_added_state_works_on_one_rank_and_is_not_made_up_by_a_load(tmp_path):
    def started(rewriter):
        return Training().transpile(ALONE, rewriter=rewriter).start()

    for rewriter in (Keeping, GradAllReduce):
        trained = started(rewriter).train(range(2))
        save_checkpoint(trained.plan, tmp_path / rewriter.__name__, scope=trained.scope)
    resumed = started(Keeping)
    with pytest.raises(CheckpointError, match="cannot go on under Keeping"):
        load_checkpoint(resumed.plan, tmp_path / "GradAllReduce", scope=resumed.scope)
    assert not resumed.get("linear_0.w_0@COPY").any()
    load_checkpoint(resumed.plan, tmp_path / "Keeping", scope=resumed.scope)
    before_step_2 = started(GradAllReduce).train(range(1)).get("linear_0.w_0")
    assert (resumed.get("linear_0.w_0@COPY") == before_step_2).all()


def test_two_ops_cannot_have_one_name():
    with pytest.raises(ValueError, match="end_step"):
        OwnOp("end_step")
