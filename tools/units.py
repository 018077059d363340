"""Quantities as users type them."""

import re

_NUMBER = re.compile(r"(?:[0-9]*\.)?[0-9]+(?:[eE][-+]?[0-9]+)?")

SIZES = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmg", 1)
    for ending, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
# Both signs for micro.
TIMES = {"s": 1, "ms": 1e-3, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ns": 1e-9}
# In bytes a second. A capital B is all that tells GB/s from Gb/s, so it is spelt out before lookup.
RATES = {
    prefix + ending: 1000**power / bits
    for power, prefix in enumerate(("", "k", "m", "g", "t"))
    for ending, bits in (("bit", 8), ("bit/s", 8), ("bps", 8), ("b/s", 8), ("byte/s", 1))
}


def size(name: str, typed: str, low: int, high: int) -> int:
    return round(_read(name, typed, typed, SIZES, "64MiB", low, high, "bytes"))


def seconds(name: str, typed: str) -> float:
    return _read(name, typed, typed, TIMES, "50us or 2ms", 0, 60, "seconds")


def rate(name: str, typed: str) -> float:
    spelt = re.sub(r"B(/[sS]|[pP][sS])", "byte/s", typed)
    return _read(name, typed, spelt, RATES, "10Gbit or 1.25GB/s", 1, 1e15, "bytes a second")


def _read(
    name: str,
    typed: str,
    spelt: str,
    units: dict[str, int] | dict[str, float],
    example: str,
    low: float,
    high: float,
    base_unit: str,
) -> float:
    number = _NUMBER.match(spelt := spelt.strip())
    if not number or (unit := spelt[number.end() :].lstrip().lower()) not in units:
        raise ValueError(f"{name} must be a number with a unit, such as {example}, not {typed!r}.")
    value = float(number[0]) * units[unit]
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,.0f} {base_unit}, not {typed!r}.")
    return value
