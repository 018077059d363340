"""The rewriters whose replicas are threads."""

import os
from collections.abc import Iterable

from ...ops.cluster import ALONE, Cluster, under_launcher, whole_number
from ...ops.settings import choose_threads
from ..analysis import TrainingGraph
from ..buckets import Bucket, fill_buckets
from ..compression import Compression, codec_of
from ..decisions import Exchange, Options
from ..editor import Editor
from ..errors import TranspileError, checking_arguments
from ..tuning import Fabric, bucket_limit
from .collective import MAX_COUNT, Choices
from .grad_all_reduce import GradAllReduce

TRANS_MODES = ("all_reduce", "all_reduce_xpu", "fuse_all_reduce", "all_gather")
# Each one adds a copy of the update to the program, and of the gradients to every replica.
MAX_TURNS = 256


class _Threaded(GradAllReduce):
    def __init__(
        self,
        nrings: int,
        threads: int | None,
        compression: Compression,
        backend: str | None,
        timeout: float | None,
    ) -> None:
        super().__init__(nrings, compression=compression, backend=backend, timeout=timeout)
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

    def _buckets(self, training: TrainingGraph, fabric: Fabric, most: int) -> list[Bucket]:
        limit = bucket_limit(training, fabric, codec_of(self.compression), most)
        return fill_buckets(training.gradients, limit, most)


class SingleProcessMultiThread(_Threaded):
    """Average gradients over the threads of this process, and of any other ranks.

    PADDLE_FUSE_ALLREDUCE=0 sends each gradient alone. PADDLE_LOSS_SCALE=0 adds them up instead.

    Args:
        threads: Replicas in each rank. Defaults to the selected GPUs, or CPU_NUM, or 1.
            With more than one, train through `Replicas`.
        backend, timeout: As for `GradAllReduce`.
    """

    mode = "single_process_multi_thread"

    def __init__(
        self,
        *,
        threads: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(1, threads, None, backend, timeout)
        self.fuse_allreduce = _switch("PADDLE_FUSE_ALLREDUCE")
        self.loss_scale = _switch("PADDLE_LOSS_SCALE")
        self.gpu_nums = self.threads

    def _plan(self, training: TrainingGraph, fabric: Fabric) -> Choices:
        options: Options = {
            "threads": self.threads,
            "fuse_allreduce": self.fuse_allreduce,
            "loss_scale": self.loss_scale,
        }
        buckets = self._buckets(training, fabric, MAX_COUNT if self.fuse_allreduce else 1)
        return Choices(Exchange.MEAN if self.loss_scale else Exchange.SUM, options, buckets)


class MultiThread(_Threaded):
    """Share gradients among several threads in each of several ranks.

    Args:
        nrings: An upper bound on the collectives in flight. It never changes the result.
        trans_mode: "all_reduce" and "all_reduce_xpu" average each gradient alone, and
            "fuse_all_reduce" in buckets of at most `fuse_grad_size_in_num`. "all_gather" applies
            the optimizer once for each replica's share of the mean, in replica order.
        threads: As for `SingleProcessMultiThread`.
        compression: As for `GradAllReduce`, but not with "all_gather".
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
        backend: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(nrings, threads, compression, backend, timeout)
        self.trans_mode = _trans_mode(trans_mode)
        self.fuse_grad_size_in_num = 128
        self.gpu_num = self.threads

    def _plan(self, training: TrainingGraph, fabric: Fabric) -> Choices:
        # Scripts set these attributes after they have made the rewriter.
        self.trans_mode = _trans_mode(self.trans_mode)
        options: Options = {"trans_mode": self.trans_mode, "threads": self.threads}
        most = 1
        if self.trans_mode == "fuse_all_reduce":
            with checking_arguments():
                most = whole_number(
                    "fuse_grad_size_in_num", self.fuse_grad_size_in_num, 1, MAX_COUNT
                )
        if self.trans_mode != "all_gather":
            return self._averaging(training, options, self._buckets(training, fabric, most))
        if self.compression is not None:
            raise TranspileError(
                'a codec gives the mean gradient, but trans_mode="all_gather" needs that of each '
                'replica. Use trans_mode="fuse_all_reduce", or leave out compression.'
            )
        if (replicas := len(fabric.memory_groups) * self.threads) > MAX_TURNS:
            raise TranspileError(
                f'trans_mode="all_gather" serves up to {MAX_TURNS} replicas, not {replicas}. '
                'Use trans_mode="fuse_all_reduce".'
            )
        return Choices(Exchange.TURNS, options, fill_buckets(training.gradients, 2**63))

    def _rewrite(self, editor: Editor, choices: Choices) -> None:
        if self.trans_mode != "all_gather":
            super()._rewrite(editor, choices)
            return
        with editor.step():
            editor.update_in_turns(choices.buckets)


def _switch(variable: str) -> int:
    with checking_arguments():
        return whole_number(variable, os.environ.get(variable) or 1, 0, 1)


def _trans_mode(typed: object) -> str:
    name = str(typed).strip().lower()
    if name not in TRANS_MODES:
        raise TranspileError(f"trans_mode must be one of {', '.join(TRANS_MODES)}, not {typed!r}.")
    return name
