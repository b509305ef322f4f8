"""Which of a member's arrays may train."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from abreast.checks._traces import LossTrace
from abreast.support import format_bytes, warn
from abreast.trees import (
    Kind,
    PathPredicate,
    is_adapter,
    is_in_head,
    is_inexact,
    trains_alone,
)

# Weights train, state is what the user's function changes, and the other two stay as they are.
Role = Literal["weight", "state", "frozen", "shared"]
_WORTH_SHARING = 256 << 20


def may_train(traced: LossTrace, trainable: PathPredicate | None) -> list[bool]:
    """For each array, whether it is a weight that trains, unless the loss itself changes it."""
    kind, paths = traced.kind, traced.kind.structure.paths
    names = [re.search(r"\.weights\['(.*)'\]$", path) for path in paths]  # in abreast's models
    adapters = [bool(name and is_adapter(name[1])) for name in names]
    heads = [bool(name and is_in_head(name[1])) for name in names]

    def is_chosen(i: int) -> bool:
        if not is_inexact(kind.arrays[i]) or kind.structure.is_state[i]:
            return False
        if i in traced.collections and not _is_named(traced.collections[i], paths[i], trainable):
            return False
        if trainable is None:
            return adapters[i] or heads[i] or not any(adapters)
        return bool(trainable(paths[i]))

    chosen = list(map(is_chosen, range(len(paths))))
    for path, flag, is_shared in zip(paths, chosen, kind.shared, strict=True):
        if flag and is_shared and trainable is not None:
            raise ValueError(
                f"`trainable` selects {path}, but it is shared, and a fit trains each member on "
                "its own. To keep it frozen, leave it out of `trainable`; to train a copy for "
                "each member, leave it out of `shared`."
            )
    return [a and b for a, b in zip(chosen, trains_alone(kind), strict=True)]


def _is_named(collection: str | None, path: str, trainable: PathPredicate | None) -> bool:
    """Whether `trainable` selects that path because it is in that Linen collection."""
    if collection is None or trainable is None:
        return False
    return trainable(path) and not trainable(path.replace(f"[{collection!r}]", "['']"))


def warn_of_copies(kinds: Iterable[tuple[Kind, Sequence[Role]]]) -> None:
    """Of a backbone that `trainable` has frozen, but that is not shared."""
    by_path: dict[str, list[jax.Array]] = collections.defaultdict(list)
    for kind, roles in kinds:
        for path, array, role in zip(kind.structure.paths, kind.arrays, roles, strict=True):
            if role == "frozen":
                by_path[path].append(array)
    sizes = {path: sum(array.nbytes for array in arrays) for path, arrays in by_path.items()}
    if sum(sizes.values()) < _WORTH_SHARING:
        return
    largest = max(sizes, key=sizes.__getitem__)
    arrays = by_path[largest]
    if sum(map(len, arrays)) > 1 and jnp.array_equal(arrays[0][0], arrays[-1][-1]):
        warn(
            f"The members hold {format_bytes(sum(sizes.values()))} that never trains, and have "
            f"equal copies of {largest}. Store such weights once, with `shared=` on `Members` or "
            "`search`."
        )
