from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ....ops.cost_model import CostModel
from ...plan.explain import count, size
from ...plan.spec import Spec

# The kinds of state beside each parameter.
SNAPSHOT, VELOCITY = "snapshot", "outer_velocity"


@dataclass(frozen=True, kw_only=True)
class LocalSgdSpec(Spec):
    k_steps: int
    begin_step: int
    outer_lr: float
    outer_momentum: float

    algorithm = "local_sgd"

    @property
    def has_outer_optimizer(self) -> bool:
        return (self.outer_lr, self.outer_momentum) != (1, 0)

    @property
    def works_alone(self) -> bool:
        return self.has_outer_optimizer or super().works_alone

    def explain_traffic(self) -> Iterator[str]:
        parameters, total = count(len(self.state.averaged), "parameter"), self._bytes().total()
        yield f"  each average {parameters}, {size(total)}"
        if self.k_steps != 1:
            yield "  other steps  nothing is sent"

    def seconds(self, cost: CostModel) -> float:
        members, sizes = cost.members(self.backend.hosts), self._bytes().values()
        return sum(cost.seconds("all_reduce", nbytes, members) for nbytes in sizes) / self.k_steps

    def _bytes(self) -> Counter[str]:
        by_dtype = Counter[str]()
        for type_ in map(self.state.types.__getitem__, self.state.averaged):
            by_dtype[type_.dtype] += type_.nbytes
        return by_dtype
