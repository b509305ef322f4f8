"""The snippets of the manual of release 0.2.0 still run, each page as one program."""

from pathlib import Path

import pytest

RELEASED = sorted((Path(__file__).parent / "snippets" / "0.2").iterdir())


def test_no_page_is_lost():
    assert len(RELEASED) == 18


@pytest.mark.extended
@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_released_snippets_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(path.read_text(), str(path), "exec"), {"__name__": "__main__"})
