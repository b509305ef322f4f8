"""Making many members from one function of a key."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from abreast.support import check_integers_fit, watching_draws
from abreast.trees._arrays import owned, repeat_rows
from abreast.trees._devices import member_sharding
from abreast.trees._kinds import Kind, known_equal, sort_into_kinds
from abreast.trees._leaves import describe, is_array, is_key
from abreast.trees._modules import NAMES_LAYERS_IN_TURN, load_adapters
from abreast.trees._structure import Structure, flatten
from abreast.trees._types import PathPredicate, PyTree


def draws_as_in_a_loop(key_dtype: object) -> bool:
    """Whether `jax.vmap` over such keys is known to draw what a loop over them draws."""
    return str(key_dtype) in ("key<fry>", "key<fry4>", "key<phx2>", "key<phx4>")


def can_call_again() -> bool:
    """Whether calling a function for each member, and not once, leaves them the same layers."""
    load_adapters()
    return not any(is_inside() for is_inside in NAMES_LAYERS_IN_TURN)


def create_kinds(
    make: Callable[..., PyTree], given_keys: object, shared: PathPredicate | None, mesh: Mesh | None
) -> list[Kind]:
    """The members that a loop over the keys would make."""
    keys = _checked_keys(given_keys)
    can_batch = draws_as_in_a_loop((keys if is_key(keys) else jax.random.wrap_key_data(keys)).dtype)
    batch = (keys, shared, mesh) if can_batch else (keys[:1], shared, None)
    with watching_draws(make) as draws:
        kind = _batched(make, *batch)
    # That trace has made the first member's draws from NumPy or Python, if there are any.
    made = [kind.member(0)] if draws.are_possible else []
    if made and can_batch and not draws.moved and len(keys) > 1:
        again = _batched(make, *batch)  # the same, if the generators that `make` builds have seeds
        made = [] if _is_repeated(kind, again) else [*made, again.member(1)]
    if made:
        made += map(make, keys[len(made) :])
        kinds = sort_into_kinds([_flatten_like(kind, member) for member in made], shared)
    elif can_batch:
        return [kind]
    else:
        kinds = [_in_turn(make, keys, kind)]
    return kinds if mesh is None else [_spread(kind, mesh) for kind in kinds]


def _is_repeated(one: Kind, other: Kind) -> bool:
    return one.structure == other.structure and all(map(known_equal, one.arrays, other.arrays))


def _batched(
    make: Callable[..., PyTree], keys: jax.Array, shared: PathPredicate | None, mesh: Mesh | None
) -> Kind:
    if mesh is not None:
        keys = jax.device_put(keys, member_sharding(mesh, len(keys)))
    structures: list[Structure] = []
    traced_shared: list[str] = []
    constants: dict[int, jax.Array] = {}  # such as biases; vmap would compile a broadcast for each

    def make_arrays(key: jax.Array) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        structure, arrays = flatten(make(key))
        own, common = dict(enumerate(arrays)), {}
        for i, path in enumerate(structure.paths):
            check_integers_fit(f"make(key){path}", own[i])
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
    own |= {i: repeat_rows(owned(array), len(keys)) for i, array in constants.items()}
    if mesh is not None:  # what does not depend on the key has not followed it to the devices
        own = jax.device_put(own, member_sharding(mesh, len(keys)))
    by_slot = own | common
    arrays = tuple(owned(by_slot[i]) for i in range(len(by_slot)))
    is_shared = tuple(i in common for i in range(len(by_slot)))
    return Kind(structures[0], tuple(range(len(keys))), arrays, is_shared)


def _in_turn(make: Callable[..., PyTree], keys: jax.Array, first: Kind) -> Kind:
    """All members from a compiled loop. They share what the kind of the `first` one does."""

    def own_arrays(key: jax.Array) -> list[jax.Array]:
        return list(itertools.compress(flatten(make(key))[1], first.stacked))

    stacked = iter(jax.lax.map(own_arrays, keys))
    arrays = first.map_stacked(lambda _: next(stacked))
    return dataclasses.replace(first, members=tuple(range(len(keys))), arrays=arrays)


def _flatten_like(first: Kind, member: PyTree) -> tuple[Structure, list[jax.Array]]:
    """Inside `jit` shared arrays cannot be compared, so the member takes those of the `first`."""
    triples = zip(first.structure.paths, first.arrays, first.shared, strict=True)
    traced = {path: x for path, x, shared in triples if shared and isinstance(x, jax.core.Tracer)}
    structure, arrays = flatten(member)
    return structure, list(map(traced.get, structure.paths, arrays))


def _spread(kind: Kind, mesh: Mesh) -> Kind:
    sharding = member_sharding(mesh, len(kind.members))
    return dataclasses.replace(kind, arrays=kind.map_stacked(lambda x: jax.device_put(x, sharding)))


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
