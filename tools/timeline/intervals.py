from collections.abc import Iterable
from typing import Any

import numpy as np


class Intervals:
    """A set of moments, given as (begin, end) pairs that may overlap, or be empty."""

    def __init__(self, pairs: Iterable[Any], depth: int = 1) -> None:
        """It holds what at least `depth` of the pairs cover."""
        given = np.array([*pairs], float).reshape(-1, 2)
        edges = given[given[:, 0] < given[:, 1]].ravel()
        order = np.argsort(edges, kind="stable")
        is_inside = np.cumsum(np.where(order % 2, -1, 1)) >= depth
        self.pairs = edges[order][np.diff(is_inside, prepend=False)].reshape(-1, 2)

    def __and__(self, other: "Intervals") -> "Intervals":
        return Intervals([*self.pairs, *other.pairs], depth=2)

    def within(self, pairs: Any) -> Any:
        """How much of each pair it covers."""
        if not self.pairs.size:
            return np.zeros(len(pairs))
        so_far = np.cumsum(np.diff(self.pairs)).repeat(2)[:-1]
        covered = np.interp(pairs, self.pairs.ravel(), [0, *so_far])
        return covered[:, 1] - covered[:, 0]
