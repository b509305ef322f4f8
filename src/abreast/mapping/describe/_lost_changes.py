"""Refusing a mapped function that changes its argument in place and does not return it."""

from typing import Any

import jax

from abreast.trees import Structure, flatten


def snapshot(value: Any) -> tuple[Structure, list[Any]] | None:
    try:
        return flatten(value)
    except (TypeError, ValueError):
        return None


def check_no_change_is_lost(name: str, before: Any, value: Any, result: Any) -> None:
    after = snapshot(value)
    if before is None or after is None:
        return
    (old_structure, old), (structure, new) = before, after
    same_statics = all(
        a is b for a, b in zip(structure.statics, old_structure.statics, strict=False)
    )
    if same_statics and structure.treedef == old_structure.treedef:
        known = {id(leaf) for leaf in jax.tree.leaves(result)}
        lost = [
            path
            for path, a, b in zip(structure.paths, new, old, strict=False)
            if a is not b and id(a) not in known
        ]
        if not lost:
            return
        name += lost[0]
    elif any(leaf is value for leaf in jax.tree.leaves(result, lambda node: node is value)):
        return
    raise ValueError(
        f"The mapped function changed {name} in place. It works on a copy, so the change would "
        "be lost. Return the changed value too, as in `lambda m, x: (m(x), m)`, and keep that."
    )
