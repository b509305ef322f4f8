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
# This snippet never trained its batch norm. That is now refused, and takes the changelog's step.
UPGRADES = {"devices": ("m(x).mean()", "m.apply(x, training=False)[0].mean()")}


@pytest.mark.extended
@pytest.mark.parametrize("page", PAGES)
def test_released_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = FOLDER / f"{page}.txt"
    text = path.read_text().replace(*UPGRADES.get(page, ("", "")))
    if set(text.splitlines()) <= set((FOLDER / "0.2" / path.name).read_text().splitlines()):
        pytest.skip("The manual of 0.2.0 has all these lines, and test_snippets_0_2.py runs it.")
    exec(compile(text, str(path), "exec"), {"__name__": "__main__"})
