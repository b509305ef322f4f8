"""The layout that docs/architecture.md describes."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "src" / "abreast"
FILES = sorted(SOURCE.rglob("*.py"))
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()
# Each folder imports only from those before it.
ORDER = [
    *("support", "trees", "programs", "programs/passes", "programs/packs"),
    *("mapping/describe", "mapping/plan", "mapping/run", "mapping", "storage"),
    *("checks", "training/checkpoint/formats"),
    *("training/state", "training/data", "training/trace", "training/pack"),
    *("training/compile", "training/run", "training/checkpoint", "training/results"),
    *("training", "searching/floats", "searching/configs", "searching"),
    *("nn/core", "nn/transforms", "nn/combinators", "nn/layers", "nn/many", "nn"),
    *("models", "interop", ".", "tabular"),
]
# Plain data, which the folders beside these files share.
SHARED = {SOURCE / "mapping" / "_job.py", SOURCE / "mapping" / "_options.py"}


def nodes(file, *types):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, types)]


def imported_names(file):
    for node in nodes(file, ast.Import, ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from ((prefix + alias.name).split(".") for alias in node.names)


def imported_files(file):
    for parts in imported_names(file):
        paths = [SOURCE.parent.joinpath(*parts[:end]) for end in range(len(parts), 0, -1)]
        files = [f for path in paths for f in (path.with_suffix(".py"), path / "__init__.py")]
        yield from [f for f in files if f.exists()][:1]


def folder(file):
    return file.parent.relative_to(SOURCE).as_posix()


@pytest.mark.parametrize("name", ORDER)
def test_a_folder_is_small_and_imports_only_from_those_before_it(name):
    files = [file for file in FILES if folder(file) == name]
    used = {folder(f) for file in files for f in imported_files(file) if f not in SHARED}
    assert used <= set(ORDER[: ORDER.index(name) + 1])
    assert len([file for file in files if file.name != "__init__.py"]) <= 15


def test_no_files_import_each_other_even_for_types():
    assert set(map(folder, FILES)) == set(ORDER)
    graphlib.TopologicalSorter({file: set(imported_files(file)) for file in FILES}).prepare()


def test_only_public_apis_are_used_and_only_interop_knows_a_framework():
    for file in FILES:
        for parts in imported_names(file):
            assert "_src" not in parts, file
            assert folder(file) == "interop" or parts[0] not in ("haiku", "flax", "equinox"), file


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"scope\._", "nn/core/_scope.py"),
        (r"jax\.__version_info|\.transforms\b(?!\.| import)", "programs/_jax_versions.py"),
        (r"\bJob\(tuple", "mapping/describe/_builder.py"),
        (r"promote_types", "support/_precision.py"),
    ],
)
def test_what_has_one_home_stays_there(pattern, home):
    found = [f for f in FILES if re.search(pattern, f.read_text())]
    assert found == [SOURCE / home]


def test_layers_cannot_get_behind_their_scope():
    outside = [file for file in FILES if folder(file) != "nn/core"]
    names = {parts[-1] for file in outside for parts in imported_names(file)}
    assert not names & {"Context", "context_of", "Frame", "Fork"}


def test_the_architecture_names_only_files_that_exist():
    named = set(re.findall(r"`((?:\w+/)*_\w+\.py|(?:\w+/)+)`", ARCHITECTURE))
    paths = [file.relative_to(ROOT).as_posix() for file in (*FILES, *ROOT.glob("tests/**/*.py"))]
    assert [name for name in named if not any(f"/{name}" in f"/{path}" for path in paths)] == []


def test_the_estimators_use_only_public_names():
    files = [file for file in FILES if folder(file) == "tabular"]
    used = {".".join(parts) for file in files for parts in imported_names(file)}
    inner = {name for name in used if re.match(r"abreast\.(?!tabular)", name)}
    assert inner == {"abreast.support.needs_extra"}


def test_no_test_imports_a_benchmark():
    imported = {parts[0] for file in ROOT.glob("tests/**/*.py") for parts in imported_names(file)}
    assert "benchmarks" not in imported


def test_few_types_are_any():
    """The limits are uses in 1,000 lines. An alias of `Any`, such as `PyTree`, checks as little."""
    assignments = [node for file in FILES for node in nodes(file, ast.Assign, ast.AnnAssign)]
    aliases = {
        ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        for node in assignments
        if isinstance(node.value, ast.Name) and node.value.id in ("Any", "PyTree")
    }
    names = [node.id for file in FILES for node in nodes(file, ast.Name)]
    thousands = sum(len(file.read_text().splitlines()) for file in FILES) / 1000
    assert "PyTree" in aliases
    assert sum(map(names.count, {"Any", *aliases} - {"PyTree"})) / thousands <= 6
    assert names.count("PyTree") / thousands <= 32
