"""The rewriters whose replicas are threads."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ...ops.cluster import ALONE, Cluster, under_launcher, whole_number
from ...ops.cost_model import CostModel
from ...ops.settings import choose_threads
from ..analysis.gating import repeated_ops
from ..analysis.roles import TrainingGraph
from ..analysis.weight import Weight
from ..codecs.codec import Compression
from ..errors import TranspileError, checking_arguments
from ..ir.own_ops import Effect, OwnOp
from ..plan.buckets import Bucket, fill_buckets
from ..plan.spec import Capability, Spec
from ..plan.tuning import bucket_limit
from ..rewrite.editor import E, Editor
from ..rewrite.emitter import Emitter
from ..rewrite.paddle_emitter import PaddleEmitter, gradient_packs
from .collective import MAX_COUNT
from .grad_all_reduce.paddle_weights import Shares
from .grad_all_reduce.rewriter import AllReduceSpec, GradAllReduce
from .grad_all_reduce.step import step

GATHER_TURNS = OwnOp("gather_turns")
# Sets the gradients to one replica's share of the mean, or after the last to the mean.
TAKE_TURN = OwnOp("take_turn", Effect.MAKES_EQUAL, writes=True, numbers=("turn",))

TRANS_MODES = ("all_reduce", "all_reduce_xpu", "fuse_all_reduce", "all_gather")
# Each one adds a copy of the update to the program, and of the gradients to every replica.
MAX_TURNS = 256


@dataclass(frozen=True, kw_only=True)
class SingleProcessSpec(AllReduceSpec):
    threads: int
    fuse_allreduce: int
    loss_scale: int


@dataclass(frozen=True, kw_only=True)
class MultiThreadSpec(AllReduceSpec):
    trans_mode: str
    threads: int


class TurnsSpec(MultiThreadSpec):
    algorithm = "update_in_turns"

    def explain_traffic(self) -> Iterator[str]:
        turns = f"and apply the optimizer {self.replicas} times"
        yield f"  each update  gather {self._gradients()}, {turns}"

    def seconds(self, cost: CostModel) -> float:
        nbytes = self.replicas * sum(bucket.nbytes for bucket in self.buckets)
        return cost.seconds("all_gather", nbytes, cost.members(self.backend.hosts))


class _Threaded(GradAllReduce):
    _serves = Capability.GPU | Capability.PADDLE_OPS

    def __init__(
        self,
        nrings: int,
        threads: int | None,
        compression: Compression,
        min_ranks: int | None,
        backend: str | None,
        timeout: float | None,
    ) -> None:
        super().__init__(
            nrings, compression=compression, min_ranks=min_ranks, backend=backend, timeout=timeout
        )
        with checking_arguments():
            self.threads = choose_threads(threads)

    def _describe_cluster(
        self, rank: int | str | None, endpoints: str | Iterable[str] | None, current: str | None
    ) -> Cluster:
        if endpoints is None and not under_launcher():
            endpoints = current or ALONE
        return Cluster.describe(rank, endpoints, current)

    def _needs_own_ops(self) -> bool:
        return self.threads > 1 or super()._needs_own_ops()

    def _buckets(self, training: TrainingGraph, draft: Spec, most: int) -> list[Bucket]:
        return fill_buckets(training.gradients, bucket_limit(training, draft, most), most)


class SingleProcessMultiThread(_Threaded):
    """Average gradients over the threads of this process, and of any other ranks.

    PADDLE_FUSE_ALLREDUCE=0 sends each gradient alone. PADDLE_LOSS_SCALE=0 adds them up instead.

    Args:
        threads: Replicas in each rank. Defaults to the selected GPUs, or CPU_NUM, or 1.
            With more than one, train through `Replicas`.
        min_ranks: Refused: an elastic job has one replica in each rank.
        backend, timeout: As for `GradAllReduce`.
    """

    mode = "single_process_multi_thread"

    def __init__(
        self,
        *,
        threads: int | None = None,
        min_ranks: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(1, threads, None, min_ranks, backend, timeout)
        self.fuse_allreduce = _switch("PADDLE_FUSE_ALLREDUCE")
        self.loss_scale = _switch("PADDLE_LOSS_SCALE")
        self.gpu_nums = self.threads

    def _weigh(self, training: TrainingGraph, given: Any) -> TrainingGraph:
        if self.loss_scale:
            return super()._weigh(training, given)
        if given is not None:
            raise TranspileError(
                "with PADDLE_LOSS_SCALE=0 gradients are added up, so there is no mean to weigh. "
                "Leave out weight=, or unset that variable."
            )
        return dataclasses.replace(training, weight=Weight("none", "none: gradients are added up"))

    def _plan(self, training: TrainingGraph, draft: Spec) -> Spec:
        spec = draft.extended(
            SingleProcessSpec,
            threads=self.threads,
            fuse_allreduce=self.fuse_allreduce,
            loss_scale=self.loss_scale,
            adds_up=not self.loss_scale,
        )
        buckets = self._buckets(training, draft, MAX_COUNT if self.fuse_allreduce else 1)
        return self._with_buckets(training, spec, buckets)


class MultiThread(_Threaded):
    """Share gradients among several threads in each of several ranks.

    Args:
        nrings: An upper bound on the collectives in flight. It never changes the result.
        trans_mode: "all_reduce" and "all_reduce_xpu" average each gradient alone, and
            "fuse_all_reduce" in buckets of at most `fuse_grad_size_in_num`. "all_gather" applies
            the optimizer once for each replica's share of the mean, in replica order.
        threads: As for `SingleProcessMultiThread`.
        compression: As for `GradAllReduce`, but not with "all_gather".
        min_ranks: Refused: an elastic job has one replica in each rank.
        backend, timeout: As for `GradAllReduce`.
    """

    mode = "box"

    def __init__(
        self,
        nrings: int = 1,
        trans_mode: str = "all_reduce",
        *,
        threads: int | None = None,
        compression: Compression = None,
        min_ranks: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(nrings, threads, compression, min_ranks, backend, timeout)
        self.trans_mode = _trans_mode(trans_mode)
        self.fuse_grad_size_in_num = 128
        self.gpu_num = self.threads

    def _plan(self, training: TrainingGraph, draft: Spec) -> Spec:
        # Scripts set these attributes after they have made the rewriter.
        self.trans_mode = _trans_mode(self.trans_mode)
        options = {"trans_mode": self.trans_mode, "threads": self.threads}
        most = 1
        if self.trans_mode == "fuse_all_reduce":
            with checking_arguments():
                most = whole_number(
                    "fuse_grad_size_in_num", self.fuse_grad_size_in_num, 1, MAX_COUNT
                )
        if self.trans_mode != "all_gather":
            spec = draft.extended(MultiThreadSpec, **options)
            return self._with_buckets(training, spec, self._buckets(training, draft, most))
        if self.compression is not None:
            raise TranspileError(
                'a codec gives the mean gradient, but trans_mode="all_gather" needs that of each '
                'replica. Use trans_mode="fuse_all_reduce", or leave out compression.'
            )
        if (replicas := len(draft.backend.hosts) * self.threads) > MAX_TURNS:
            raise TranspileError(
                f'trans_mode="all_gather" serves up to {MAX_TURNS} replicas, not {replicas}. '
                'Use trans_mode="fuse_all_reduce".'
            )
        buckets = fill_buckets(training.gradients, 2**63)
        return self._with_buckets(training, draft.extended(TurnsSpec, **options), buckets)

    def _rewrite(self, editor: Editor[Emitter], spec: Any) -> None:
        if not isinstance(spec, TurnsSpec):
            return super()._rewrite(editor, spec)
        gradients = [var for bucket in editor.buckets for var in bucket.vars]
        with step(editor, spec):
            editor.at(editor.training.gradients[-1].ready).add(GATHER_TURNS, gradients)
            for turn, emit in _turns(editor, spec.replicas):
                emit.add(TAKE_TURN, gradients, turn)

    def _rewrite_with_paddle_ops(self, editor: Editor[PaddleEmitter], spec: Any) -> None:
        if not isinstance(spec, TurnsSpec):
            return super()._rewrite_with_paddle_ops(editor, spec)
        shares_of_mean = Shares(editor, spec)
        emit, ranks = editor.at(editor.training.gradients[-1].ready), spec.replicas
        writer, gathered = emit.writer, []
        for pack in gradient_packs(editor.buckets):
            share = shares_of_mean.of_update(emit.fuse(pack), pack)
            shares = writer.split(writer.all_gather(share, ranks), [pack.elements] * ranks)
            mean = functools.reduce(functools.partial(writer.binary, "add"), shares)
            gathered.append((pack, [*shares, mean]))
        for turn, emit in _turns(editor, ranks):
            for pack, vectors in gathered:
                emit.unfuse(vectors[turn], pack)


def _turns(editor: Editor[E], replicas: int) -> Iterator[tuple[int, E]]:
    """The place before each replica's copy of the update, and one after all, for the mean."""
    ops = repeated_ops(editor.training)
    yield 0, editor.at(editor.training.gradients[-1].ready)
    for turn in range(1, replicas):
        yield turn, (emit := editor.after(ops[-1]))
        emit.writer.repeat(ops)
    yield replicas, editor.after(ops[-1])


def _switch(variable: str) -> int:
    with checking_arguments():
        return whole_number(variable, os.environ.get(variable) or 1, 0, 1)


def _trans_mode(typed: object) -> str:
    name = str(typed).strip().lower()
    if name not in TRANS_MODES:
        raise TranspileError(f"trans_mode must be one of {', '.join(TRANS_MODES)}, not {typed!r}.")
    return name
