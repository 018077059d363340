"""The form of a manifest's content. A right checksum shows only that nothing changed it later."""

import re
from collections.abc import Callable
from typing import Any

PART_FILE = re.compile(r"(shared|replica-[0-9]{1,18})\.[0-9]{1,18}\.safetensors")
_KEY = re.compile(
    r"generator|(variable|snapshot|outer_velocity|unit)/.+"
    r"|(shard|accumulated|residual|server_residual|velocity|factor)/[0-9]{1,18}/.+",
    re.DOTALL,
)
_MAX_COUNT = 2**48


def wrong_entry(content: dict[str, Any]) -> str | None:
    """The first that is missing, or is not as a save writes it."""
    checks: dict[str, Callable[[Any], bool]] = {
        "rewriter": lambda value: isinstance(value, str),
        "meets": lambda value: isinstance(value, bool),
        "replicas": lambda value: _is_count(value, 1),
        "threads": lambda value: _is_count(value, 1),
        "steps": _is_count,
        "accumulate_steps": lambda value: _is_count(value, 1),
        "model": lambda value: isinstance(value, dict),
        "extra": lambda value: isinstance(value, dict),
        "finite": lambda value: isinstance(value, bool),
        "earlier": _are_texts,
        "unset": _are_texts,
        "scheduler": _is_scheduler,
        "parts": lambda value: _are_parts(value, content["replicas"]),
        "codec": lambda value: _is_codec(value, content["replicas"]),
    }
    wrong = (key for key, check in checks.items() if key not in content or not check(content[key]))
    return next(wrong, None)


def are_tensor_sizes(sizes: object) -> bool:
    return isinstance(sizes, dict) and all(
        _KEY.fullmatch(key) and _is_count(size) for key, size in sizes.items()
    )


def _is_count(value: object, least: int = 0) -> bool:
    return type(value) is int and least <= value <= _MAX_COUNT


def _are_texts(texts: object) -> bool:
    return isinstance(texts, list) and all(isinstance(each, str) for each in texts)


def _is_scheduler(scheduler: object) -> bool:
    match scheduler:
        case {"class": str(), "state": dict(), "also": dict(), **others}:
            return isinstance(others.get("variable"), str | None)
    return scheduler is None


def _are_parts(owners: object, replicas: int) -> bool:
    return (
        isinstance(owners, dict)
        and len(owners) == replicas + 1
        and owners.keys() == {"shared", *(f"replica-{each}" for each in range(replicas))}
        and all(isinstance(parts, list) and all(map(_is_part, parts)) for parts in owners.values())
    )


def _is_part(part: object) -> bool:
    match part:
        case {"file": str(file), "bytes": size, "xxh3": str(), **others} if _is_count(size):
            return bool(PART_FILE.fullmatch(file)) and are_tensor_sizes(others.get("tensors", {}))
    return False


def _is_codec(codec: object, replicas: int) -> bool:
    match codec:
        case {"name": str(), "setting": _, "steps": steps, "workers": [*workers], "buckets": _}:
            if not all(isinstance(worker, list) and worker for worker in workers):
                return False
            members = [replica for worker in workers for replica in worker]
            return all(map(_is_count, [steps, *members])) and sorted(members) == [*range(replicas)]
    return codec is None
