"""Runs the Python snippets of each page, in order, as one program, and checks what they show.

A block with the title "Output" holds what the snippet before it prints, and one with the title
"Error" what it raises. `make docs-outputs` writes those blocks and the figures anew.
"""

import contextlib
import io
import os
import re
import shutil
import textwrap
from pathlib import Path

import pytest

from tests.helpers import devices

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
SNIPPET = re.compile(
    r'^```python\n(?P<code>.*?)^```\n(?:\n```text title="(?P<title>\w+)"\n(?P<shown>.*?)^```\n)?',
    re.S | re.M,
)
NUMBER = re.compile(r"-?\d+\.\d+(?:e[-+]\d+)?")
WRITES = bool(os.environ.get("ABREAST_WRITE_DOCS"))


def marked(page):
    code = "".join(snippet["code"] for snippet in SNIPPET.finditer(page.read_text()))
    is_long = "SmolLM2" in code or "abreast.tabular" in code
    return pytest.param(page, marks=[pytest.mark.extended] * is_long, id=page.name)


def shown_by(snippet, page, namespace):
    code = compile(snippet["code"], str(page), "exec")
    if snippet["title"] == "Error":
        with pytest.raises(Exception) as caught:
            exec(code, namespace)
        lines = f"{caught.typename}: {caught.value}".splitlines()
        return "".join(textwrap.fill(line, 88) + "\n" for line in lines)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, namespace)
    return "".join(line.rstrip() + "\n" for line in printed.getvalue().splitlines())


def assert_alike(found, shown):
    """Fractions may differ a little, since training magnifies the rounding of each machine."""
    assert NUMBER.sub(" ", found).split() == NUMBER.sub(" ", shown).split(), found
    numbers, expected = ([float(x) for x in NUMBER.findall(text)] for text in (found, shown))
    assert numbers == pytest.approx(expected, rel=0.1, abs=0.01), found


@pytest.mark.slow
@pytest.mark.parametrize("page", [marked(p) for p in PAGES if SNIPPET.search(p.read_text())])
def test_snippets_give_what_the_page_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    if page.name == "devices.md":
        devices(4)  # as its outputs have
    results = [(each, shown_by(each, page, namespace)) for each in SNIPPET.finditer(text)]
    results = [(snippet, found) for snippet, found in results if snippet["title"]]
    if WRITES:
        for snippet, found in reversed(results):
            text = text[: snippet.start("shown")] + found + text[snippet.end("shown") :]
        page.write_text(text)
    else:
        for snippet, found in results:
            assert_alike(found, snippet["shown"])
    for name in re.findall(r"\]\(figures/(.+?)\)", text):
        assert Path(name).stat().st_size
        if WRITES:
            shutil.copy(name, ROOT / "docs" / "figures")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)(?:#[\w-]+)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
