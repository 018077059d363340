"""The same buckets, transfers and drift check for dygraph gradients, whose ops a caller runs."""

import itertools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ....ops import settings
from ....ops._core import add_plan, close_plan, note_feed
from ....ops.cluster import Cluster
from ....ops.exiting import leave_jobs_at_exit
from ....ops.transports import load_transport, transport_of
from ...analysis.gradients import Gradient
from ...analysis.roles import Role
from ...ir.eager import open_handle, run_op
from ...ir.graph import TensorType, Var
from ...ir.own_ops import OwnOp
from ...plan.buckets import BucketPlan, fill_buckets
from ...plan.spec import Backend, Capability
from ...plan.state import Entry, StateTable
from ...plan.tuning import limit_by_rule
from ...plan.weighting import Weighting
from .rewriter import GradAllReduceSpec
from .step import BEGIN_STEP, START_ALL_REDUCE, WAIT
from .table_rows import Table, can_go_by_rows

FIND_ROWS = OwnOp("find_rows", numbers=("table",))
# Three ops in one, because Paddle takes a microsecond to hand over each tensor.
FINISH_STEP = OwnOp("finish_step", numbers=("bucket",))

_numbers = itertools.count(1)


class Exchange:
    """It opens no socket until its first step."""

    def __init__(
        self,
        parameters: Mapping[str, Any],
        tables: Collection[str],
        sparse: Collection[str],
        cluster: Cluster,
        bucket_bytes: int | None,
    ) -> None:
        """`parameters` are in the order in which their gradients are likely to be ready."""
        self._cluster, self._watched = cluster, list(parameters.values())
        types = {name: _type_of(each) for name, each in parameters.items()}
        hosts = settings.memory_groups(backend := settings.choose_backend(None), cluster)
        gradients = [
            Gradient(Var(None, name=name), Var(at, sparse=name in sparse), type_, at, len(types))
            for at, (name, type_) in enumerate(types.items())
        ]
        total = sum(each.type.nbytes for each in gradients if not each.var.sparse)
        limit = bucket_bytes or limit_by_rule(total, any(hosts))
        plans = [
            BucketPlan(
                tuple(each.parameter.name for each in bucket.gradients),
                bucket.dtype,
                bucket.nbytes,
                tuple(each.ready for each in bucket.gradients),
            )
            for bucket in fill_buckets(gradients, limit)
        ] or [BucketPlan((), "float32", 0, ())]
        self.buckets = [list(each.gradients) for each in plans]  # as positions in `parameters`
        self.last_dtype = plans[-1].dtype
        self._spec = GradAllReduceSpec(
            rewriter="DataParallel",
            serves=Capability(0),
            backend=Backend(hosts, transport=transport_of(backend)),
            cost=None,
            nrings=2,
            state=StateTable(tuple(Entry.of_variable(*e, Role.TRAINED) for e in types.items())),
            buckets=tuple(plans),
            sparse=tuple(name for name in types if name in sparse),
            weighting=Weighting("none", 1, False, False, "1 for every run", ()),
            bucket_bytes=limit,
            accumulate_steps=1,
            tables=tuple(
                Table(name, number, position, types[name].shape[0])
                for number, plan in enumerate(plans)
                for position, name in enumerate(plan.parameters)
                if name in tables and can_go_by_rows(types[name])
            ),
        )
        self._handle: Any = None

    def begin_step(self, feeds: list[int]) -> None:
        """It empties `feeds`, which has hashes of the model's first inputs."""
        if self._handle is None:
            key = f"paddle_collective.eager_{next(_numbers)}"
            add_plan(key, self._spec.document())
            weakref.finalize(self, close_plan, key).atexit = False
            load_transport(self._spec.backend.transport, self._spec.backend.hosts)
            leave_jobs_at_exit()
            timeout = settings.choose_timeout(None)
            self._handle = open_handle(key, self._spec.fingerprint, self._cluster, timeout)
        while feeds:
            note_feed(self._handle.item(), feeds.pop(0))
        run_op(BEGIN_STEP, self._handle, self._watched)

    def start(self, bucket: int, gradients: Sequence[Any]) -> None:
        self._find_rows(bucket, gradients)
        run_op(START_ALL_REDUCE, self._handle, gradients, bucket)

    def wait(self, bucket: int, gradients: Sequence[Any]) -> None:
        run_op(WAIT, self._handle, gradients, bucket)

    def finish(self, gradients: Sequence[Any]) -> None:
        """Average the last bucket once the others have arrived, and end the step."""
        self._find_rows(last := len(self.buckets) - 1, gradients)
        run_op(FINISH_STEP, self._handle, gradients, last)

    def _find_rows(self, bucket: int, gradients: Sequence[Any]) -> None:
        for number, table in enumerate(self._spec.tables):
            if table.bucket == bucket:
                run_op(FIND_ROWS, self._handle, [gradients[table.position]], number)


def _type_of(tensor: Any) -> TensorType:
    dtype = str(tensor.dtype).removeprefix("paddle.")
    return TensorType(dtype, tuple(tensor.shape))
