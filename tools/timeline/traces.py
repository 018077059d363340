"""Reads what csrc/core/trace writes, on the first rank's clock. Times are microseconds."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...ops.cluster import MAX_RANKS

VERSION = 2
MAX_FILE_BYTES = 256 << 20

_FILE = re.compile(r"run-([0-9]{1,17})\.rank-([0-9]{1,4})\.part-([0-9]{1,9})\.json")
_LONGEST = 2**63 // 1000
# Of so many readings of the clock, only the most exact is used.
_READINGS = 10

Event = dict[str, Any]


class Step(NamedTuple):
    begin: float
    end: float
    number: int


class Collective(NamedTuple):
    begin: float
    end: float
    arrived: float
    number: int
    name: str
    bucket: int
    nbytes: int


@dataclass
class Channel:
    """One program's or communicator's part of a trace."""

    terms: list[str]
    steps: list[Step] = field(default_factory=list)
    collectives: list[Collective] = field(default_factory=list)


@dataclass
class Trace:
    rank: int
    ranks: Sequence[int] = (0,)  # of an elastic job, the members
    name: str = ""
    channels: dict[str, Channel] = field(default_factory=dict)
    waits: list[tuple[float, float]] = field(default_factory=list)
    troubles: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)  # of the members
    clock_error: float = 0  # infinite if the first rank's time never came


def find_runs(folder: Path) -> dict[int, dict[int, list[Path]]]:
    """The files by run, oldest first, then by rank and in order."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is no folder. Give the one in PADDLE_COLLECTIVE_TIMELINE.")
    matches = filter(None, (_FILE.fullmatch(path.name) for path in folder.iterdir()))
    runs: dict[int, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for match in sorted(matches, key=lambda each: tuple(map(int, each.groups()))):
        runs[int(match[1])][int(match[2])].append(folder / match[0])
    if not runs:
        raise ValueError(
            f"{folder} has no timeline. Run the job with PADDLE_COLLECTIVE_TIMELINE={folder}, and "
            "copy every host's files there. A plain job of one rank writes none."
        )
    return runs


def read_trace(rank: int, files: list[Path], most_steps: int) -> tuple[Trace, list[Event]]:
    """With its events since the last so many steps began, for a merged trace."""
    trace = Trace(rank)
    events = [event for file in files for event in _events_in(file)]
    timed = [event for event in events if event["ph"] != "M"]
    trace.clock_error = _correct_clock(timed)
    begins = sorted(event["ts"] for event in timed if event["name"] == "step")
    since = begins[-most_steps] if len(begins) > most_steps else -np.inf
    kept = [
        event
        for event in events
        if event["name"] != "clock" and (event["ph"] != "X" or event["ts"] >= since)
    ]
    tracks: dict[int, Channel] = {}
    for event in kept:
        event["pid"] = rank
        _take(event, trace, tracks)
    if rank == trace.ranks[0]:
        trace.clock_error = 0
    return trace, kept


def _events_in(file: Path) -> Iterator[Event]:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{file} is no timeline: it is over {MAX_FILE_BYTES >> 20} MiB.")
    # What follows the last newline is a write that was cut short.
    *lines, _ = file.read_text(errors="replace", encoding="utf-8").split("\n")
    for number, line in enumerate(lines[1:], 2):
        try:
            event = json.loads(line.removesuffix(","))
        except (ValueError, RecursionError):
            event = None
        match event:
            case {"name": "paddle_collective", "args": {"version": int(version)}} if (
                version > VERSION
            ):
                raise ValueError(
                    f"{file} has version {version} of the format, and this paddle-collective reads "
                    f"up to {VERSION}. Upgrade it."
                )
        if not _is_sound(event):
            raise ValueError(f"line {number} of {file} is damaged. Remove that line, or the file.")
        yield event


def _is_sound(event: Any) -> bool:
    match event:
        case {"ph": "M" | "X" | "i", "name": str(name), "tid": int(), "args": dict(args)}:
            pass
        case _:
            return False
    match event["ph"], name, args:
        case "M", "paddle_collective", {"ranks": int(ranks), "members": members}:
            is_list = isinstance(members, list) and 0 < len(members) == ranks
            return is_list and all(isinstance(each, int) for each in members)
        case "M", "paddle_collective", {"ranks": int(ranks)}:
            return 0 < ranks <= MAX_RANKS
        case "M", "process_name" | "thread_name", {"name": str()}:
            return True
        case "M", "change", {"text": str()}:
            return True
        case "M", "channel", {"id": str(), "terms": list(terms)}:
            return all(isinstance(term, str) for term in terms)
        case "i", "clock", {"offset": int(offset), "error": error}:
            return _are_amounts(event.get("ts"), abs(offset), error)
        case "i", "stall" | "failure", {"text": str()}:
            return _are_amounts(event.get("ts"))
        case ("X", "step", {"step": int()}) | ("X", "wait", _):
            return _are_amounts(event.get("ts"), event.get("dur"))
        case "X", _, {"number": int(), "bucket": int(), "bytes": int(size), "queued": queued}:
            return name not in ("step", "clock") and _are_amounts(
                event.get("ts"), event.get("dur"), size, queued
            )
    return False


def _are_amounts(*values: Any) -> bool:
    return all(isinstance(value, int | float) and 0 <= value < _LONGEST for value in values)


def _correct_clock(events: list[Event]) -> float:
    """Returns how far the times may still be off."""
    readings = sorted(
        (event["ts"], event["args"]["offset"], event["args"]["error"])
        for event in events
        if event["name"] == "clock"
    )
    if not readings:
        return np.inf
    if all(abs(offset) <= error for _, offset, error in readings):
        return 0  # the same machine's clock
    groups = (readings[at : at + _READINGS] for at in range(0, len(readings), _READINGS))
    times, offsets, errors = zip(*(min(each, key=lambda r: r[2]) for each in groups), strict=True)
    shifts = np.interp([event["ts"] for event in events], times, offsets)
    for event, shift in zip(events, shifts.tolist(), strict=True):
        event["ts"] = round(event["ts"] + shift, 3)
    return float(np.median(errors))


def _take(event: Event, trace: Trace, tracks: dict[int, Channel]) -> None:
    """A channel is declared on its track of steps, which that of its collectives follows."""
    args, track = event["args"], event["tid"]
    match event["ph"], event["name"]:
        case "M", "paddle_collective":
            trace.ranks = args.get("members", range(args["ranks"]))
            trace.changes.clear()  # each part has them all
        case "M", "change":
            trace.changes.append(args["text"])
        case "M", "process_name":
            trace.name = args["name"]
        case "M", "channel":
            tracks[track] = trace.channels.setdefault(args["id"], Channel(args["terms"]))
        case "i", _:
            trace.troubles.append(args["text"])
        case "X", name:
            span = event["ts"], event["ts"] + event["dur"]
            if name == "wait":
                trace.waits.append(span)
            elif name == "step" and track in tracks:
                tracks[track].steps.append(Step(*span, args["step"]))
            elif name != "step" and track - 1 in tracks:
                details = args["number"], name, args["bucket"], args["bytes"]
                collective = Collective(*span, span[0] - args["queued"], *details)
                tracks[track - 1].collectives.append(collective)
