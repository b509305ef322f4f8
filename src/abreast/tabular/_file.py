"""An estimator as a file of `ab.save`: its arrays, two JSON texts, and a checksum of them all."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

import abreast as ab
from abreast.tabular._model import FORMAT, Model, check_format

FilePath = str | os.PathLike[str]
_TEXTS = "header", "model", "checksum"


class Saved(NamedTuple):
    """`estimator` names the class, and `params` are its arguments."""

    estimator: str
    params: Mapping[str, float]
    model: Model


def write(path: FilePath, saved: Saved) -> None:
    model, arrays = saved.model.stored()
    types = {name: [x.dtype.name, x.shape] for name, x in arrays.items()}
    header = json.dumps(
        {"format": FORMAT, "estimator": saved.estimator, "params": saved.params, "arrays": types}
    )
    checksum = _checksum(header, model, arrays)
    ab.save(path, {"header": header, "model": model, "checksum": checksum, "arrays": arrays})


def read(path: FilePath) -> Saved:
    like: dict[str, object] = dict.fromkeys(_TEXTS, "")
    try:
        texts = ab.load(path, like, only={f"[{name!r}]" for name in _TEXTS}.__contains__)
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or holds no estimator: {error}") from error
    damaged = f"{path} is damaged: what it holds is not what was saved. Use another copy."
    try:
        header = json.loads(texts["header"])
        number = header["format"]
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(damaged) from error
    check_format(number, str(path))
    try:  # these take no memory, whatever shapes the header claims
        types = header["arrays"].items()
        like["arrays"] = {n: np.broadcast_to(np.zeros((), dtype), s) for n, (dtype, s) in types}
        arrays = ab.load(path, like)["arrays"]
        is_whole = _checksum(texts["header"], texts["model"], arrays) == texts["checksum"]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(damaged) from error
    if not is_whole:
        raise ValueError(damaged)
    model = Model.restored(texts["model"], arrays, str(path))
    return Saved(header["estimator"], header["params"], model)


def _checksum(header: str, model: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256((header + model).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
