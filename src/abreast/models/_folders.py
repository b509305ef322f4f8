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

_FLOATS = "F16", "BF16", "F32", "F64"


def find(source: FilePath, name: str) -> Path:
    folder = Path(source).expanduser()
    is_name = isinstance(source, str) and not source.startswith((".", "~")) and not folder.anchor
    if folder.is_dir() or not is_name:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} must be a folder that holds {name}.")
        return folder / name
    with needs_extra("hub", f"{source} is not a folder, and loading it by name"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(str(source), name))
    except Exception as error:
        raise FileNotFoundError(
            f"{source} is not a folder, and Hugging Face gave no {name} for it: {error}"
        ) from error


class Settings:
    """A JSON object from a file, in which null counts as absent. Errors name the file.

    Args:
        reader: the function that reads it, for errors.
    """

    def __init__(self, file: Path, values: Mapping[str, Any], reader: str) -> None:
        self.file, self._reader = file, reader
        self.values = {name: value for name, value in values.items() if value is not None}

    @classmethod
    def read(cls, file: Path, reader: str) -> "Settings":
        try:
            return cls(file, dict(json.loads(file.read_bytes())), reader)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"{file} is not a JSON object: {error}") from None

    def choice(self, name: str, *supported: Any) -> Any:
        """The first of `supported` is the default."""
        value = self.values.get(name, supported[0])
        if value not in supported:
            spelled = (json.dumps(each) for each in supported)
            raise self.refusal(name, f"only {' or '.join(spelled)}")
        return value

    def count(self, name: str, default: int | None = None) -> int:
        value = self._needed(name, default)
        if type(value) is not int or value < 1:
            raise self.refusal(name, "only a whole number of at least 1")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self._needed(name, default)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.refusal(name, "only a number of at least 0")
        return float(value)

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
def open_tensors(source: FilePath, name: str) -> Iterator[Tensors]:
    try:
        file = find(source, name)
        shards = [file]
    except FileNotFoundError as lack:
        try:
            file = find(source, f"{name}.index.json")
        except FileNotFoundError:
            lack.add_note("Pickled .bin files are never read; save them as safetensors.")
            raise lack from lack.__cause__
        shards = [find(source, shard) for shard in _shard_names(file)]
    with contextlib.ExitStack() as stack:
        yield Tensors(file, [stack.enter_context(open_safetensors(shard)) for shard in shards])


def _shard_names(index: Path) -> list[str]:
    names = list(Settings.read(index, "abreast").part("weight_map").values.values())
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ValueError(f"{index} needs a weight_map from tensors to files beside it.")
    return sorted(set(names))
