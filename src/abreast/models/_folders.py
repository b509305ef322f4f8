"""Reading a Hugging Face folder, or the same files by a model's name."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from abreast.storage import FilePath, open_safetensors
from abreast.support import needs_extra

INDEX = ".index.json"
_FLOATS = "F16", "BF16", "F32", "F64"


class Source:
    """A folder, or one commit of a Hugging Face repository.

    Args:
        name_or_folder: as the user gave it.
        revision: a branch, a tag or a commit of the repository; by default, its main branch.
    """

    def __init__(self, name_or_folder: FilePath, revision: str | None) -> None:
        self.name, self._revision = name_or_folder, revision
        self._folder = Path(name_or_folder).expanduser()
        is_name = isinstance(name_or_folder, str) and not name_or_folder.startswith((".", "~"))
        self.is_folder = self._folder.is_dir() or not is_name or bool(self._folder.anchor)
        if revision is not None and not isinstance(revision, str):
            raise TypeError(f"`revision` must be a branch, a tag or a commit, not {revision!r}.")
        if revision is not None and self.is_folder:
            raise ValueError(
                f"`revision` is for a Hugging Face name, but {name_or_folder} is a folder. Leave "
                "it out."
            )

    def find(self, name: str) -> Path:
        if self.is_folder:
            if not (self._folder / name).is_file():
                raise FileNotFoundError(f"{self._folder} must be a folder that holds {name}.")
            return self._folder / name
        with needs_extra("hub", f"{self.name} is not a folder, and loading it by name"):
            from huggingface_hub import hf_hub_download
        try:
            file = Path(hf_hub_download(str(self.name), name, revision=self._revision))
        except Exception as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and Hugging Face gave no {name} for it: {error}"
            ) from error
        # The cache has a folder for each commit. A branch may move before the next file is read.
        self._revision = file.parents[name.count("/")].name
        return file

    def has(self, name: str) -> bool:
        try:
            self.find(name)
        except FileNotFoundError:
            return False
        return True


class Settings:
    """A JSON object from a file, in which null counts as absent. Errors name the file.

    Args:
        reader: the function that reads it, for errors.
    """

    def __init__(self, file: Path, values: Mapping[str, Any], reader: str) -> None:
        self.file, self._reader = file, reader
        self.values = {name: value for name, value in values.items() if value is not None}
        self._given = set(values)

    @classmethod
    def read(cls, file: Path, reader: str) -> "Settings":
        try:
            return cls(file, dict(json.loads(file.read_bytes())), reader)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{file} is not a JSON object: {error}") from None

    def is_null(self, name: str) -> bool:
        """For the few settings in which null means "none", and absence a default."""
        return name in self._given and name not in self.values

    def choice(self, name: str, *supported: Any) -> Any:
        """The first of `supported` is the default."""
        value = self.values.get(name, supported[0])
        if value not in supported:
            spelled = (json.dumps(each) for each in supported)
            raise self.refusal(name, f"only {' or '.join(spelled)}")
        return value

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self._needed(name, default)
        if type(value) is not int or value < least:
            raise self.refusal(name, f"only a whole number of at least {least}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._needed(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.refusal(name, "only a number of at least 0")
        return float(value)

    def items(self, name: str, kind: type, readable: str) -> list[Any]:
        """A list of values of one type, which is empty if the setting is absent."""
        values = self.values.get(name, [])
        if not isinstance(values, list) or any(type(value) is not kind for value in values):
            raise self.refusal(name, readable)
        return values

    def part(self, name: str) -> "Settings":
        if not isinstance(values := self.values.get(name, {}), dict):
            raise self.refusal(name, "only a JSON object")
        return Settings(self.file, values, self._reader)

    def refusal(self, name: str, readable: str) -> ValueError:
        return ValueError(
            f"{self.file} has {name}={self.values.get(name)!r}, but {self._reader} reads "
            f"{readable} there."
        )

    def _needed(self, name: str, default: object) -> Any:
        if (value := self.values.get(name, default)) is None:
            raise ValueError(f"{self.file} lacks {name!r}, which {self._reader} needs.")
        return value


class Tensors:
    """Those of one safetensors file, or of the shards that an index lists.

    Attributes:
        file: the file or the index.
        shapes: by name.
        unread: the names of those that have not been read.
    """

    def __init__(self, file: Path, handles: Sequence[Any]) -> None:
        self.file = file
        self._handles = {name: handle for handle in handles for name in handle.keys()}  # noqa: SIM118
        self.shapes = {n: tuple(h.get_slice(n).get_shape()) for n, h in self._handles.items()}
        self.unread = set(self.shapes)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self.shapes:
            raise ValueError(f"{self.file} lacks the tensor {name}, which its config calls for.")
        if self.shapes[name] != shape:
            raise ValueError(
                f"{self.file} has shape {self.shapes[name]} at {name}, but its config calls for "
                f"{shape}."
            )
        if (dtype := self._handles[name].get_slice(name).get_dtype()) not in _FLOATS:
            raise ValueError(
                f"{self.file} has {dtype} at {name}, but only {', '.join(_FLOATS)} can be read. "
                "Use the model from before it was quantized."
            )
        self.unread.discard(name)
        return np.asarray(self._handles[name].get_tensor(name))


@contextlib.contextmanager
def open_tensors(source: Source, name: str) -> Iterator[Tensors]:
    """`name` is an index, or a safetensors file, which may have an index in its place."""
    try:
        file = source.find(name)
    except FileNotFoundError as lack:
        try:
            file = source.find(name + INDEX)
        except FileNotFoundError:
            lack.add_note("Pickled .bin files are never read; save them as safetensors.")
            raise lack from lack.__cause__
    shards = map(source.find, _shard_names(file)) if file.name.endswith(INDEX) else [file]
    with contextlib.ExitStack() as stack:
        yield Tensors(file, [stack.enter_context(open_safetensors(shard)) for shard in shards])


def _shard_names(index: Path) -> list[str]:
    names = list(Settings.read(index, "abreast").part("weight_map").values.values())
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ValueError(f"{index} needs a weight_map from tensors to files beside it.")
    return sorted(set(names))
