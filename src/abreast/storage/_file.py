"""One safetensors file: written atomically, and read a tensor or a row at a time."""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from abreast.storage._index import NATIVE, checked_index
from abreast.trees import ArrayOrShape, is_key, to_host

FORMAT = 1
FilePath = str | os.PathLike[str]


def resolve(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a string or a Path, not a {type(path).__name__}.")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", os.fspath(path)):  # a Path keeps one of the slashes
        raise ValueError(
            f"{path} is a URL, but only local paths are supported. Mount the bucket as a folder, "
            "or use a local path and copy it."
        )
    return Path(path).expanduser().resolve()


def write(
    path: FilePath, arrays: Mapping[str, ArrayOrShape], contents: Mapping[str, object]
) -> None:
    target = resolve(path)
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; give the name of a file.")
    encoded = {name: _encode(name, array) for name, array in arrays.items()}
    index = {**contents, "arrays": {name: entry for name, (_, entry) in encoded.items()}}
    metadata = {"abreast_format": str(FORMAT), "abreast_index": json.dumps(index)}

    with replacing(target) as partial:
        safetensors.numpy.save_file({n: x for n, (x, _) in encoded.items()}, partial, metadata)


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `target` only once it is whole."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        try:
            yield partial
        except safetensors.SafetensorError as error:
            raise OSError(f"Could not write {target}, which is unchanged: {error}") from error
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # safetensors leaves a file that only its owner can read
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _encode(name: str, array: ArrayOrShape) -> tuple[np.ndarray, dict[str, object]]:
    if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(f"{name} has a shape but no value. Save real arrays, outside jit.")
    if isinstance(array, np.ndarray) and not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder())
    entry: dict[str, object] = {"shape": list(array.shape), "dtype": str(array.dtype)}
    if isinstance(array, jax.Array) and is_key(array):
        entry["key"] = str(jax.random.key_impl(array))
    tensor = np.asarray(to_host(array), order="C")
    if tensor.dtype.name not in NATIVE:
        tensor = tensor[..., None].view(np.uint8)
    return tensor, entry


class Reader:
    """An open file. `index` says what it holds, without reading any tensor."""

    def __init__(self, path: Path, handle: Any) -> None:
        self.path, self._handle = path, handle
        metadata = handle.metadata() or {}
        if "abreast_format" not in metadata:
            raise ValueError(
                f"{path} is a safetensors file that abreast did not write. Read it with the "
                "safetensors library."
            )
        if metadata["abreast_format"] != str(FORMAT):
            raise ValueError(
                f"{path} has format {metadata['abreast_format']}, but this abreast reads up to "
                f"{FORMAT}. Upgrade abreast."
            )
        try:
            self.index = checked_index(metadata.get("abreast_index", ""), handle)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: {error}.") from error

    def read(self, name: str, row: int | None = None) -> jax.Array | np.ndarray:
        """The array `name`, or only one of its rows."""
        entry = self.index["arrays"][name]
        if row is None or 0 in entry["shape"]:
            tensor = self._handle.get_tensor(name)[... if row is None else row]
        else:
            tensor = self._handle.get_slice(name)[row : row + 1][0, ...]
        if "key" in entry:
            keys: jax.Array = jax.random.wrap_key_data(tensor, impl=entry["key"])
            return keys
        if (dtype := jnp.dtype(entry["dtype"])).name not in NATIVE:
            tensor = tensor.view(dtype)[..., 0].astype(dtype.newbyteorder("="), copy=False)
        return cast(np.ndarray, tensor)


@contextlib.contextmanager
def reading(path: FilePath) -> Iterator[Reader]:
    source = resolve(path)
    if not source.is_file():
        raise FileNotFoundError(f"There is no file at {source}.")
    with open_safetensors(source) as handle:
        yield Reader(source, handle)


def open_safetensors(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is truncated, or is not a safetensors file ({error}).") from error
