"""A run's folder: its manifest, its last two saves, and those that `Run.resume` adds."""

import contextlib
import copy
import dataclasses
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

import jax
import numpy as np

from abreast.storage import FilePath, resolve
from abreast.support import warn
from abreast.training.checkpoint._description import Comparison, Description, Record, label
from abreast.training.checkpoint._digests import text_digest
from abreast.training.checkpoint._identity import Identity
from abreast.training.checkpoint._identity_1 import compare_in_format_1, order_in_format_1
from abreast.training.checkpoint._lock import LOCK, locked
from abreast.training.checkpoint._progress import changes_in_progress, progress
from abreast.training.checkpoint._saving import restore, snapshot
from abreast.training.checkpoint.formats import Arrays, Orbax, Save, decode, decode_format_1, encode
from abreast.training.run import Trainer
from abreast.training.state import on_any_process

T = TypeVar("T")
FORMAT = 2
_MANIFEST, _PARTIAL = "abreast_run.json", ".abreast_run.json"
_IGNORED = {_PARTIAL, LOCK, ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"}
_IGNORED |= {".gitkeep", ".gitignore", ".directory", "lost+found"}
_KEPT = 2
_SIGNS_OF_DAMAGE = LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError


def checked_folder(folder: FilePath) -> Path:
    path = resolve(folder)
    # TensorStore, which Orbax writes with, reads a backslash as a slash and reserves that ending.
    if (os.sep == "/" and "\\" in str(path)) or any(p.endswith(".__lock") for p in path.parts):
        raise ValueError(
            f"`checkpoint` is {path}, but Orbax cannot save to a path that has a backslash, or a "
            "name that ends in .__lock. Give another name, with / between folders."
        )
    return path


def was_saved_without_hyper(folder: FilePath) -> bool:
    """Whether it holds a run that had no `hyper`. Opening it reports any damage."""
    with contextlib.suppress(OSError, *_SIGNS_OF_DAMAGE):
        return not json.loads((resolve(folder) / _MANIFEST).read_bytes())["run"]["hyper"]
    return False


class Checkpoints:
    """The saves of one call of `fit` or `iterate`, or of one `Run.resume` after it."""

    _orbax: Orbax
    _check_lock: Callable[[], None]

    def __init__(self, folder: FilePath, description: Description) -> None:
        self._folder, self._description = checked_folder(folder), description
        self._identity, self._comparison = Identity(description), Comparison([])
        self._manifest: Record | None = None  # the one that is known to be this run's
        self._new_manifest: Record | None = None
        self._prefix, self._number = "save-", 0
        self._good: list[Path] = []
        self._resumes, self._may_save = 0, True

    def resuming(self, trainer: Trainer) -> "Checkpoints":
        """Those of `Run.resume`, which goes on with a copy of this trainer."""
        later, before, history = copy.copy(self), self._trainer.history, trainer.history
        later._description = dataclasses.replace(self._description, trainer=trainer)
        later._good, later._number, later._resumes = [], 0, self._resumes + 1
        if (history.paused != before.paused).any():
            # No plain call trains only some members, so none may find these saves.
            manifest = self._new_manifest or self._manifest
            branch = [self._prefix, history.done, history.paused.tolist(), manifest]
            later._prefix = f"only-{text_digest(json.dumps(branch))}-"
        return later

    @contextlib.contextmanager
    def opened(self, total: int) -> Iterator[bool]:
        """Takes the folder, and brings the trainer to its last save. A refusal changes nothing.

        It gives whether the run should save, which it should not if the folder is past `total`.
        """
        self._orbax, manifest = Orbax(), self._checked_manifest()
        with locked(self._folder) as self._check_lock, contextlib.closing(self._orbax):
            if manifest is None:  # another run may have come and gone meanwhile
                manifest = self._checked_manifest()
            if manifest is None or (self._comparison.is_outdated and not self._new_manifest):
                record = self._identity.record(self._trainer.threads)
                self._new_manifest = {"format": FORMAT, "run": record}
            if manifest is None:
                self._write_manifest()
            if self._resumes == 1 and self._may_save:
                self._keep_end()
            self._may_save = self._restore(total)
            yield self._may_save
            self._orbax.wait()
            if self._number:
                self._prune()

    def save(self) -> None:
        """Starts a write, which goes on in the background."""
        arrays = self._encoded(self._trainer)
        self._orbax.wait()
        self._prune()
        self._number = self._number or max(map(_number, self._saves(self._prefix)), default=0)
        self._number += 1
        on_any_process(False)  # all have counted before one writes
        self._good.append(self._folder / f"{self._prefix}{self._number}")
        self._orbax.write(self._good[-1], arrays)
        # The manifest changes only once a save is whole, and speaks for those of plain calls.
        if self._new_manifest is not None and self._prefix == "save-":
            self._orbax.wait()
            self._write_manifest()
            del self._good[:-1]

    def check_streams(self) -> None:
        """Refuses the folder, before more is saved, if the last epoch has read other examples."""
        streams = self._description.streams
        if changes := [label(name) for name, stream in streams.items() if stream.has_changed()]:
            self._refuse(changes)

    @property
    def _trainer(self) -> Trainer:
        return self._description.trainer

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
        with _reading_manifest(path):
            manifest: Record = json.loads(path.read_bytes())
            is_newer = _entry(manifest, "format", int) > FORMAT
            if not is_newer and json.dumps(manifest) != json.dumps(self._manifest):
                self._comparison = self._compare(manifest)
        if is_newer:
            raise ValueError(
                f"{folder} has checkpoint format {manifest['format']}. Upgrade abreast."
            )
        if changes := self._comparison.changes:
            self._refuse(changes)
        self._manifest = manifest
        return manifest

    def _compare(self, manifest: Record) -> Comparison:
        saved = _entry(manifest, "run", dict)
        if manifest["format"] < 1:
            raise KeyError("format")
        if manifest["format"] == FORMAT:
            return self._identity.compare(saved, self._trainer.threads)
        if self._description.in_format_1 is None:
            return Comparison(["arguments that its release of abreast did not have"])
        return compare_in_format_1(saved, self._description.in_format_1())

    def _refuse(self, changes: list[str]) -> NoReturn:
        raise ValueError(
            f"{self._folder} holds a different run, left as it is. These differ: "
            f"{'; '.join(changes)}. Repeat the call that made it, or give another folder."
        )

    def _write_manifest(self) -> None:
        if jax.process_index() == 0:
            (self._folder / _PARTIAL).write_text(json.dumps(self._new_manifest, indent=1))
            (self._folder / _PARTIAL).replace(self._folder / _MANIFEST)
        self._manifest, self._new_manifest = self._new_manifest, None
        self._comparison = Comparison([], is_here=True, is_outdated=False)

    def _keep_end(self) -> None:
        """Saves the run as its call ended, for a script that repeats the call and the `resume`."""
        history = self._trainer.history
        path = self._folder / f"end-{history.done}"
        if not on_any_process(path.exists())[0]:
            ended = dataclasses.replace(history, paused=np.zeros_like(history.paused))
            trainer = dataclasses.replace(self._trainer, history=ended)
            self._orbax.write(path, self._encoded(trainer))
            self._orbax.wait()

    def _encoded(self, trainer: Trainer) -> Arrays:
        return encode(snapshot(trainer, progress(self._description, trainer.history)))

    def _restore(self, total: int) -> bool:
        """Says whether the run should save."""
        assert self._manifest is not None
        is_old = self._manifest["format"] < FORMAT and self._prefix == "save-"
        paths, unit = self._saves("" if is_old else self._prefix), self._trainer.job.unit
        if (saved := self._last_good(paths, is_old)) is None:
            return True
        done, batch = saved.position
        is_past = done + bool(batch) > total
        if self._resumes and (is_past or (done, batch) <= (self._trainer.history.done, 0)):
            self._good = paths
            return not is_past
        if is_past:
            ends = [path for path in self._saves("end-") if _number(path) <= total]
            if (saved := self._last_good(ends, False)) is None:
                raise ValueError(
                    f"{self._folder} has done {done} {unit}s, but `{unit}s` is {total}."
                )
        restore(saved, self._trainer)
        with _reading_manifest(self._folder / _MANIFEST):
            scores = self._manifest["run"].get("metrics", {})
            first_scores = {
                name: np.array(scores[name], float) for name in self._description.metrics
            }
        found = dict(saved.progress)
        if changes := changes_in_progress(self._description, self._comparison, found, first_scores):
            self._refuse(changes)
        self._good = paths
        return not is_past

    def _last_good(self, paths: list[Path], is_old: bool) -> Save | None:
        """Reads the last of those saves that is whole, and takes the later ones off the list."""
        problems, unit = [], self._trainer.job.unit
        while paths:
            try:
                saved = self._read(paths[-1], is_old)
            except Exception as error:  # a flipped bit can surface as anything
                problems.append(f"{paths.pop()} is damaged ({str(error)[:200]})")
                continue
            if problems:
                done, _ = saved.position
                warn(f"{'; '.join(problems)}. Resuming from the save before, at {unit} {done}.")
            return saved
        if problems:
            raise ValueError(f"{'; '.join(problems)}. No good save is left; give another folder.")
        return None

    def _read(self, path: Path, is_old: bool) -> Save:
        if not is_old:
            return decode(self._orbax.read(path))
        job = self._trainer.job
        kinds = [(group.members, order_in_format_1(group)) for group in job.groups]
        run = self._orbax.read(path / "default")["run"]
        return decode_format_1(run, kinds, job.goal.patience is not None)

    def _saves(self, prefix: str) -> list[Path]:
        """The complete ones, from the oldest. Format 1 numbers them with no prefix."""
        paths = [p for p in self._folder.iterdir() if re.fullmatch(rf"{prefix}\d+", p.name)]
        return sorted(paths, key=_number)

    def _prune(self) -> None:
        """Removes old saves, damaged ones and those that a kill cut short."""
        self._check_lock()
        del self._good[:-_KEPT]
        prefix = "(save-)?" if self._prefix == "save-" else self._prefix
        if jax.process_index() == 0:
            for path in self._folder.iterdir():
                is_save = re.fullmatch(rf"{prefix}\d+(\.orbax-checkpoint-tmp.*)?", path.name)
                if is_save and path.is_dir() and path not in self._good:
                    shutil.rmtree(path)
        on_any_process(False)


@contextlib.contextmanager
def _reading_manifest(path: Path) -> Iterator[None]:
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        raise ValueError(
            f"{path} is damaged ({error!r}), so the folder cannot be told to be this run's. "
            "Restore that file from a copy, or give another folder."
        ) from error


def _entry(manifest: object, key: str, expected: type[T]) -> T:
    """One of the wrong type counts as missing."""
    if isinstance(manifest, dict) and isinstance(value := manifest.get(key), expected):
        return value
    raise KeyError(key)


def _number(save: Path) -> int:
    return int(save.name.rpartition("-")[2])
