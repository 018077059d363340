"""What an algorithm does outside its steps. One with only state in the table needs none of it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from ..ir import Program
from ..ir.graph import Graph, TensorType
from ..rewrite.emitter import Emitter
from .plan import Plan

if TYPE_CHECKING:
    from .job import Job

Piece = tuple[str, int, NDArray[Any]]  # some of a variable's values, from that one on


class Shards:
    """This rank's part of the state that is sharded."""

    types: Mapping[str, TensorType] = {}  # whole, and in the dtype in which it is kept

    def ranges(self) -> dict[str, range]:
        return {}

    def settle(self) -> None:
        """Take in what the script has put in the scope. All ranks call it together."""

    def read(self) -> Iterator[Piece]:
        yield from ()

    def load(self, batches: Iterable[list[Piece]]) -> None:
        """What they leave out becomes zeros."""


class Hooks:
    # These add ops: to the startup program, or to a small one of their own.

    def start_up(self, emit: Emitter) -> None:
        """Once the state has been created."""

    def after_broadcast(self, emit: Emitter, root: int) -> None:
        """Of all state, from that rank."""

    def finish_join(self, emit: Emitter) -> None:
        """With `Capability.JOIN`: serve the other ranks until all have run out of data."""
        raise NotImplementedError

    # For state that is `Placement.AVERAGED`, which a script may set between two steps.

    def expect_changes(self, plan: Plan, scope: Any) -> None:
        """Just before it does."""

    def note_changes(self, job: "Job") -> None:
        """Look for what it has set."""

    def accept_changes(self, job: "Job") -> None:
        """The last change was ours."""

    # These raise to refuse a run.

    def check_fetches(self, plan: Plan, program: Program, fetch_list: Sequence[Any]) -> None:
        """Of the plan's main program."""

    def check_other(self, plan: Plan, graph: Graph, scope: Any) -> None:
        """A program without the plan's ops, in one of its scopes."""

    def after_library_run(self, plan: Plan, scope: Any) -> None:
        """Of the main program, where Paddle's ops carry out the plan."""

    def shards(self, job: "Job") -> Shards:
        return Shards()
