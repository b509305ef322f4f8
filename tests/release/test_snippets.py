"""The snippets of the release's manual still run, each page as one program.

They are .txt files so that neither pytest nor ruff collects or rewrites them.
"""

from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "snippets"
PAGES = [  # listed, so that a lost file fails
    "readme",
    "devices",
    "equinox",
    "files",
    "flax",
    "haiku",
    "layers",
    "many-members",
    "maps",
    "memory",
    "training",
]


@pytest.mark.parametrize("page", PAGES)
def test_released_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = FOLDER / f"{page}.txt"
    exec(compile(path.read_text(), str(path), "exec"), {"__name__": "__main__"})
