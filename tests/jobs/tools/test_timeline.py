"""The traces that ranks write, and the report that is made of them."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from harness import TESTS, Job
from hypothesis import given
from hypothesis import strategies as st
from jobs.tools.timeline_ranks import ODD_NAME

from paddle_collective.tools.__main__ import main
from paddle_collective.tools.timeline.breakdown import break_down
from paddle_collective.tools.timeline.intervals import Intervals
from paddle_collective.tools.timeline.traces import find_runs, read_trace

pytestmark = pytest.mark.xdist_group("timeline")
ENV = {"PADDLE_COLLECTIVE_TIMELINE": "timeline"}
STORED = TESTS / "data/timeline-1"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed((folder / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data + "|"


def report(folder, *words):
    main(["report", str(folder), *map(str, words)])
    return Page(folder)


def programs_in(folder):
    [files] = find_runs(folder).values()
    return break_down([read_trace(rank, parts, 2000)[0] for rank, parts in files.items()])


@pytest.fixture(scope="module")
def slowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    options = {"steps": 100, "slow_rank": 1, "bucket_bytes": 8192}
    with Job(folder, "timeline.train", (1, 1), env=ENV, **options) as job:
        job.results()
    return folder / "timeline"


def test_the_report_names_a_rank_that_is_slowed_and_by_how_much(slowed, capsys):
    page = report(slowed)
    for text in (page.text, capsys.readouterr().out):
        rank, lag = re.search(r"slowest rank is rank (\d+), by ([\d.]+) ms", text).groups()
        assert rank == "1"
        assert 17 < float(lag) < 25
        assert "Speed up rank 1. It holds up the others at every step, between steps" in text
    [program] = programs_in(slowed)
    assert program.ranks[0].waiting > 15_000 > 3 * program.ranks[1].waiting
    assert program.ranks[1].between > 20_000


def test_each_bucket_has_its_bytes_and_its_parameters(slowed):
    [program] = programs_in(slowed)
    buckets = [each for each in program.transfers if each.bucket >= 0]
    assert sum(each.nbytes for each in buckets) == 4 * (9 * 512 + 513 * 512 + 513 * 5)
    assert sum(len(each.parameters) for each in buckets) == 6
    assert {each.times for each in buckets} == {program.steps} == {97}


def test_the_page_needs_nothing_else_and_a_name_stays_text(slowed):
    page = report(slowed)
    assert ODD_NAME in page.text
    assert page.tags.isdisjoint({"script", "b", "link", "img"})
    assert page.attributes.isdisjoint({"src", "href"})


def test_the_merged_trace_is_json_with_every_ranks_steps(slowed):
    assert "Record more steps" in report(slowed, "--steps", 10).text
    events = json.loads((slowed / "merged.json").read_text())
    steps = [(each["pid"], each["args"]["step"]) for each in events if each["name"] == "step"]
    assert steps == [(rank, step) for rank in (0, 1) for step in range(91, 101)]


@pytest.mark.skipif(not shutil.which("unshare"), reason="needs util-linux")
def test_a_host_with_another_clock_is_put_on_rank_0s(tmp_path):
    shifted = ["unshare", "--time", "--monotonic", "1000", "--fork", "--kill-child"]
    if subprocess.run([*shifted, "true"], check=False).returncode:
        pytest.skip("needs a time namespace")
    with Job(tmp_path, "timeline.train", (1, 2), absent=[1], env=ENV, steps=300) as job:
        job.start(1, prefix=shifted)
        job.results()
    assert "clocks have been brought to within" in report(tmp_path / "timeline").text
    events = json.loads((tmp_path / "timeline/merged.json").read_text())
    ends = [
        [e["ts"] + e["dur"] for e in events if (e["name"], e["pid"]) == ("all_reduce", rank)]
        for rank in (0, 1)
    ]
    assert abs(np.median(np.subtract(*ends))) < 5000


def test_the_traces_survive_a_kill_and_tell_of_it(tmp_path):
    with Job(tmp_path, "timeline.train", (1, 1), env=ENV, steps=10**6) as job:
        job.await_log(1, "training")
        job.processes[1].kill()
        assert job.exit_code(0) == 1
    assert f"{job.name(1)} died" in report(tmp_path / "timeline").text
    assert programs_in(tmp_path / "timeline")[0].steps >= 17


def test_a_folder_that_cannot_be_written_fails_the_start(tmp_path):
    (tmp_path / "timeline").touch()
    with Job(tmp_path, "timeline.train", (1, 1), env=ENV, steps=1) as job:
        assert job.exit_code(0) == 1
        assert "cannot write its timeline to timeline: Not a directory" in job.log(0)


def test_version_1_of_the_format_still_reads(tmp_path):
    main(["report", str(STORED), "-o", str(tmp_path)])
    assert "slowest rank is rank 1, by 19.3 ms" in Page(tmp_path).text


def test_a_timeline_of_version_2_opens_with_its_members_and_changes(tmp_path):
    main(["report", str(TESTS / "data/timeline-2"), "-o", str(tmp_path)])
    text = Page(tmp_path).text
    assert re.search("Job of 2 ranks, regrouped.*has died. 2 of 3 ranks go on from step 5", text)
    assert re.search("slowest rank is rank [12],", text) and "no file here" not in text


def test_what_is_no_timeline_is_refused_by_name(tmp_path):
    def refusal(*words):
        with pytest.raises(SystemExit) as raised:
            report(tmp_path, *words)
        return str(raised.value)

    assert "has no timeline" in refusal()
    first, second = (shutil.copy(each, tmp_path) for each in sorted(STORED.iterdir()))
    assert "has no run 7" in refusal("--run", 7)
    (tmp_path / second).unlink()
    assert re.search("1 of the ranks have no file.*change.Add the missing", report(tmp_path).text)
    assert "is a file. Give -o the folder" in refusal("-o", first)
    (tmp_path / first).write_text(
        (tmp_path / first).read_text().replace('version":1', 'version":3')
    )
    assert "has version 3 of the format" in refusal()


@given(st.data())
def test_a_damaged_trace_gives_a_page_or_names_its_line(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("damaged")
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    file = data.draw(st.sampled_from(sorted(folder.iterdir())))
    words = re.findall(rb"[\w.]+|.", file.read_bytes(), re.DOTALL)
    numbers = [place for place, word in enumerate(words) if word[:1].isdigit()]
    for _ in range(data.draw(st.integers(1, 4))):
        place = data.draw(st.sampled_from(numbers) | st.integers(0, len(words) - 1))
        odd = st.sampled_from([b"0", b"1", b"-1", b"9" * 15, b"9" * 400, b"NaN", b"null", b'"x"'])
        words[place] = data.draw(odd | st.binary(max_size=3))
    file.write_bytes(b"".join(words[: data.draw(st.integers(0, 3 * len(words)))]))
    try:
        assert "Job of" in report(folder).text
    except SystemExit as refusal:
        assert re.search(r"line \d+ of .* is damaged|has version", str(refusal))


@given(*[st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)] * 2)
def test_intervals_measure_what_sets_of_ticks_count(left, right):
    def ticks(pairs):
        return {tick for pair in pairs for tick in range(*pair)}

    assert np.diff((Intervals(left) & Intervals(right)).pairs).sum() == len(
        ticks(left) & ticks(right)
    )
    windows = np.array([sorted(pair) for pair in right]).reshape(-1, 2)
    assert [*Intervals(left).within(windows)] == [len(ticks(left) & ticks([w])) for w in windows]
