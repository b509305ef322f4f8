"""Each member's own key."""

import jax
import jax.numpy as jnp

from abreast.programs.passes import fold_in_each
from abreast.trees import PyTree, as_key, is_array


def member_keys(rng: PyTree, members: int) -> jax.Array:
    """One typed key for each member, from a seed, a key, or one key a member."""
    if isinstance(rng, list | tuple) and rng and all(map(is_array, rng)):
        rng = jnp.stack(rng)
    keys: jax.Array = as_key("rng", rng, members)
    return keys if keys.shape else fold_in_each(keys, members)
