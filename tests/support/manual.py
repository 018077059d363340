"""The blocks of code in the README and in docs/."""

import re
import textwrap

from harness import ROOT

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(*languages):
    """By page and line. Of a diff, the new side."""
    found = {}
    for page in PAGES:
        text = page.read_text()
        for match in re.finditer(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE):
            code = textwrap.dedent(match[2])
            if match[1] == "diff":
                code = re.sub(r"^[ +]", "", re.sub(r"^-.*\n", "", match[2], flags=re.M), flags=re.M)
            if match[1] in languages:
                found[f"{page.name}:{text.count(chr(10), 0, match.start()) + 1}"] = code
    return found


def snippets():
    """api.md has signatures, elastic.md a job of its own, and no machine of the tests a GPU."""
    return {
        place: code
        for place, code in blocks("python", "diff").items()
        if not place.startswith(("api.md", "elastic.md")) and '"gpu"' not in code
    }
