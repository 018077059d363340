"""Predicts the time of a collective, at sizes and numbers of ranks that were not measured."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .profile import Curve, Machine, Profile

PROFILE_VARIABLE = "PADDLE_COLLECTIVE_PROFILE"


def bus_factor(collective: str, members: int) -> float:
    """The bytes that pass a member's link for each byte of the buffer, as in nccl-tests."""
    if collective in ("broadcast", "reduce", "send"):
        return 1
    return (2 if collective == "all_reduce" else 1) * (members - 1) / members


class CostModel:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        # Noise only ever adds time, so a size counts as no slower than any larger one.
        self._curves = {
            name: (np.array(curve.bytes), np.minimum.accumulate(curve.seconds[::-1])[::-1])
            for name, curve in profile.collectives.items()
        }

    @classmethod
    def from_env(cls) -> "CostModel | None":
        if not (typed := os.environ.get(PROFILE_VARIABLE, "").strip()):
            return None
        try:
            return cls(Profile.load(Path(typed).expanduser()))
        except ValueError as error:
            raise ValueError(f"{PROFILE_VARIABLE} is set, but we {error}") from None

    @classmethod
    def of_link(cls, latency: float, bytes_per_second: float) -> "CostModel":
        """Hosts of one rank. Each message pays the latency, and nothing is known of computing."""
        size = 1 << 40

        def line(collective: str, messages: int) -> Curve:
            start = messages * latency
            transfer = size * bus_factor(collective, 2) / bytes_per_second
            return Curve((0, size), (start, start + transfer))

        curves = {"all_reduce": line("all_reduce", 2), "all_gather": line("all_gather", 1)}
        return cls(Profile(2, 2, Machine(0, 0, 0, 0), curves))

    @property
    def crosses_hosts(self) -> bool:
        return self.profile.hosts > 1

    def members(self, memory_groups: Sequence[int]) -> int:
        """How many take part in the slow part of a job's collectives: its hosts, or its ranks."""
        return len(set(memory_groups)) if self.crosses_hosts else len(memory_groups)

    def seconds(self, collective: str, nbytes: float, members: int | None = None) -> float:
        """Each member talks to every other, and passes on its share of the bus's bytes."""
        measured = self.profile.hosts if self.crosses_hosts else self.profile.ranks
        members = members or measured
        sizes, times = self._curves[collective]
        latency = times[0]
        nbytes *= bus_factor(collective, members) / bus_factor(collective, measured)
        beyond = max(0, nbytes - sizes[-1]) * (times[-1] - latency) / sizes[-1]
        transfer = np.interp(nbytes, sizes, times) + beyond - latency
        return float(latency * (members - 1) / (measured - 1) + transfer)
