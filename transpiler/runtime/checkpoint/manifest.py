"""The form of a manifest's content. A right checksum shows only that nothing changed it later."""

import itertools
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ...codecs.packing import PIECE_KINDS

PART_FILE = re.compile(r"(shared|replica-[0-9]{1,18})\.[0-9]{1,18}\.safetensors")
# These have the first of their values in their keys.
_PIECES = "|".join(("shard", "accumulated", *PIECE_KINDS))
_KEY = rf"(?s)\A(generator|({_PIECES})/[0-9]{{1,18}}/.+|(?!({_PIECES})/)[a-z_]+/.+)\Z"

_Count = Annotated[int, Meta(ge=0, le=2**48)]
_Positive = Annotated[int, Meta(ge=1, le=2**48)]


class _Part(Struct):
    file: Annotated[str, Meta(pattern=rf"\A{PART_FILE.pattern}\Z")]
    bytes: _Count
    xxh3: str
    tensors: dict[Annotated[str, Meta(pattern=_KEY)], _Count] = {}


class _Scheduler(Struct, rename={"kind": "class"}):
    kind: str
    state: dict[str, Any]
    also: dict[str, Any]
    variable: str | None = None


class _Codec(Struct):
    name: str
    setting: Any
    steps: _Count
    workers: list[Annotated[list[_Count], Meta(min_length=1)]]
    buckets: Any


class _Content(Struct):
    rewriter: str
    meets: bool
    replicas: _Positive
    threads: _Positive
    steps: _Count
    accumulate_steps: _Positive
    model: dict[str, Any]
    extra: dict[str, Any]
    finite: bool
    earlier: list[str]
    unset: list[str]
    scheduler: _Scheduler | None
    parts: dict[str, list[_Part]]
    codec: _Codec | None


def fault_in(content: dict[str, Any]) -> str | None:
    try:
        read = msgspec.convert(content, _Content)
    except (msgspec.ValidationError, UnicodeError) as fault:
        return f"{fault!s:.200}"
    replicas = range(min(read.replicas, len(read.parts)))
    if read.parts.keys() != {"shared", *(f"replica-{each}" for each in replicas)}:
        return "`parts` does not have each replica's"
    if read.codec and sorted(itertools.chain(*read.codec.workers)) != [*replicas]:
        return "the codec's `workers` do not have each replica once"
    return None


def are_keys(sizes: dict[str, int]) -> bool:
    return all(re.match(_KEY, key) for key in sizes)
