"""What `transpile()` returns."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...ops.cluster import Cluster
from ..ir import Program
from ..plan.explain import explain
from ..plan.spec import Spec
from ..rewrite.kernels import Kernels, explain_kernels

if TYPE_CHECKING:
    from .elastic.places import Places
    from .hooks import Hooks


@dataclass
class Life:
    """What a plan has done in one scope, since its startup program last ran there."""

    checkpoints: list[str] = field(default_factory=list)
    watch: object = None  # of writes.py
    errands: dict[object, tuple[Any, Program]] = field(default_factory=dict)  # of Job.run_often
    # Only where Paddle's ops serve.
    runs: int = 0
    is_in_run: bool = False
    of_algorithm: Any = None


@dataclass(repr=False, eq=False)
class Plan:
    """What `transpile()` did, with this rank's programs."""

    rank: int
    startup_program: Program
    main_program: Program
    # The other fields are for this package.
    spec: Spec
    hooks: "Hooks"
    cluster: Cluster
    key: str | None  # names it within this process; None if the programs were left as they were
    timeout: float
    void: bool = False  # public: elastic() will repeat the present step
    places: "Places | None" = None  # with min_ranks
    is_for_cpu: bool = True
    kernels: Kernels = field(default_factory=Kernels)
    tuning: dict[str, str] = field(default_factory=dict)  # what was done to the process, by part
    scopes: set[int] = field(default_factory=set)  # the addresses of those that it has started in
    lives: dict[int, Life] = field(default_factory=dict)  # by the same addresses

    def life_in(self, scope: Any) -> Life:
        return self.lives.setdefault(scope.raw_address(), Life())

    @property
    def size(self) -> int:
        """The number of ranks; inside `elastic()`, of those that are present."""
        return self.cluster.size

    @property
    def buckets(self) -> tuple[tuple[str, ...], ...]:
        """The parameters whose gradients travel together, in the order in which they are sent."""
        return tuple(bucket.parameters for bucket in self.spec.buckets)

    @property
    def fingerprint(self) -> str:
        """A hash of all that must be equal on every rank."""
        return self.spec.fingerprint

    def explain(self) -> str:
        kernels = explain_kernels(self.kernels, self.main_program)
        tuning = (f"  {part:<12} {text}" for part, text in self.tuning.items())
        return "\n".join([*explain(self.spec), *kernels, *tuning])

    def __repr__(self) -> str:
        return f"<Plan {self.fingerprint} of rank {self.rank} of {self.size}>"


class PlanOfStep:
    """Stands for the plan of a compiled step, which has a scope of its own."""

    optimizer: Any
    # Gives that plan and that scope, in static mode, and in step with the script's own objects.
    between_steps: Callable[[], AbstractContextManager[tuple[Plan, Any]]]

    def require_all_in_scope(self) -> None:
        """Raises if the step has state that a checkpoint would lack."""
        raise NotImplementedError
