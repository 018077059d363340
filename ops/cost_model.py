"""Predicts the time of a collective, at sizes and numbers of ranks that were not measured."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ._core import MESSAGE_BYTES, way_between_hosts
from .profile import Machine, Profile

PROFILE_VARIABLE = "PADDLE_COLLECTIVE_PROFILE"


def bus_factor(collective: str, members: int) -> float:
    """The bytes that pass a member's link for each byte of the buffer, as in nccl-tests."""
    if collective in ("broadcast", "reduce", "send"):
        return 1
    return (2 if collective == "all_reduce" else 1) * (members - 1) / members


class _Link(NamedTuple):
    """One curve, parted into the time of a message and the times of a member's bytes."""

    latency: float
    sent: np.ndarray
    seconds: np.ndarray


class CostModel:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        # Noise only ever adds time, so a size counts as no slower than any larger one.
        self._curves = {
            name: (np.array(curve.bytes), np.minimum.accumulate(curve.seconds[::-1])[::-1])
            for name, curve in profile.collectives.items()
        }
        self._measured = profile.hosts if self.crosses_hosts else profile.ranks
        self._links = {name: self._link(name) for name in self._curves}

    @classmethod
    def from_env(cls) -> "CostModel | None":
        if not (typed := os.environ.get(PROFILE_VARIABLE, "").strip()):
            return None
        try:
            return cls(Profile.load(Path(typed).expanduser()))
        except ValueError as error:
            raise ValueError(f"{PROFILE_VARIABLE} is set, but we {error}") from None

    @property
    def crosses_hosts(self) -> bool:
        return self.profile.hosts > 1

    def members(self, memory_groups: Sequence[int]) -> int:
        """How many take part in the slow part of a job's collectives: its hosts, or its ranks."""
        return len(set(memory_groups)) if self.crosses_hosts else len(memory_groups)

    def seconds(self, collective: str, nbytes: float, members: int | None = None) -> float:
        """For a collective that the profile lacks, all_gather's times stand in."""
        members = members or self._measured
        name = collective if collective in self._curves else "all_gather"
        if members == self._measured or collective == "send":
            sizes, times = self._curves[name]
            return float(times[0] + _extended(nbytes, sizes, times - times[0]))
        link = self._links[name]
        messages, sent = self._way(collective, nbytes, members, self.message_bytes)
        return float(link.latency * messages + _extended(sent, link.sent, link.seconds))

    @cached_property
    def message_bytes(self) -> int:
        """What the link between hosts could carry in the time that a message takes anyway."""
        link = self._links.get("all_reduce")
        if not (link and self.crosses_hosts and link.seconds[-1] > 0):
            return MESSAGE_BYTES
        return int(np.clip(link.latency * link.sent[-1] / link.seconds[-1], 1 << 10, 1 << 20))

    def _link(self, collective: str) -> _Link:
        sizes, times = self._curves[collective]
        ways = [self._way(collective, size, self._measured) for size in sizes]
        messages, sent = np.transpose(ways)
        latency, order = times[0] / messages[0], np.argsort(sent, kind="stable")
        moving = np.maximum.accumulate(np.maximum(times - latency * messages, 0)[order])
        return _Link(latency, sent[order], moving)

    def _way(
        self, collective: str, nbytes: float, members: int, message_bytes: int = MESSAGE_BYTES
    ) -> tuple[float, float]:
        """The messages that a member waits for in turn, and the bytes that it sends."""
        if self.crosses_hosts:
            return way_between_hosts(collective, int(nbytes), members, message_bytes)
        return members - 1, nbytes * bus_factor(collective, members)


class LinkModel(CostModel):
    """Hosts of one rank. Nothing is known of computing."""

    def __init__(self, latency: float, bytes_per_second: float) -> None:
        super().__init__(Profile(2, 2, Machine(0, 0, 0, 0), {}))
        self._latency, self._rate = latency, bytes_per_second

    def seconds(self, collective: str, nbytes: float, members: int | None = None) -> float:
        messages, sent = self._way(collective, nbytes, members or 2)
        return messages * self._latency + sent / self._rate


def _extended(nbytes: float, sizes: np.ndarray, times: np.ndarray) -> float:
    beyond = max(0, nbytes - sizes[-1]) * times[-1] / sizes[-1]
    return float(np.interp(nbytes, sizes, times) + beyond)
