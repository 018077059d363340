import warnings
from typing import Any

from ....ops.cluster import whole_number
from ....ops.settings import real_number
from ...analysis.roles import Role, TrainingGraph, analyse_local_updates
from ...codecs.codec import Compression, choose_compression
from ...errors import checking_arguments
from ...ir.graph import Graph
from ...ir.own_ops import Effect, OwnOp
from ...plan.spec import Capability, Spec
from ...plan.state import Placement, Resize
from ...rewrite.editor import Editor
from ...rewrite.emitter import Emitter
from ...rewrite.paddle_emitter import PaddleEmitter
from ..collective import MAX_COUNT, Collective
from .hooks import LocalSgdHooks
from .spec import SNAPSHOT, VELOCITY, LocalSgdSpec
from .with_paddle_ops import average_when_due

BEGIN_STEP = OwnOp("begin_local_step")
END_STEP = OwnOp("end_local_step", Effect.MAKES_EQUAL, writes=True)  # in the steps that average


class LocalSGD(Collective):
    """Let each replica update alone, and average the parameters every `k_steps` steps.

    Args:
        nrings: An upper bound on the collectives in flight. It never changes the result.
        k_steps: The steps from one average to the next.
        begin_step: Up to this step, counted from 1, every step ends in a plain average.
        outer_lr: The part of the replicas' mean change that is applied.
        outer_momentum: Nesterov momentum on those changes. 0.9 with outer_lr=0.7 is DiLoCo.
        compression: A codec, for the change since the last average.
        min_ranks, backend, timeout: As for the other rewriters.
    """

    mode = "local_sgd"
    snapshot_key = "@SNAPSHOT"
    averages_statistics = False  # running statistics too, as fleet's localsgd does
    _serves = Capability.JOIN | Capability.ELASTIC | Capability.GPU | Capability.PADDLE_OPS
    _hooks = LocalSgdHooks()

    def __init__(
        self,
        nrings: int = 2,
        *,
        k_steps: int = 1,
        begin_step: int = 0,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
        compression: Compression = None,
        min_ranks: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(nrings, min_ranks=min_ranks, backend=backend, timeout=timeout)
        self.compression = choose_compression(compression)
        with checking_arguments():
            self.k_steps = whole_number("k_steps", k_steps, 1, MAX_COUNT)
            self.begin_step = whole_number("begin_step", begin_step, 0, MAX_COUNT)
            self.outer_lr = real_number(
                "outer_lr", outer_lr, "above 0 and up to 1000", lambda rate: 0 < rate <= 1000
            )
            self.outer_momentum = real_number(
                "outer_momentum", outer_momentum, "from 0 to below 1", lambda part: 0 <= part < 1
            )
        if self.k_steps == 1 and self.outer_momentum:
            warnings.warn(
                "outer_momentum is meant for tens of steps between averages, and with k_steps=1 "
                "the model may fail to train. Raise k_steps, or leave outer_momentum at 0.",
                stacklevel=2,
            )

    def snapshot_name(self, param_name: str) -> str:
        """The variable in the scope that holds a parameter as the last average left it."""
        return param_name + LocalSGD.snapshot_key

    def _analyse(self, graph: Graph, params_grads: Any) -> TrainingGraph:
        return analyse_local_updates(graph, params_grads, self.averages_statistics)

    def _plan(self, training: TrainingGraph, draft: Spec) -> Spec:
        parameters = draft.state.with_role(Role.TRAINED)
        # From their mean, other replicas bring the same change to the next average.
        state = draft.state.changing(
            parameters, placement=Placement.AVERAGED, on_resize=Resize.MEAN
        )
        state = state.adding(SNAPSHOT, parameters, Role.SNAPSHOT)
        return draft.extended(
            LocalSgdSpec,
            state=state.adding(VELOCITY, parameters) if self.outer_momentum else state,
            k_steps=self.k_steps,
            begin_step=self.begin_step,
            outer_lr=self.outer_lr,
            outer_momentum=self.outer_momentum,
        )

    def _rewrite(self, editor: Editor[Emitter], spec: LocalSgdSpec) -> None:
        emit = editor.at_start()
        operands = emit.variables(spec.state.averaged + spec.state.with_role(Role.CONSTANT))
        emit.add(BEGIN_STEP, operands)
        editor.at_end().add(END_STEP, operands)

    def _rewrite_with_paddle_ops(self, editor: Editor[PaddleEmitter], spec: LocalSgdSpec) -> None:
        average_when_due(editor, spec)
