"""Show where a job's steps spent their time, from the timelines that its ranks wrote.

Run the job with PADDLE_COLLECTIVE_TIMELINE=FOLDER, and copy every host's files into one folder.
This writes report.html there, and merged.json for ui.perfetto.dev.
"""

import argparse
import json
import math
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

from ..ops.cluster import whole_number
from .timeline import advice
from .timeline.breakdown import break_down
from .timeline.page import MAX_PROGRAMS_SHOWN, heading, page
from .timeline.traces import Trace, find_runs, read_trace

_MAX_TROUBLES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path)
    add("-o", "--output", type=Path, metavar="FOLDER", help="where to write (default: the same)")
    add("--run", help="the number in the files' names (default: the newest run)")
    add("--steps", default="2000", help="take only the last so many (default: %(default)s)")


def run(arguments: argparse.Namespace) -> None:
    most_steps = whole_number("--steps", arguments.steps, 2, 10**9)
    runs = find_runs(arguments.folder)
    number = max(runs) if arguments.run is None else whole_number("--run", arguments.run, 0, 2**63)
    if number not in runs:
        newest = ", ".join(map(str, sorted(runs)[-5:]))
        raise ValueError(f"{arguments.folder} has no run {number}. Its newest are {newest}.")
    output = arguments.output or arguments.folder
    if output.is_file():
        raise ValueError(f"{output} is a file. Give -o the folder to write report.html into.")
    output.mkdir(parents=True, exist_ok=True)
    traces = _merge(runs[number], most_steps, output / "merged.json")

    programs = break_down(traces)
    notes = [*_notes(traces, len(runs))]
    if not programs:
        notes.append("The ranks have no two steps in common, so no step can be broken down.")
    began = datetime.fromtimestamp(number / 1e6, timezone.utc)
    # A newcomer knows only of those since it came.
    size, changes = len(traces[0].ranks), max((each.changes for each in traces), key=len)
    verb = "regrouped" if changes else "begun"
    title = f"Job of {size} rank{'s' * (size > 1)}, {verb} {began:%F %T} UTC"
    # Each rank's last word.
    troubles = [f"{each.name}: {each.troubles[-1]}" for each in traces if each.troubles]
    html = page(title, notes, changes, troubles[:_MAX_TROUBLES], programs)
    (output / "report.html").write_text(html, encoding="utf-8", errors="replace")

    lines = [title, *notes, *changes, *troubles[:_MAX_TROUBLES]]
    for program in programs[:MAX_PROGRAMS_SHOWN]:
        lines += ["", heading(program), advice.summary(program)]
        lines += filter(None, [advice.slowest(program)])
        lines += (f"- {change}" for change in advice.changes(program))
    lines += ["", f"Wrote {output / 'report.html'}, and {output / 'merged.json'} for Perfetto."]
    print("\n".join(lines))


def _merge(files: dict[int, list[Path]], most_steps: int, merged: Path) -> list[Trace]:
    """Only one rank's events are in memory at a time."""
    traces = []
    unfinished = merged.with_suffix(".unfinished")
    try:
        with unfinished.open("w") as out:
            separator = "[\n"
            for rank, parts in files.items():
                trace, events = read_trace(rank, parts, most_steps)
                traces.append(trace)
                for event in events:
                    out.write(separator + json.dumps(event))
                    separator = ",\n"
            out.write("[]\n" if separator == "[\n" else "\n]\n")
        unfinished.replace(merged)
    finally:
        unfinished.unlink(missing_ok=True)
    return traces


def _notes(traces: list[Trace], runs: int) -> Iterator[str]:
    if runs > 1:
        yield f"The folder has {runs} runs. --run chooses another."
    if absent := sorted(set(traces[0].ranks) - {each.rank for each in traces}):
        yield (
            f"{len(absent)} of the ranks have no file here, the first being rank {absent[0]}, and "
            "waiting for them counts as communication. Copy every host's files into the folder."
        )
    first = f"rank {traces[0].ranks[0]}"
    if math.isinf(error := max(each.clock_error for each in traces)):
        yield f"Some ranks never had {first}'s time, and are shown by their own clocks."
    elif error:
        yield f"The hosts' clocks have been brought to within {advice.ms(error)} of {first}'s."
