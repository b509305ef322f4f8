"""Refusing a mapped function that changes its argument in place and does not return it."""

import operator
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend.core import Jaxpr

from abreast.programs import own_outputs, type_of
from abreast.trees import PyTree, Structure, flatten, is_key, node_types, rules_for


class Snapshot:
    """What the argument `name` holds before the call."""

    def __init__(self, name: str, value: PyTree) -> None:
        self._name, self._value, self._before = name, value, try_flatten(value)

    def check_no_change_is_lost(self, result: PyTree, spared: list[str] | None = None) -> None:
        """Counts of draws go into `spared`, if that is given, for `check_no_draw_is_lost`."""
        for changed, is_counter in self._lost_changes(result):
            if spared is None or not is_counter:
                raise _refusal(changed)
            spared.append(changed)

    def _lost_changes(self, result: PyTree) -> Iterator[tuple[str, bool]]:
        """Each part that has changed and is not in `result`, and whether it only counts draws."""
        value, after = self._value, try_flatten(self._value)
        if self._before is None or after is None:
            return
        (old_structure, old), (structure, new) = self._before, after
        same_statics = all(map(operator.is_, structure.statics, old_structure.statics))
        if not same_statics or structure.treedef != old_structure.treedef:
            returned = jax.tree.leaves(result, lambda node: node is value)
            if not any(leaf is value for leaf in returned):
                yield self._name, False
            return
        known = {id(leaf) for leaf in jax.tree.leaves(result)}
        for slot, path, a, b in zip(structure.slots, structure.paths, new, old, strict=False):
            if a is not b and id(a) not in known:
                above = list(node_types(structure.treedef))[slot]
                yield self._name + path, any(rules_for(cls).counts_draws for cls in above)


def check_no_draw_is_lost(lost_counts: list[str], program: Jaxpr) -> None:
    """A count that is not kept would make the next call repeat its draws, if it uses any."""
    if lost_counts:
        types = map(type_of, program.invars)
        if any(own_outputs(program, [is_key(t) or t.dtype == np.uint32 for t in types])):
            raise _refusal(lost_counts[0])


def _refusal(changed: str) -> ValueError:
    return ValueError(
        f"The mapped function changed {changed} in place. It works on a copy, so the change would "
        "be lost. Return the changed value too, as in `lambda m, x: (m(x), m)`, and keep that. "
        "If that is a module's dropout or batch norm and you mean to predict, call `eval` first."
    )


def try_flatten(value: PyTree) -> tuple[Structure, list[jax.Array]] | None:
    try:
        return flatten(value)
    except (TypeError, ValueError):  # a dict whose keys do not sort, say
        return None
