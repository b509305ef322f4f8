"""A blend as a saved tree: its members, their weights, and a JSON record of all else."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from abreast.mapping import Members
from abreast.searching._configs import Config, label
from abreast.searching._making import create_members
from abreast.searching._takers import bound_to
from abreast.storage import FilePath, read_tree, reading, save
from abreast.trees import PyTree

_VERSION = 1


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Contents:
    """The fields of a `Blend` that a file holds. `_made_from` names the entries for `make`."""

    members: Members
    weights: np.ndarray
    configs: list[Config]
    score: float
    _made_from: list[str]


def write_blend(path: FilePath, blend: Contents) -> None:
    configs = [
        {name: _encoded_entry(name, value, blend._made_from) for name, value in config.items()}
        for config in blend.configs
    ]
    record = {"version": _VERSION, "score": blend.score, "made_from": blend._made_from}
    text = json.dumps({**record, "configs": configs})
    save(path, {"blend": text, "members": blend.members, "weights": blend.weights})


def read_blend(path: FilePath, make: Callable[..., PyTree]) -> Contents:
    with reading(path) as file:
        if (text := file.index["scalars"].get("['blend']")) is None:
            raise ValueError(f"{file.path} does not hold a Blend. Read it with ab.load.")
        try:
            record = json.loads(text)
            if (version := record["version"]) == _VERSION:
                configs = [{n: _decoded(v) for n, v in each.items()} for each in record["configs"]]
                score, made_from = float(record["score"]), list(map(str, record["made_from"]))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"{file.path} is damaged: its record cannot be read.") from error
        if version != _VERSION:
            raise ValueError(
                f"{file.path} holds a Blend of version {version}, but this abreast reads up to "
                f"{_VERSION}. Upgrade abreast."
            )
        kinds = file.index["members"].get("['members']", [])
        shared = {path for kind in kinds for path in kind["shared"]}
        makers = bound_to(make, configs, made_from)
        members = create_members(makers, jax.random.key(0)[None], shared.__contains__)
        like = {"blend": "", "members": members, "weights": np.zeros(len(configs))}
        try:
            loaded = read_tree(file, like, None)
        except ValueError as error:
            error.add_note("`make` must build each member as it did in the search.")
            raise
    return Contents(loaded["members"], loaded["weights"], configs, score, made_from)


def _encoded_entry(name: str, value: object, made_from: list[str]) -> object:
    try:
        return _encoded(value)
    except TypeError:
        if name not in made_from:
            return label(value)
        raise TypeError(
            f"`make` needs the entry {name!r}, but a file cannot hold its value {label(value)}: "
            "only numbers, strings and None, in any lists, tuples and dicts. Put a name in its "
            "place in each of blend.configs, and have `make` look that name up."
        ) from None


def _encoded(value: object) -> object:
    """As JSON, which by itself would turn tuples into lists and keys into strings."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return list(map(_encoded, value))
    if type(value) is tuple:
        return {"tuple": _encoded(list(value))}
    if type(value) is dict:
        return {"dict": [_encoded(list(pair)) for pair in value.items()]}
    raise TypeError(value)


def _decoded(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, items),) = value.items()
        return {"tuple": tuple, "dict": dict}[name](_decoded(items))
    return list(map(_decoded, value)) if isinstance(value, list) else value
