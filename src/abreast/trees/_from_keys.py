"""Making many members from one function of a key."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from abreast.trees._arrays import owned, repeat_rows
from abreast.trees._devices import member_sharding
from abreast.trees._kinds import Kind
from abreast.trees._leaves import describe, is_array, is_key
from abreast.trees._structure import Structure, flatten
from abreast.trees._types import PathPredicate, PyTree


def draws_as_in_a_loop(key_dtype: object) -> bool:
    """Whether `jax.vmap` over such keys is known to draw what a loop over them draws."""
    return str(key_dtype) in ("key<fry>", "key<fry4>", "key<phx2>", "key<phx4>")


def create_kind(
    make: Callable[..., PyTree], given_keys: object, shared: PathPredicate | None, mesh: Mesh | None
) -> Kind:
    keys = _checked_keys(given_keys)
    if mesh is not None:
        keys = jax.device_put(keys, member_sharding(mesh, len(keys)))
    structures: list[Structure] = []
    traced_shared: list[str] = []
    constants: dict[int, jax.Array] = {}  # such as biases; vmap would compile a broadcast for each

    def make_arrays(key: jax.Array) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        structure, arrays = flatten(make(key))
        own, common = dict(enumerate(arrays)), {}
        for i, path in enumerate(structure.paths):
            if shared is not None and shared(path):
                common[i] = own.pop(i)
                if isinstance(common[i], jax.core.Tracer):
                    traced_shared.append(path)
            elif not isinstance(own[i], jax.core.Tracer):
                constants[i] = own.pop(i)
        structures.append(structure)
        return own, common

    try:
        own, common = jax.vmap(make_arrays, out_axes=(0, None))(keys)
    except ValueError as error:
        if not (structures and traced_shared):
            raise
        raise ValueError(
            f"`shared` selects {', '.join(traced_shared)}, which `make` derives from its key, so "
            "members would differ there. Build shared arrays once, outside `make`."
        ) from error
    key_dtype = keys.dtype if is_key(keys) else jax.random.wrap_key_data(keys).dtype
    if not draws_as_in_a_loop(key_dtype):
        own = jax.lax.map(lambda key: make_arrays(key)[0], keys)
    own |= {i: repeat_rows(owned(array), len(keys)) for i, array in constants.items()}
    if mesh is not None:  # what does not depend on the key has not followed it to the devices
        own = jax.device_put(own, member_sharding(mesh, len(keys)))
    by_slot = own | common
    arrays = tuple(owned(by_slot[i]) for i in range(len(by_slot)))
    is_shared = tuple(i in common for i in range(len(by_slot)))
    return Kind(structures[0], tuple(range(len(keys))), arrays, is_shared)


def _checked_keys(keys: Any) -> jax.Array:
    if isinstance(keys, list | tuple) and keys and all(map(is_array, keys)):
        keys = jnp.stack(keys)
    least_rank = 2 if is_array(keys) and keys.dtype == np.uint32 else 1  # a raw key has an axis
    if not is_array(keys) or keys.ndim < least_rank or not len(keys):
        raise ValueError(
            f"`keys` must hold one key for each member, and at least one, but is {describe(keys)}. "
            "Make them with jax.random.split(key, members)."
        )
    return jnp.asarray(keys)
