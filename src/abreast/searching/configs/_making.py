"""Creating the members of many configs."""

import itertools
import re
import types
from collections.abc import Callable, Sequence

import jax
import numpy as np

from abreast.mapping import Members
from abreast.programs.passes import drawing_on_host
from abreast.searching.floats import reached_from
from abreast.support import collector_paused
from abreast.trees import (
    Kind,
    PathPredicate,
    PyTree,
    check_same_shared,
    from_kinds,
    kinds_of,
    node_types,
    package_of,
    positions_of_equals,
)


@collector_paused()
def create_members(
    makers: Sequence[Callable[[jax.Array], PyTree]], keys: jax.Array, shared: PathPredicate | None
) -> Members:
    """For each maker in turn, a member for each key. One that repeats is called only once."""
    kinds: list[Kind] = []
    for alike in positions_of_equals(makers):
        make = makers[alike[0]]
        # Our layers draw on the host by themselves. A wrong guess costs only a little time.
        if not (_has_our_layers(kinds[0]) if kinds else _names_our_layers(make)):
            make = drawing_on_host(make)
        made = kinds_of(Members.create(make, keys, shared))
        if shared is not None:
            check_same_shared(kinds, made, f"config {alike[0]} and an earlier one")
        for kind in made:  # there are several if `make` draws a size from NumPy
            members = np.add.outer(np.array(alike) * len(keys), kind.members).ravel()
            rows = list(range(len(kind.members))) * len(alike)
            kinds.append(kind.select(rows, members.tolist()))
    return from_kinds(Members, kinds)


def _names_our_layers(make: Callable[[jax.Array], PyTree]) -> bool:
    def module_of(value: object) -> str:
        is_module = isinstance(value, types.ModuleType)
        return str(getattr(value, "__name__" if is_module else "__module__", ""))

    return any(re.match(r"abreast($|\.nn|\.models)", module_of(x)) for x in reached_from(make))


def _has_our_layers(kind: Kind) -> bool:
    nodes = itertools.chain(*node_types(kind.structure.treedef))
    return any(package_of(node) == "abreast" and node.__name__ == "Model" for node in nodes)
