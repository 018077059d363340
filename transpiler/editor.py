"""The verbs with which a rewriter changes a main program."""

from .analysis import TrainingGraph
from .buckets import Bucket
from .gating import update_ops
from .gradients import is_backward
from .ir.edits import Edits, Insertion, OpType
from .ir.graph import Op, Var


class Editor:
    def __init__(self, training: TrainingGraph, edits: Edits, watched: tuple[str, ...]) -> None:
        self._training = training
        self._ops = training.graph.ops
        self._gradients = {gradient.var for gradient in training.gradients}
        self._edits = edits
        self._watched = tuple(training.graph.variables[name] for name in watched)
        self._after_begin: set[Var] = set()  # what cannot be computed before the step has begun

    def begin_step(self) -> None:
        """Open the step, and run the drift check, before any op reads the watched variables."""
        self._insert(0, OpType.BEGIN_STEP, self._watched)
        self._after_begin.update(self._watched)
        for op in self._ops:
            if not self._after_begin.isdisjoint(op.inputs):
                self._after_begin.update(var for var in op.outputs if var.writers[0] is op)

    def end_step(self) -> None:
        """Close the step after its updates. If an exception leaves it open, the next fails."""
        self._insert(len(self._ops), OpType.END_STEP, self._watched)

    def start_all_reduce(self, number: int, bucket: Bucket) -> None:
        # The step's first op hands last step's memory back, so it must not race with a producer.
        keep_memory = self._after_begin.issuperset(bucket.vars)
        self._insert(bucket.ready, OpType.ALL_REDUCE_START, bucket.vars, number, keep_memory)

    def hold_back(self, start: int, end: int) -> None:
        """Keep the backward ops from `start` on behind what has been inserted there.

        Left to itself, the executor may put off a start op until the backward pass is nearly over.
        """
        for op in filter(is_backward, self._ops[start:end]):
            for var in op.inputs:
                if self._is_activation_gradient(var):
                    self._insert(op.index, OpType.FENCE, var)
                    return

    def wait_for_all(self, buckets: list[Bucket]) -> None:
        """Wait late, but in order, so that early buckets update while later ones travel."""
        places = []
        latest = len(self._ops)
        for bucket in reversed(buckets):
            latest = min(latest, bucket.needed)
            places.append(latest)
        for number, bucket in enumerate(buckets):
            self._insert(places.pop(), OpType.ALL_REDUCE_WAIT, bucket.vars, number)

    def update_only_when_due(self) -> None:
        self._edits.gated = update_ops(self._training)

    def _is_activation_gradient(self, var: Var) -> bool:
        return (
            var not in self._gradients
            and any(map(is_backward, var.writers))
            and self._training.graph.type_of(var) is not None
        )

    def _insert(
        self, before: int, type_: OpType, tensors: tuple[Var, ...] | Var, *attributes: int
    ) -> None:
        op: Op | None = self._ops[before] if before < len(self._ops) else None
        self._edits.insertions.append(Insertion(op, type_, tensors, attributes))
