"""Averages a dygraph model's gradients, bucket by bucket, while its backward pass runs."""

import functools
import operator
import re
import weakref
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import paddle

from ....ops import CommunicationError
from ...errors import TranspileError
from ...ir.sparse import dense_gradient
from ...rewriters.grad_all_reduce.eager import Exchange
from .groups import job
from .sparse import average_rows

_IS_FROZEN = operator.attrgetter("stop_gradient")
# Our ops advise what a static program would do.
_ADVICE = {
    r"call broadcast_parameters\(plan\) on every rank; .*? is the plan": (
        "call paddle.distributed.broadcast on each parameter, on every rank"
    ),
    r"If ranks have different numbers of batches, take .*?join\(plan\):`\.": (
        "Give every rank as many batches, as DistributedBatchSampler does, and call backward() on "
        "all alike."
    ),
}

# The ids of the parameters whose gradients have not changed since they were averaged.
averaged: set[int] = set()


class _Round:
    """One exchange of all gradients."""

    def __init__(self, buckets: list[list[int]]) -> None:
        self.lacking = list(map(len, buckets))  # by bucket, the gradients that are not ready
        self.sent: list[list[Any]] = []  # by bucket
        self.stand_ins: dict[int, Any] = {}  # by position, for those that this rank lacks
        self.waited = 0
        self.is_spoiled = False  # by a gradient that has changed after it was sent
        self.error: BaseException | None = None


