"""Each member's own key."""

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import call_compiled
from abreast.trees import PyTree, as_key, is_array


def member_keys(rng: PyTree, members: int) -> jax.Array:
    """One typed key for each member, from a seed, a key, or one key a member."""
    if isinstance(rng, list | tuple) and rng and all(map(is_array, rng)):
        rng = jnp.stack(rng)
    keys: jax.Array = as_key("rng", rng, members)
    if not keys.shape:
        keys = call_compiled(_fold_in_each, keys, np.arange(members, dtype=np.uint32))
    return keys


def _fold_in_each(key: jax.Array, members: jax.Array) -> jax.Array:
    keys: jax.Array = jax.lax.map(lambda member: jax.random.fold_in(key, member), members)
    return keys
