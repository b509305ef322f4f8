"""Checking the member that a user's loss or step gives back."""

import jax
import jax.numpy as jnp

from abreast.training.driver import member_types
from abreast.trees import Kind, PyTree, describe, first_difference, flatten, is_inexact, is_key


def arrays_after(
    argument: str, kind: Kind, member: PyTree, advice: str, may_widen: bool
) -> list[jax.Array]:
    """The arrays of a member that the user's function gave back, if it is still of its kind.

    With `may_widen`, an array may change its width, as statistics kept in half precision do.
    """
    who = f"member {kind.members[0]}"
    structure, after = flatten(member)
    if structure != kind.structure:
        path, expected, found = first_difference(kind.structure, structure)
        raise ValueError(
            f"`{argument}` must give back the member with only its arrays changed, but for {who} "
            f"it has {found} at {path}, where the member has {expected}. {advice}"
        )
    for path, old, new in zip(structure.paths, member_types(kind), after, strict=True):
        is_held = new.dtype == old.dtype or (may_widen and _can_hold(old, new))
        if new.shape != old.shape or not is_held:
            raise ValueError(
                f"`{argument}` turns {path or 'the state'} of {who} from {describe(old)} into "
                f"{describe(new)}. State must keep its shape and type; start it as it will end."
            )
    return after


def _can_hold(old: jax.ShapeDtypeStruct, new: jax.Array) -> bool:
    """Whether a cast of `new` back to the type of `old` changes no more than its width."""
    if is_key(old) or is_key(new) or old.dtype == bool:
        return bool(old.dtype == new.dtype)
    return is_inexact(new) == is_inexact(old) and jnp.iscomplexobj(new) <= jnp.iscomplexobj(old)
