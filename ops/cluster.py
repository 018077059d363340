"""Who is in the job, from arguments or from the launcher's environment."""

import ipaddress
import operator
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from . import launcher
from .launcher import ALONE as ALONE
from .launcher import under_launcher as under_launcher

MAX_RANKS = 4096

_NAME = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
_ENDPOINT = re.compile(
    rf"(?:\[(?P<ipv6>[\w:.%-]+)\]|(?P<name>{_NAME})):(?P<port>[0-9]{{1,5}})", re.ASCII
)


@dataclass(frozen=True)
class Cluster:
    """The ranks of a job, and which of them this process is. Making one opens no socket."""

    rank: int
    endpoints: tuple[str, ...]
    job_id: str = ""

    @property
    def size(self) -> int:
        return len(self.endpoints)

    @property
    def host_of(self) -> tuple[int, ...]:
        """Each rank's host, numbered from 0. Ranks with the same address share a host."""
        numbers: dict[str, int] = {}
        return tuple(numbers.setdefault(each, len(numbers)) for each in self.addresses)

    @property
    def addresses(self) -> list[str]:
        """Each rank's host, as its endpoint spells it."""
        return [endpoint.rpartition(":")[0].strip("[]") for endpoint in self.endpoints]

    @classmethod
    def describe(
        cls,
        rank: int | str | None = None,
        endpoints: str | Iterable[str] | None = None,
        current_endpoint: str | None = None,
    ) -> "Cluster":
        """Check the arguments, and take those that are missing from the launcher."""
        parsed = _launcher_endpoints() if endpoints is None else _parse_endpoints(endpoints)
        if rank is None and current_endpoint is None and len(parsed) > 1:
            rank = os.environ.get("PADDLE_TRAINER_ID")
            if endpoints is None:
                current_endpoint = os.environ.get("PADDLE_CURRENT_ENDPOINT")
        own = _own_rank(rank, parsed, current_endpoint)
        return cls(own, parsed, launcher.job_id())


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Read an integer, or its digits, that must lie from `low` to `high`."""
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = None
    if number is None or isinstance(value, bool) or not low <= number <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}.")
    return number


def _launcher_endpoints() -> tuple[str, ...]:
    endpoints = _parse_endpoints(launcher.endpoints())
    stated = os.environ.get("PADDLE_TRAINERS_NUM", str(len(endpoints)))
    if whole_number("PADDLE_TRAINERS_NUM", stated, 1, MAX_RANKS) != len(endpoints):
        raise ValueError(
            f"PADDLE_TRAINERS_NUM is {stated}, but PADDLE_TRAINER_ENDPOINTS lists "
            f"{len(endpoints)}. Set both for the same job."
        )
    return endpoints


def _parse_endpoints(endpoints: str | Iterable[str]) -> tuple[str, ...]:
    if isinstance(endpoints, str):
        endpoints = endpoints.split(",")
    if not isinstance(endpoints, Iterable):
        raise ValueError(
            f"endpoints must be a list or a comma-separated string, not {endpoints!r}."
        )
    typed = [endpoint for endpoint in endpoints if str(endpoint).strip()]
    if not 1 <= len(typed) <= MAX_RANKS:
        raise ValueError(f"a job needs from 1 to {MAX_RANKS} endpoints, not {len(typed)}.")
    parsed = tuple(map(_parse_endpoint, typed))
    [(commonest, count)] = Counter(parsed).most_common(1)
    if count > 1:
        raise ValueError(f"the endpoint {commonest} is repeated. Give each rank its own port.")
    return parsed


def _parse_endpoint(typed: str) -> str:
    match = _ENDPOINT.fullmatch(str(typed).strip().lower())
    if not match or not 1 <= int(match["port"]) <= 65535:
        raise ValueError(
            f"the endpoint {typed!r} needs an address and a port from 1 to 65535, "
            "as in 127.0.0.1:6170 or [::1]:6170."
        )
    host, port = match["ipv6"] or match["name"], int(match["port"])
    if host == "localhost":
        host = "127.0.0.1"
    if not match["ipv6"] and not host.replace(".", "").isdigit():
        return f"{host}:{port}"
    try:
        address = ipaddress.ip_address(host)
    except ValueError as error:
        raise ValueError(f"the endpoint {typed!r} is wrong: {error}.") from None
    if address.is_unspecified:
        raise ValueError(f"the endpoint {typed!r} names no host. Give the address that peers use.")
    return f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"


def _own_rank(rank: int | str | None, endpoints: tuple[str, ...], current: str | None) -> int:
    stated = None if rank is None else whole_number("rank", rank, 0, len(endpoints) - 1)
    if current is None:
        if stated is None and len(endpoints) > 1:
            raise ValueError("pass rank= or current_endpoint=, to say which rank this process is.")
        return stated or 0
    own = _parse_endpoint(current)
    if own not in endpoints:
        raise ValueError(
            f"current_endpoint {own} is not among the endpoints {','.join(endpoints)}."
        )
    if stated is not None and endpoints[stated] != own:
        raise ValueError(
            f"rank {stated} has the endpoint {endpoints[stated]}, but current_endpoint is {own}. "
            "Correct one of the two, or leave one out."
        )
    return endpoints.index(own)
