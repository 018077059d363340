"""The report as one HTML page, with no script and nothing to fetch.

It is built as a tree, so whatever a user has named stays text.
"""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from . import advice
from .advice import ms
from .breakdown import Breakdown, Transfer

MAX_RANKS_SHOWN = 16
MAX_PROGRAMS_SHOWN = 8
_MAX_NAMES_SHOWN = 3
_PARTS = {
    "compute": "compute",
    "between": "between steps",
    "exposed": "exposed communication",
    "waiting": "waiting for other ranks",
    "hidden": "hidden communication",
}
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.25rem; margin-top: 2.5rem } h3 { margin-bottom: .4rem }
li, td.words { overflow-wrap: anywhere }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #8884 }
td { white-space: nowrap } th { vertical-align: bottom }
.words { text-align: left; white-space: normal } tr > :first-child { text-align: left }
.note { opacity: .75; font-size: .9rem }
.track { position: relative; height: 1rem; min-width: 14rem } .track.thin { height: .5rem }
.track div { position: absolute; height: 100%; min-width: 1px }
.wide td:last-child { width: 100% }
.key { display: inline-block; width: .7rem; height: .7rem; margin-right: .3rem }
.compute { background: #4477aa } .between { background: #aaa } .exposed { background: #cc3311 }
.waiting { background: #eeaa33 } .hidden { background: #44aa99 }
"""


def page(
    title: str,
    notes: Sequence[str],
    changes: Sequence[str],
    troubles: Sequence[str],
    programs: Sequence[Breakdown],
) -> str:
    head = _tag("head", _tag("meta", charset="utf-8"), _tag("title", title), _tag("style", _STYLE))
    head.append(_tag("meta", name="viewport", content="width=device-width"))
    body = _tag("body", _tag("h1", title), *(_tag("p", note, class_="note") for note in notes))
    if changes:
        body.extend([_tag("h2", "Changes of the members"), _list("ol", changes)])
    if troubles:
        body.extend([_tag("h2", "Stalls and failures"), _list("ul", troubles)])
    for program in programs[:MAX_PROGRAMS_SHOWN]:
        body.extend(_section(program))
    return "<!doctype html>\n" + tostring(
        _tag("html", head, body, lang="en"), "unicode", method="html"
    )


def heading(program: Breakdown) -> str:
    return f"{program.term('rewriter ')} over {program.term('backend ')}, {program.steps:,} steps"


def _section(program: Breakdown) -> Iterable[Element]:
    yield _tag("h2", heading(program))
    yield _tag("p", advice.summary(program))
    if slowest := advice.slowest(program):
        yield _tag("p", _tag("strong", slowest))
    yield _tag("h3", "What to change")
    yield _list("ol", advice.changes(program))

    by_own_time = sorted(program.ranks, key=lambda rank: -sum(program.ranks[rank][:2]))
    ranks = sorted(by_own_time[:MAX_RANKS_SHOWN])
    some = "" if len(ranks) == len(program.ranks) else f", on the {len(ranks)} slowest ranks"
    yield _tag("h3", f"The mean step{some}")
    yield _shares(program, ranks)
    yield _tag("h3", f"Step {program.typical_step:,}, a typical one")
    yield from _one_step(program, ranks)
    yield _tag("h3", "Buckets and other collectives")
    yield _transfers(program.transfers)
    yield _tag(
        "p",
        "A transfer's time is the median, from the last rank's arrival. Bytes are one rank's, "
        "before any codec, so that a codec shows as more bandwidth.",
        class_="note",
    )


def _shares(program: Breakdown, ranks: list[int]) -> Element:
    longest = max(shares.step for shares in program.ranks.values())
    rows = []
    for rank in ranks:
        shares = program.ranks[rank]
        bars = [
            _bar(part, sum(shares[:at]), sum(shares[: at + 1]), longest, _PARTS[part])
            for at, part in enumerate(shares._fields[:4])
        ]
        cells = [_tag("td", words) for words in (f"rank {rank}", *map(ms, shares))]
        rows.append([*cells, _tag("td", _tag("div", *bars, class_="track"))])
    return _table(
        [_tag("th"), *(_tag("th", _key(*each)) for each in _PARTS.items()), _tag("th")], rows
    )


def _one_step(program: Breakdown, ranks: list[int]) -> Iterable[Element]:
    steps = [program.typical[rank].step for rank in ranks]
    origin = min(begin for begin, _ in steps)
    length = max(end for _, end in steps) - origin

    def bar(kind: str, begin: float, end: float, title: str) -> Element:
        return _bar(kind, begin - origin, end - origin, length, title)

    rows = []
    for rank in ranks:
        step, waits, moving = program.typical[rank]
        own = [bar("compute", *step, "step"), *(bar("waiting", *each, "blocked") for each in waits)]
        data = [bar("hidden", begin, end, _label(*each[4:6])) for begin, end, each in moving]
        tracks = _tag("div", *own, class_="track"), _tag("div", *data, class_="track thin")
        rows.append([_tag("td", f"rank {rank}"), _tag("td", *tracks)])
    table = _table([_tag("th"), _tag("th", f"{ms(length)} on one clock")], rows)
    table.set("class", "wide")
    yield table
    keys = ("compute", "in the step "), ("waiting", "blocked "), ("hidden", "data moves")
    yield _tag("p", *(_key(*each) for each in keys), class_="note")


def _transfers(transfers: list[Transfer]) -> Element:
    rows = []
    for each in transfers:
        more = len(each.parameters) - _MAX_NAMES_SHOWN
        names = ", ".join(each.parameters[:_MAX_NAMES_SHOWN]) + f" and {more:,} more" * (more > 0)
        rate = f"{each.nbytes / each.moving:,.1f} MB/s" if each.nbytes and each.moving else ""
        figures = f"{each.times:,}", f"{each.nbytes:,.0f}", ms(each.moving), rate, ms(each.exposed)
        cells = [_tag("td", cell) for cell in (_label(each.name, each.bucket), *figures)]
        rows.append([*cells, _tag("td", names, class_="words")])
    heads = ("", "times", "bytes", "time", "bandwidth", "exposed a step")
    return _table(
        [*(_tag("th", each) for each in heads), _tag("th", "parameters", class_="words")], rows
    )


def _label(name: str, bucket: int) -> str:
    return name if bucket < 0 else f"{name} of bucket {bucket}"


def _bar(kind: str, begin: float, end: float, whole: float, title: str) -> Element:
    left, right = (100 * min(max(each / whole, 0), 1) for each in (begin, end))
    style = f"left: {left:.2f}%; width: {right - left:.2f}%"
    return _tag("div", class_=kind, style=style, title=f"{title}: {ms(end - begin)}")


def _key(kind: str, words: str) -> Element:
    return _tag("span", _tag("span", class_=f"key {kind}"), _tag("span", words))


def _table(heads: list[Element], rows: list[list[Element]]) -> Element:
    return _tag("table", *(_tag("tr", *cells) for cells in (heads, *rows)))


def _list(kind: str, items: Iterable[str]) -> Element:
    return _tag(kind, *(_tag("li", item) for item in items))


def _tag(tag: str, /, *content: Element | str, **attributes: str) -> Element:
    """The content is either text or elements."""
    element = Element(tag, {name.rstrip("_"): value for name, value in attributes.items()})
    element.text = "".join(each for each in content if isinstance(each, str))
    element.extend([each for each in content if isinstance(each, Element)])
    return element