class Reducer:
    def __init__(
        self,
        parameters: Mapping[str, Any],
        tables: Collection[str] = (),
        sparse: Collection[str] = (),
        bucket_bytes: int | None = None,
    ) -> None:
        self._all = {n: each for n, each in [*parameters.items()][::-1] if 0 not in each.shape}
        self._settings = tables, sparse, bucket_bytes
        self.ids = frozenset(map(id, self._all.values()))
        self.has_sparse = bool(sparse)
        self.feeds: list[int] = []
        self.touched: set[str] = set()  # by the present backward pass
        self._hooked: set[str] = set()
        self._others = list(self._all.values())  # frozen so far
        self._round: _Round | None = None
        self._parameters: list[Any] = []
        weakref.finalize(self, averaged.difference_update, self.ids)
        self.take_in_unfrozen()

    def take_in_unfrozen(self) -> None:
        """One that is frozen later stays, as a parameter with no gradient."""
        if all(map(_IS_FROZEN, self._others)):
            return
        tables, sparse, bucket_bytes = self._settings
        new = {name for name, each in self._all.items() if not each.stop_gradient} - self._hooked
        self._hooked |= new
        trained = {name: each for name, each in self._all.items() if name in self._hooked}
        for name, each in trained.items():
            if not each.is_floating_point():
                raise TranspileError(f"`{name}` is {each.dtype}, and only floats can be averaged.")
        assert job.cluster
        self._exchange = exchange = Exchange(trained, tables, sparse, job.cluster, bucket_bytes)
        self._names, self._parameters = list(trained), list(trained.values())
        self._others = [each for name, each in self._all.items() if name not in self._hooked]
        self._in_buckets = [[self._parameters[at] for at in each] for each in exchange.buckets]
        self._sparse = [at for at, name in enumerate(trained) if name in sparse]
        self._bucket_of = {
            self._names[at]: number for number, each in enumerate(exchange.buckets) for at in each
        }
        # With the last bucket: for each parameter whether it has a gradient, and `is_spoiled`.
        self._flags = paddle.ones([len(trained) + 1], exchange.last_dtype)
        self._all_set = self._flags.numpy()
        last = len(exchange.buckets) - 1
        for name in new:
            # Nothing waits for the last bucket but the end, so no Python need run for it.
            is_last = self._bucket_of.get(name, last) == last
            hook = self.touched.add if is_last else functools.partial(_note, weakref.ref(self))
            trained[name]._register_backward_hook(functools.partial(hook, name))

    # A backward pass.

    def send_early(self) -> None:
        self._round = _Round(self._exchange.buckets)

    def note_ready(self, name: str) -> None:
        is_new = name not in self.touched
        self.touched.add(name)
        if not (round_ := self._round) or round_.error:
            return
        round_.is_spoiled |= self._bucket_of[name] < len(round_.sent)
        round_.lacking[self._bucket_of[name]] -= is_new
        try:
            while (
                len(round_.sent) + 1 < len(round_.lacking) and not round_.lacking[len(round_.sent)]
            ):
                self._start_next(round_)
        except BaseException as error:  # which Paddle would turn into an OSError
            round_.error = error

    def stop_sending_early(self) -> None:
        """A backward pass inside this one, as for recompute, may add to any gradient again."""
        if (round_ := self._round) and not round_.error:
            round_.lacking = [-1] * len(round_.lacking)
            try:
                self._wait(round_)
            except BaseException as error:
                round_.error = error

    def end_pass(self, averages: bool) -> None:
        round_, self._round = self._round, None
        if touched := self.touched.copy():
            # Not the others: wrappers may share some layers, and each have its own too.
            averaged.difference_update(
                self.ids if averages else (id(self._all[n]) for n in touched)
            )
            if averages:
                self.average(round_, touched)

    def average(self, round_: _Round | None = None, touched: Set[str] = frozenset()) -> None:
        with _advising():
            if round_ and round_.error:
                raise round_.error
            # The mean of gradients that are partly averaged is still the mean.
            while self._parameters and self._finish(round_ or _Round(self._exchange.buckets)):
                round_ = None
        # Paddle remembers which it has cleared, and would overwrite those and not add to them.
        for name in self._hooked - touched if len(touched) < len(self._hooked) else ():
            self._all[name]._unset_fake_empty()
        averaged.update(self.ids)

    def _gradients(self, round_: _Round) -> list[Any]:
        """Of the next bucket."""
        number = len(round_.sent)
        if number == 0:
            self._exchange.begin_step(self.feeds)
        gradients: list[Any] = paddle.base.core.eager.get_all_grads(self._in_buckets[number])
        for place, each in enumerate(gradients):
            if each is None or not (each.is_dense() and each.is_contiguous()):
                at = self._exchange.buckets[number][place]
                gradients[place] = round_.stand_ins[at] = self._stand_in(at)
        return gradients

    def _start_next(self, round_: _Round) -> None:
        self._exchange.start(len(round_.sent), gradients := self._gradients(round_))
        round_.sent.append(gradients)

    def _has_gradient(self, at: int) -> bool:
        parameter = self._parameters[at]
        return not parameter.stop_gradient and parameter._grad_ivar() is not None

    def _stand_in(self, at: int) -> Any:
        parameter = self._parameters[at]
        if self._has_gradient(at):
            return dense_gradient(parameter).contiguous().clone()
        return paddle.zeros(parameter.shape, parameter.dtype)

    def _wait(self, round_: _Round) -> None:
        while round_.waited < len(round_.sent):
            self._exchange.wait(round_.waited, round_.sent[round_.waited])
            round_.waited += 1

    def _finish(self, round_: _Round) -> bool:
        """Returns whether any rank needs another round."""
        while len(round_.sent) + 1 < len(self._in_buckets):
            self._start_next(round_)
        gradients, flags = self._gradients(round_), self._all_set.copy()
        flags[-1] *= round_.is_spoiled
        for at in (*round_.stand_ins, *self._sparse):
            flags[at] *= self._has_gradient(at)
        self._flags.get_tensor().set(flags, paddle.CPUPlace())
        self._wait(round_)
        self._exchange.finish([*gradients, self._flags])
        if (flags := self._flags.numpy())[-1]:
            return True
        for at, mean in round_.stand_ins.items():
            if flags[at] and not (parameter := self._parameters[at]).stop_gradient:
                parameter.clear_gradient(False)
                parameter.grad = mean
        for at in self._sparse:
            if flags[at]:
                assert job.ranks
                average_rows(self._parameters[at], job.ranks)
        return False


def _note(reducer: "weakref.ref[Reducer]", name: str) -> None:
    if alive := reducer():
        alive.note_ready(name)


@contextmanager
def _advising() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("(Unavailable)"):
            raise
        text = re.sub(r"^\(Unavailable\) |\s*\(at \S+:\d+\)\s*$", "", str(error))
        for static, eager in _ADVICE.items():
            text = re.sub(static, eager, text)
        raise CommunicationError(text) from None
