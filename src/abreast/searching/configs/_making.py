"""Creating the members of many configs."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from abreast.mapping import Members
from abreast.programs.passes import drawing_on_host
from abreast.support import collector_paused
from abreast.trees import (
    Kind,
    PathPredicate,
    PyTree,
    check_same_shared,
    from_kinds,
    kinds_of,
    positions_of_equals,
)


@collector_paused()
def create_members(
    makers: Sequence[Callable[[jax.Array], PyTree]], keys: jax.Array, shared: PathPredicate | None
) -> Members:
    """For each maker in turn, a member for each key. One that repeats is called only once."""
    kinds: list[Kind] = []
    for alike in positions_of_equals(makers):
        made = kinds_of(Members.create(drawing_on_host(makers[alike[0]]), keys, shared))
        if shared is not None:
            check_same_shared(kinds, made, f"config {alike[0]} and an earlier one")
        for kind in made:  # there are several if `make` draws a size from NumPy
            members = np.add.outer(np.array(alike) * len(keys), kind.members).ravel()
            rows = list(range(len(kind.members))) * len(alike)
            kinds.append(kind.select(rows, members.tolist()))
    return from_kinds(Members, kinds)
