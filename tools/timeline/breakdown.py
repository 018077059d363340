"""Where the time of a program's steps went. Times are microseconds."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .intervals import Intervals
from .traces import Collective, Trace

# Paddle compiles a program in its first run, and the next few still grow its memory.
_WARM_UP_STEPS = 3


class Shares(NamedTuple):
    """Of one rank's mean step. They add up to it, and `hidden` runs beside the first two."""

    compute: float
    between: float  # outside the program: loading data, logging, evaluating
    exposed: float  # blocked while data moved
    waiting: float  # blocked until the last rank arrived
    hidden: float

    @property
    def step(self) -> float:
        return sum(self[:4])


class Transfer(NamedTuple):
    """Collectives of one kind, such as those of a bucket."""

    name: str
    bucket: int
    parameters: list[str]
    times: int
    nbytes: float
    moving: float  # the median, from the last rank's arrival
    exposed: float  # of a mean step


class Straggler(NamedTuple):
    rank: int
    lag: float  # how much longer it works than the median of the others, in a median step
    mean_lag: float
    is_between_steps: bool


class Spans(NamedTuple):
    """One rank's part of one step."""

    step: tuple[float, float]
    waits: list[tuple[float, float]]
    moving: list[tuple[float, float, Collective]]


@dataclass
class Breakdown:
    terms: list[str]
    steps: int
    ranks: dict[int, Shares]
    transfers: list[Transfer]
    straggler: Straggler | None
    typical_step: int
    typical: dict[int, Spans]
    has_every_rank: bool

    @property
    def mean(self) -> Shares:
        return Shares(*np.mean(list(self.ranks.values()), axis=0))

    def term(self, start: str) -> str:
        """What follows it in the plan, such as the backend's name."""
        return next((each.removeprefix(start) for each in self.terms if each.startswith(start)), "")


def break_down(traces: list[Trace]) -> list[Breakdown]:
    """One for each program of which the ranks have steps in common, the busiest first."""
    last_arrivals: dict[tuple[str, int], float] = defaultdict(lambda: -np.inf)
    for trace in traces:
        for name, channel in trace.channels.items():
            for each in channel.collectives:
                key = name, each.number
                last_arrivals[key] = max(last_arrivals[key], each.arrived)
    ranks = [_Rank(trace, last_arrivals) for trace in traces]
    names = dict.fromkeys(name for trace in traces for name in trace.channels)
    found = filter(None, (_program(name, ranks, len(traces[0].ranks)) for name in names))
    return sorted(found, key=lambda each: -each.steps)


class _Rank:
    def __init__(self, trace: Trace, last_arrivals: dict[tuple[str, int], float]) -> None:
        self.number, self.channels = trace.rank, trace.channels
        self.waits = Intervals(trace.waits)
        # No data moves before the last rank has arrived.
        self.moving = {
            name: [
                (min(max(each.begin, last_arrivals[name, each.number]), each.end), each.end, each)
                for each in channel.collectives
            ]
            for name, channel in trace.channels.items()
        }
        everything = [*itertools.chain(*self.moving.values())]
        self.busy = Intervals(span[:2] for span in everything)
        self.held_up = self.waits & Intervals((each.begin, begin) for begin, _, each in everything)

    def steps(self, channel: str) -> dict[int, tuple[float, float, float]]:
        """When the step before ended, and when each began and ended."""
        steps = self.channels[channel].steps if channel in self.channels else []
        return {
            step.number: (before.end, step.begin, step.end)
            for before, step in itertools.pairwise(steps)
            if step.number == before.number + 1 and before.end <= step.begin < step.end
        }


