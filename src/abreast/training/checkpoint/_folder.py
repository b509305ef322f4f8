"""A run's folder: its manifest, its lock, and its last two saves."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import jax

from abreast.storage import FilePath, resolve
from abreast.support import needs_extra, warn
from abreast.training.checkpoint._format_1 import compare_in_format_1, restore_format_1, unpacked
from abreast.training.checkpoint._format_2 import Saved, restore, snapshot, verify
from abreast.training.checkpoint._identity import Comparison, Description, Identity, Record
from abreast.training.checkpoint._orbax import Orbax
from abreast.training.driver import on_any_process

T = TypeVar("T")
FORMAT = 2
_MANIFEST, _PARTIAL, _LOCK = "abreast_run.json", ".abreast_run.json", ".abreast_run.lock"
_IGNORED = {_PARTIAL, _LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"}
_IGNORED |= {".gitkeep", ".gitignore", ".directory", "lost+found"}
_KEPT = 2
_SIGNS_OF_DAMAGE = LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError


class Checkpoints:
    def __init__(self, folder: FilePath, description: Description) -> None:
        self._folder, self._description, self._orbax = resolve(folder), description, Orbax()
        self._driver, self._identity = description.driver, Identity(description)
        self._new_manifest: Record | None = None
        self._good: list[Path] = []
        self._number = 0

    @contextlib.contextmanager
    def opened(self, total: int) -> Iterator[None]:
        """Takes the folder, and brings the driver to its last save. A refusal changes nothing."""
        manifest = self._checked_manifest()
        with self._locked(), contextlib.closing(self._orbax):
            if manifest is None:  # another run may have come and gone meanwhile
                manifest = self._checked_manifest()
            if manifest is None or manifest["format"] < FORMAT:
                self._new_manifest = {"format": FORMAT, "run": self._identity.record()}
            if manifest is None:
                self._write_manifest()
            else:
                self._restore(manifest["format"], total)
            yield
            self._orbax.wait()
            if self._number:
                self._prune()

    def save(self) -> None:
        """Starts a write, which goes on in the background."""
        arrays = snapshot(self._driver)
        self._orbax.wait()
        self._prune()
        self._number = self._number or max(map(_number, self._saves()), default=0)
        self._number += 1
        on_any_process(False)  # all have counted before one writes
        self._good.append(self._folder / f"save-{self._number}")
        self._orbax.write(self._good[-1], arrays)
        if self._new_manifest is not None:  # the folder changes format only once a save is whole
            self._orbax.wait()
            self._write_manifest()
            del self._good[:-1]

    def _checked_manifest(self) -> Record | None:
        """That of this very run, or None if the folder is free."""
        folder, path = self._folder, self._folder / _MANIFEST
        is_claimed = path.is_file()
        is_foreign = folder.is_file() or (
            folder.exists() and any(file.name not in _IGNORED for file in folder.iterdir())
        )
        on_any_process(False)  # all have looked before one writes
        if not is_claimed:
            if is_foreign:
                raise ValueError(
                    f"`checkpoint` is {folder}, which holds other files. Give an empty folder."
                )
            return None
        try:
            manifest: Record = json.loads(path.read_bytes())
            is_newer = _entry(manifest, "format", int) > FORMAT
            comparison = None if is_newer else self._compare(manifest)
        except _SIGNS_OF_DAMAGE as error:
            raise ValueError(
                f"{path} is damaged ({error!r}), so the folder cannot be told to be this run's. "
                "Restore that file from a copy, or give another folder."
            ) from error
        if comparison is None:
            raise ValueError(
                f"{folder} has checkpoint format {manifest['format']}. Upgrade abreast."
            )
        if comparison.changes:
            raise ValueError(
                f"{folder} holds a different run, left as it is. These differ: "
                f"{'; '.join(comparison.changes)}. Repeat the call that made it, or give another "
                "folder."
            )
        if comparison.doubts:
            warn(
                f"Resuming {folder}, although {' and '.join(comparison.doubts)} may be slightly "
                "different from what it was. That can be rounding on other hardware; if you "
                "changed it, give another folder."
            )
        return manifest

    def _compare(self, manifest: Record) -> Comparison:
        saved = _entry(manifest, "run", dict)
        if manifest["format"] < 1:
            raise KeyError("format")
        if manifest["format"] == FORMAT:
            return self._identity.compare(saved)
        if self._description.in_format_1 is None:
            return Comparison(["arguments that its release of abreast did not have"], [])
        return compare_in_format_1(saved, self._description.in_format_1())

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The system lets go of the lock if the process dies."""
        with needs_extra("checkpoint", "`checkpoint`"):
            import filelock

        with contextlib.ExitStack() as stack:
            is_taken = False
            if jax.process_index() == 0:
                self._folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(self._folder / _LOCK, timeout=0))
                except filelock.Timeout:
                    is_taken = True
            if on_any_process(is_taken)[0]:
                raise ValueError(
                    f"`checkpoint` is {self._folder}, which another run is using. Wait for that to "
                    "end, or give another folder."
                )
            yield

    def _write_manifest(self) -> None:
        if jax.process_index() == 0:
            (self._folder / _PARTIAL).write_text(json.dumps(self._new_manifest, indent=1))
            (self._folder / _PARTIAL).replace(self._folder / _MANIFEST)
        self._new_manifest = None

    def _restore(self, version: int, total: int) -> None:
        paths = self._saves("save-" if version == FORMAT else "")
        problems = []
        while paths:
            try:
                saved = self._read(paths[-1], version)
                break
            except Exception as error:  # a flipped bit can surface as anything
                problems.append(f"{paths.pop()} is damaged ({str(error)[:200]})")
        if problems and not paths:
            raise ValueError(f"{'; '.join(problems)}. No good save is left; give another folder.")
        if not paths:
            return
        restore_saved = restore if version == FORMAT else restore_format_1
        restore_saved(saved, self._driver)
        ledger, unit = self._driver.ledger, self._driver.course.unit
        if ledger.done + bool(ledger.batch) > total:
            raise ValueError(
                f"{self._folder} has done {ledger.done} {unit}s, but `{unit}s` is {total}."
            )
        if problems:
            warn(f"{'; '.join(problems)}. Resuming from the save before, at {unit} {ledger.done}.")
        self._good = paths

    def _read(self, path: Path, version: int) -> Saved:
        if version < FORMAT:
            return unpacked(self._orbax.read(path / "default")["run"])
        saved = self._orbax.read(path)
        verify(saved)
        return saved

    def _saves(self, prefix: str = "save-") -> list[Path]:
        """The complete ones, from the oldest. Format 1 numbers them with no prefix."""
        paths = [p for p in self._folder.iterdir() if re.fullmatch(rf"{prefix}\d+", p.name)]
        return sorted(paths, key=_number)

    def _prune(self) -> None:
        """Removes old saves, damaged ones and those that a kill cut short."""
        del self._good[:-_KEPT]
        if jax.process_index() == 0:
            for path in self._folder.iterdir():
                is_save = re.fullmatch(r"(save-)?\d+(\.orbax-checkpoint-tmp.*)?", path.name)
                if is_save and path.is_dir() and path not in self._good:
                    shutil.rmtree(path)
        on_any_process(False)


def _entry(manifest: object, key: str, expected: type[T]) -> T:
    """One of the wrong type counts as missing."""
    if isinstance(manifest, dict) and isinstance(value := manifest.get(key), expected):
        return value
    raise KeyError(key)


def _number(save: Path) -> int:
    return int(save.name.removeprefix("save-"))
