import warnings
from typing import Any

from ...ops.cluster import whole_number
from ...ops.settings import real_number
from ..analysis import TrainingGraph, analyse_local_updates
from ..compression import Compression, choose_compression
from ..decisions import Exchange
from ..editor import Editor
from ..errors import checking_arguments
from ..ir.graph import Graph
from ..lowering import SNAPSHOT_KEY, Schedule
from ..tuning import Fabric
from .collective import MAX_COUNT, Choices, Collective


class LocalSGD(Collective):
    """Let each replica update alone, and average the parameters every `k_steps` steps.

    Args:
        nrings: An upper bound on the collectives in flight. It never changes the result.
        k_steps: The steps from one meeting to the next.
        begin_step: Up to this step, counted from 1, every step ends in a plain average.
        outer_lr: The part of the replicas' mean change that a meeting applies.
        outer_momentum: Nesterov momentum on those changes. 0.9 with outer_lr=0.7 is DiLoCo.
        compression: As for `GradAllReduce`. It applies to the change since the last meeting.
        backend, timeout: As for `GradAllReduce`.
    """

    mode = "local_sgd"
    snapshot_key = SNAPSHOT_KEY
    _shares_statistics = False  # whether a meeting averages running statistics too, as fleet's does

    def __init__(
        self,
        nrings: int = 2,
        *,
        k_steps: int = 1,
        begin_step: int = 0,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
        compression: Compression = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(nrings, backend=backend, timeout=timeout)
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
                "outer_momentum is meant for tens of steps between meetings, and with k_steps=1 "
                "the model may fail to train. Raise k_steps, or leave outer_momentum at 0.",
                stacklevel=2,
            )

    def snapshot_name(self, param_name: str) -> str:
        """The variable in the scope that holds a parameter as the last meeting left it."""
        return param_name + SNAPSHOT_KEY

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.k_steps, self.begin_step, self.outer_lr, self.outer_momentum)

    def _analyse(self, graph: Graph, params_grads: Any) -> TrainingGraph:
        return analyse_local_updates(graph, params_grads, self._shares_statistics)

    def _plan(self, training: TrainingGraph, fabric: Fabric) -> Choices:
        return Choices(Exchange.MEET, self._schedule._asdict() | self._codec_options(), [])

    def _rewrite(self, editor: Editor, choices: Choices) -> None:
        editor.meet(self._schedule)

    def _rewrites_one_replica(self) -> bool:
        return (self.outer_lr, self.outer_momentum) != (1, 0)