def _program(channel: str, everyone: list[_Rank], size: int) -> Breakdown | None:
    steps = {rank: own for rank in everyone if (own := rank.steps(channel))}
    numbers = sorted(set.intersection(*map(set, steps.values()))) if steps else []
    numbers = [number for number in numbers if number > _WARM_UP_STEPS] or numbers
    if not numbers:
        return None
    times = {rank: np.array([own[number] for number in numbers]) for rank, own in steps.items()}
    first = next(iter(times))
    lengths = times[first][:, 2] - times[first][:, 0]
    # Under some rewriters most steps send nothing, and one that does shows more.
    sends = Intervals(span[:2] for span in first.moving[channel]).within(times[first][:, 1:]) > 0
    candidates = np.flatnonzero(sends) if sends.any() else np.arange(len(numbers))
    typical = candidates[np.argsort(lengths[candidates])[len(candidates) // 2]]
    terms = first.channels[channel].terms
    return Breakdown(
        terms,
        len(numbers),
        {rank.number: _shares(rank, own) for rank, own in times.items()},
        _transfers(channel, terms, times),
        _straggler(times),
        numbers[typical],
        {rank.number: _spans(rank, channel, *own[typical, 1:]) for rank, own in times.items()},
        has_every_rank=len(everyone) >= size,
    )


def _own_time(rank: _Rank, pairs: np.ndarray) -> np.ndarray:
    return np.asarray(pairs[:, 1] - pairs[:, 0] - rank.waits.within(pairs))


def _shares(rank: _Rank, times: np.ndarray) -> Shares:
    whole = times[:, ::2]
    waiting = rank.held_up.within(whole).mean()
    return Shares(
        compute=_own_time(rank, times[:, 1:]).mean(),
        between=_own_time(rank, times[:, :2]).mean(),
        exposed=rank.waits.within(whole).mean() - waiting,
        waiting=waiting,
        hidden=(rank.busy.within(whole) - (rank.busy & rank.waits).within(whole)).mean(),
    )


def _straggler(times: dict[_Rank, np.ndarray]) -> Straggler | None:
    """It goes by each rank's own clock, so it does not depend on how well they agree."""
    if len(times) < 2:
        return None
    own = np.array([_own_time(rank, each[:, ::2]) for rank, each in times.items()])
    between = np.array([_own_time(rank, each[:, :2]) for rank, each in times.items()])
    slowest = int(own.mean(axis=1).argmax())
    lags, lags_between = (
        each[slowest] - np.median(np.delete(each, slowest, axis=0), axis=0)
        for each in (own, between)
    )
    is_between = bool(lags_between.mean() > lags.mean() / 2)
    return Straggler([*times][slowest].number, np.median(lags), lags.mean(), is_between)


def _transfers(channel: str, terms: list[str], times: dict[_Rank, np.ndarray]) -> list[Transfer]:
    parameters = defaultdict(list)
    for term in terms:
        name, found, bucket = term.rpartition(" in bucket ")
        parameters[bucket if found else None].append(name)
    rows = defaultdict(list)
    for rank, own in times.items():
        spans = [each for each in rank.moving[channel] if own[0, 0] <= each[1] <= own[-1, 2]]
        exposed = rank.waits.within(np.array([each[:2] for each in spans]).reshape(-1, 2))
        for (begin, end, each), blocked in zip(spans, exposed, strict=True):
            rows[each.bucket < 0, each.bucket, each.name].append(
                (each.nbytes, end - begin, blocked)
            )
    steps = sum(map(len, times.values()))
    transfers = []
    for (_, number, name), found_rows in sorted(rows.items()):
        sizes, moving, blocked = np.transpose(found_rows)
        count = round(len(sizes) / len(times))
        figures = np.median(sizes), np.median(moving), blocked.sum() / steps
        transfers.append(Transfer(name, number, parameters[str(number)], count, *figures))
    return transfers


def _spans(rank: _Rank, channel: str, begin: float, end: float) -> Spans:
    waits = (rank.waits & Intervals([(begin, end)])).pairs.tolist()
    return Spans(
        (begin, end), waits, [each for each in rank.moving[channel] if begin <= each[1] <= end]
    )
