"""Refusing a mapped function that changes its argument in place and does not return it."""

import operator

import jax

from abreast.trees import PyTree, Structure, flatten


class Snapshot:
    """What the argument `name` holds before the call."""

    def __init__(self, name: str, value: PyTree) -> None:
        self._name, self._value, self._before = name, value, try_flatten(value)

    def check_no_change_is_lost(self, result: PyTree) -> None:
        if (changed := self._lost_change(result)) is not None:
            raise ValueError(
                f"The mapped function changed {changed} in place. It works on a copy, so the "
                "change would be lost. Return the changed value too, as in "
                "`lambda m, x: (m(x), m)`, and keep that."
            )

    def _lost_change(self, result: PyTree) -> str | None:
        """The name of a part that has changed, and is not in `result`."""
        value, after = self._value, try_flatten(self._value)
        if self._before is None or after is None:
            return None
        (old_structure, old), (structure, new) = self._before, after
        same_statics = all(map(operator.is_, structure.statics, old_structure.statics))
        if not same_statics or structure.treedef != old_structure.treedef:
            returned = jax.tree.leaves(result, lambda node: node is value)
            return None if any(leaf is value for leaf in returned) else self._name
        known = {id(leaf) for leaf in jax.tree.leaves(result)}
        triples = zip(structure.paths, new, old, strict=False)
        lost = (self._name + path for path, a, b in triples if a is not b and id(a) not in known)
        return next(lost, None)


def try_flatten(value: PyTree) -> tuple[Structure, list[jax.Array]] | None:
    try:
        return flatten(value)
    except (TypeError, ValueError):  # a dict whose keys do not sort, say
        return None
