"""The text of `Plan.explain()`."""

from collections.abc import Iterator, Sequence

from ..analysis.roles import Role
from .spec import Spec

_MAX_NAMES_SHOWN = 4


def explain(spec: Spec) -> Iterator[str]:
    options = ", ".join(f"{option}={value}" for option, value in spec.options.items())
    yield f"{spec.rewriter}({options}) on {count(len(spec.backend.hosts), 'rank')}"
    yield f"  backend      {spec.backend_name}"
    if spec.backend.on_gpu:
        yield "    our own ops, which have so far run only on a simulator of a GPU"
    yield f"  fingerprint  {spec.fingerprint}"
    if spec.replicas == 1:
        yield "  each update  nothing is sent"
    else:
        yield f"  at start-up  broadcast {count(len(spec.state.broadcast), 'variable')} from rank 0"
        yield from spec.explain_traffic()
    yield from _weighting(spec)
    yield from _packing(spec)
    yield from spec.explain_more()
    for role in Role if spec.replicas > 1 else ():
        if role.is_local and (names := spec.state.with_role(role)):
            yield f"  stays local  {some(names)} ({role.value})"


def _weighting(spec: Spec) -> Iterator[str]:
    if spec.weighting is None or spec.replicas * spec.accumulate_steps == 1:
        return
    yield f"  weight       {spec.weighting.text}"
    if spec.batch_norms:
        yield f"  BatchNorm    over all replicas, in {count(len(spec.batch_norms), 'layer')}"
    obstacles = spec.weighting.obstacles
    if spec.accumulate_steps > 1 and spec.weighting.looks_across:
        obstacles += ("what looks across replicas sees one run, not all that are accumulated.",)
    for obstacle in obstacles:
        yield f"  unlike one process: {obstacle}"


def _packing(spec: Spec) -> Iterator[str]:
    codec, packing = spec.codec, spec.packing
    if not (codec and packing and (after := sum(packing.packed_bytes))):
        return
    before = sum(spec.state.types[name].nbytes for name in packing.names)
    when = f" after step {codec.warmup_steps:,}" if codec.warmup_steps else ""
    copies = codec.copies(members := packing.setup.members)
    to_all = f", which each of {members} sends to all" if copies > 1 else ""
    traffic = f"{copies * after / before:.2%} of the traffic"
    yield f"  {codec.name:<12} {before:,} bytes become {after:,}{when}{to_all}: {traffic}"
    if packing.state_size:
        holders = "the first rank of each host" if any(spec.backend.hosts) else "each replica"
        yield f"    {holders} keeps {size(2 * 4 * packing.state_size)} for what is unsent"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:,.1f} KiB"


def some(names: Sequence[str]) -> str:
    hidden = len(names) - _MAX_NAMES_SHOWN
    return ", ".join(names[:_MAX_NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")
