"""A blend as a saved tree: its members, their weights, and a JSON record of all else."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from abreast.mapping import Members
from abreast.searching._blend_probe import Probe
from abreast.searching._form import Form
from abreast.searching.configs import Config, bound_to, create_members
from abreast.storage import FilePath, Reader, read_tree, reading, save
from abreast.support import label
from abreast.trees import PyTree, flatten, positions_of_equals

_VERSION = 1
_SAME_MAKE = "`make` must build each member as it did in the search."


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Contents:
    """The fields of a `Blend` that a file holds. `_made_from` names the entries for `make`."""

    members: Members
    weights: np.ndarray
    configs: list[Config]
    score: float
    _made_from: list[str]
    _form: Form | None = dataclasses.field(default=None, kw_only=True)  # 0.2.0 stored none
    snapshots: tuple[int | None, ...] = dataclasses.field(default=(), kw_only=True)


def write_blend(path: FilePath, blend: Contents, probe: Probe | None) -> None:
    configs = [
        {name: _encoded_entry(name, value, blend._made_from) for name, value in config.items()}
        for config in blend.configs
    ]
    record = {"version": _VERSION, "score": blend.score, "made_from": blend._made_from}
    checks = {"form": blend._form and vars(blend._form), "probe": probe and probe._asdict()}
    text = json.dumps({**record, "configs": configs, "snapshots": blend.snapshots, **checks})
    save(path, {"blend": text, "members": blend.members, "weights": blend.weights})


def read_blend(path: FilePath, make: Callable[..., PyTree]) -> tuple[Contents, Probe | None]:
    with reading(path) as file:
        if (text := file.index["scalars"].get("['blend']")) is None:
            raise ValueError(f"{file.path} does not hold a Blend. Read it with ab.load.")
        try:
            record = json.loads(text)
            if (version := record["version"]) == _VERSION:
                configs = [{n: _decoded(v) for n, v in each.items()} for each in record["configs"]]
                score, made_from = float(record["score"]), list(map(str, record["made_from"]))
                form, probe = _form_in(record), _probe_in(record, len(configs))
                snapshots = tuple(epoch and int(epoch) for epoch in record.get("snapshots", ()))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise ValueError(f"{file.path} is damaged: its record cannot be read.") from error
        if version != _VERSION:
            raise ValueError(
                f"{file.path} holds a Blend of version {version}, but this abreast reads up to "
                f"{_VERSION}. Upgrade abreast."
            )
        kinds = file.index["members"].get("['members']", [])
        shared = {path for kind in kinds for path in kind["shared"]}
        makers = bound_to(make, configs, made_from)
        _check_sizes(file, makers, [[c[n] for n in made_from if n in c] for c in configs])
        members = create_members(makers, jax.random.key(0)[None], shared.__contains__)
        like = {"blend": "", "members": members, "weights": np.zeros(len(configs))}
        try:
            loaded = read_tree(file, like, None)
        except ValueError as error:
            error.add_note(_SAME_MAKE)
            raise
    fields = loaded["members"], loaded["weights"], configs, score, made_from
    return Contents(*fields, snapshots=snapshots, _form=form), probe


def _form_in(record: dict[str, Any]) -> Form | None:
    if (saved := record.get("form")) is None:
        return None
    columns = {path: list(map(str, names)) for path, names in saved["columns"].items()}
    return Form.of(Form(saved["layout"], {}).shapes(1), columns)


def _probe_in(record: dict[str, Any], members: int) -> Probe | None:
    if (saved := record.get("probe")) is None:
        return None
    values = np.array(saved["values"], float).reshape(members, -1)
    return Probe(values.tolist(), np.array(saved["tolerances"], float).reshape(members).tolist())


def _check_sizes(
    file: Reader, makers: Sequence[Callable[[jax.Array], PyTree]], entries: Sequence[object]
) -> None:
    """Refuses a record whose configs would have `make` build more than the file holds."""
    held: dict[int, list[Sequence[int]]] = {}
    for kind in file.index["members"].get("['members']", []):
        shapes = [
            file.index["arrays"][name]["shape"][path not in kind["shared"] :]
            for path, name in kind["arrays"].items()
        ]
        held |= dict.fromkeys(kind["members"], shapes)
    if not held or held.keys() != set(range(len(makers))):
        raise ValueError(
            f"{file.path} is damaged: it has {len(makers)} configs for {len(held)} members."
        )
    for member, *_ in positions_of_equals(makers):
        longest = max((size for shape in held[member] for size in shape), default=0)
        numbers = (x for x in jax.tree.leaves(entries[member]) if isinstance(x, int | float))
        made = _size_made(makers[member], all(number <= longest for number in numbers))
        if made > (size := sum(map(math.prod, held[member]))):
            raise ValueError(
                f"{file.path} holds {size} numbers for member {member}, but `make` would build "
                f"{made} from its config. {_SAME_MAKE}"
            )


def _size_made(maker: Callable[[jax.Array], PyTree], builds_constants: bool) -> int:
    """How many numbers the member has, found without drawing any from its key.

    Arrays that do not depend on the key are best built, since `make` may keep them for later calls,
    as it might a backbone. But that is safe only for entries no larger than the file's own sizes.
    """
    sizes: list[int] = []

    def measure(key: jax.Array) -> None:
        with jax.ensure_compile_time_eval() if builds_constants else contextlib.nullcontext():
            sizes.extend(array.size for array in flatten(maker(key))[1])

    with contextlib.suppress(Exception):  # building the member will raise any error that is real
        jax.eval_shape(measure, jax.random.key(0))
    return sum(sizes)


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
