"""What `transpile()` returns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..ops.cluster import Cluster
from .analysis import Role
from .decisions import Decisions, Exchange
from .ir import Program

_MAX_NAMES_SHOWN = 4


@dataclass
class Life:
    """What a plan has done in one scope, since its startup program last ran there."""

    checkpoints: list[str] = field(default_factory=list)
    # Only where Paddle's ops serve.
    runs: int = 0
    is_in_run: bool = False
    as_left: dict[str, int] = field(default_factory=dict)


@dataclass(repr=False, eq=False)
class Plan:
    """What `transpile()` did, with this rank's programs."""

    rank: int
    startup_program: Program
    main_program: Program
    _decisions: Decisions
    _cluster: Cluster
    _key: str | None  # names it within this process; None if the programs were left as they were
    _timeout: float
    _is_for_cpu: bool = True
    _scopes: set[int] = field(default_factory=set)  # the addresses of those that it has started in
    _lives: dict[int, Life] = field(default_factory=dict)  # by the same addresses

    def _life_in(self, scope: Any) -> Life:
        return self._lives.setdefault(scope.raw_address(), Life())

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._cluster.size

    @property
    def buckets(self) -> tuple[tuple[str, ...], ...]:
        """The parameters whose gradients travel together, in the order in which they are sent."""
        return tuple(bucket.parameters for bucket in self._decisions.buckets)

    @property
    def fingerprint(self) -> str:
        """A hash of all that must be equal on every rank."""
        return self._decisions.fingerprint

    def explain(self) -> str:
        decisions = self._decisions
        options = ", ".join(f"{option}={value}" for option, value in decisions.options.items())
        lines = [
            f"{decisions.rewriter}({options}) on {_count(self.size, 'rank')}",
            f"  backend      {decisions.backend}",
            f"  fingerprint  {self.fingerprint}",
        ]
        if decisions.on_gpu:
            lines.insert(2, "    our own ops, which have so far run only on a simulator of a GPU")
        if decisions.replicas == 1:
            lines.append("  each update  nothing is sent")
            return "\n".join([*lines, *_packing(decisions), *_sharding(decisions)])
        lines.append(
            f"  at start-up  broadcast {_count(len(decisions.broadcast), 'variable')} from rank 0"
        )
        lines += (
            _meetings(decisions) if decisions.exchange is Exchange.MEET else _updates(decisions)
        )
        lines += [*_packing(decisions), *_sharding(decisions)]
        for role in Role:
            if role.is_local and (names := decisions.with_role(role)):
                lines.append(f"  stays local  {_some(names)} ({role.value})")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Plan {self.fingerprint} of rank {self.rank} of {self.size}>"


def _updates(decisions: Decisions) -> Iterator[str]:
    buckets = decisions.buckets
    gradients = _count(sum(len(bucket.parameters) for bucket in buckets), "gradient")
    total = _size(sum(bucket.nbytes for bucket in buckets))
    action = f"  each update  {decisions.exchange.value} {gradients}, {total}, "
    if decisions.exchange is Exchange.TURNS:
        yield f"{action}and apply the optimizer {decisions.replicas} times"
        return
    yield f"{action}in {_count(len(buckets), 'bucket')}"
    for number, bucket in enumerate(buckets):
        sizes = f"{_size(bucket.nbytes):>10}"
        if decisions.packing:
            sizes += f" -> {_size(decisions.packing.packed_bytes[number]):>10}"
        yield f"    bucket {number:<3} {sizes} {bucket.dtype:<8} {_some(bucket.parameters)}"
    if decisions.sparse:
        yield f"    only the rows that were used of {_some(decisions.sparse)}"


def _meetings(decisions: Decisions) -> Iterator[str]:
    total = _size(sum(decisions.types[name].nbytes for name in decisions.meeting))
    yield f"  each meeting average {_count(len(decisions.meeting), 'parameter')}, {total}"
    if decisions.options["k_steps"] != 1:
        yield "  other steps  nothing is sent"


def _packing(decisions: Decisions) -> Iterator[str]:
    if not (packing := decisions.packing) or not (after := sum(packing.packed_bytes)):
        return
    codec, before = packing.codec, sum(decisions.types[name].nbytes for name in packing.names)
    when = f" after step {codec.warmup_steps:,}" if codec.warmup_steps else ""
    # An allreduce sends about two copies, and top-k one for each member.
    copies = max(packing.members, 2) / 2 if codec.name == "topk" else 1
    to_all = f", which each of {packing.members} sends to all" if copies > 1 else ""
    traffic = f"{copies * after / before:.2%} of the traffic"
    yield f"  {codec.name:<12} {before:,} bytes become {after:,}{when}{to_all}: {traffic}"
    if "freeze_step" in decisions.options:
        yield "    refreshes of the second moments add about 1.2% of the traffic"
    if packing.rules:
        yield "    the momentum is taken before the codec, and our own op updates"
    if packing.state_size:
        holders = "the first rank of each host" if any(decisions.memory_groups) else "each replica"
        yield f"    {holders} keeps {_size(2 * 4 * packing.state_size)} for what is unsent"


def _sharding(decisions: Decisions) -> Iterator[str]:
    if not (sharding := decisions.sharding):
        return
    total, ranks = sharding.state_bytes, decisions.replicas
    where = f", swapped to {sharding.offload_dir}" if sharding.offload_dir else ", in memory"
    yield f"  sharded      a rank has {_size(total // ranks)} of {_size(total)} of state{where}"
    whole = tuple(str(number) for number, each in enumerate(sharding.scattered) if not each)
    if whole and ranks > 1:
        yield f"    other ops need the whole mean of bucket {_some(whole)}: 1.5 times its traffic"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:,.1f} KiB"


def _some(names: tuple[str, ...]) -> str:
    hidden = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
