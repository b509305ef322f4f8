"""The snippets of the manual of release 0.2.0 still run, each page as one program."""

from pathlib import Path

import pytest

from tests.test_docs import PAGES, snippets

TODAY = {"\n\n".join(snippets(page)) for page in PAGES}  # which test_docs.py runs
RELEASED = sorted((Path(__file__).parent / "snippets" / "0.2").iterdir())


def test_no_page_is_lost():
    assert len(RELEASED) == 18


@pytest.mark.extended
@pytest.mark.parametrize(
    "path", [path for path in RELEASED if path.read_text() not in TODAY], ids=lambda p: p.stem
)
def test_released_snippets_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(path.read_text(), str(path), "exec"), {"__name__": "__main__"})
