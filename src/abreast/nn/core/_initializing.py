"""Creating the declared arrays, in a few calls."""

import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from abreast.nn.core._frames import Arrays, Collection, Initializer, Request
from abreast.nn.core._shapes import shapes_only
from abreast.programs import call_compiled
from abreast.programs.passes import Sampler, run_on_host_keys, run_with_fast_random_bits
from abreast.trees import (
    PyTree,
    as_key,
    is_key,
    member_sharding,
    package_of,
    positions_of_equals,
    static_key,
    to_host,
)

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # spreads the members' numbers over all 64 bits
_MOST_HOST_DRAWS = 1 << 22  # more take NumPy longer than compiling does


def create(requests: Sequence[Request], rng: ArrayLike) -> tuple[Arrays, Arrays]:
    """The weights and the state. Each array depends only on `rng`, its path and its request."""
    arrays: dict[Collection, Arrays] = {"weights": {}, "state": {}}
    key = None if shapes_only.value else as_key("rng", rng)
    for recipe, group in _grouped(requests).items():
        if key is None:
            made = [jnp.zeros((*recipe.stack, *recipe.shape), recipe.dtype)] * len(group)
        else:
            made = _create_group(recipe, group, key)
        for request, array in zip(group, made, strict=True):
            arrays[request.collection][request.path] = array
    return dict(sorted(arrays["weights"].items())), dict(sorted(arrays["state"].items()))


@dataclasses.dataclass(frozen=True)
class _Recipe:
    stack: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    mesh: Mesh | None
    init_key: Hashable
    init: Initializer = dataclasses.field(compare=False)

    def one(self, key: jax.Array) -> jax.Array:
        array = jnp.asarray(self.init(key, self.shape, self.dtype), self.dtype)
        if array.shape != self.shape:
            raise ValueError(f"it gives shape {array.shape} where {self.shape} was declared")
        return array

    def make(self, key: jax.Array, digests: jax.Array) -> PyTree:
        """One array for each row of `digests`: stacked, or as a list if alone or on a mesh."""

        def of_digest(digest: jax.Array) -> jax.Array:
            # As good as fold_in for a cipher's key, and it adds no cipher to compile.
            data, impl = jax.random.key_data(key), jax.random.key_impl(key)
            mixed = data ^ jnp.resize(digest, data.shape)
            return self.one(jax.random.wrap_key_data(mixed, impl=impl))

        # Under vmap, only threefry draws what each key would draw alone.
        is_batched = self.mesh is not None and key.dtype == jax.random.key_dtype("threefry2x32")
        each = jax.vmap(of_digest) if is_batched else functools.partial(jax.lax.map, of_digest)
        # The partitionable form takes seconds to compile for an array with several axes.
        with jax.threefry_partitionable(False):
            (arrays,) = run_with_fast_random_bits(each, digests.reshape(-1, 2))
        arrays = arrays.reshape(len(digests), *self.stack, *self.shape)
        if self.mesh is None:
            return [arrays[0]] if len(arrays) == 1 else arrays  # unstacking later may compile
        sharding = member_sharding(self.mesh, self.stack[0])
        return jax.lax.with_sharding_constraint(list(jnp.unstack(arrays)), sharding)


def _grouped(requests: Sequence[Request]) -> dict[_Recipe, list[Request]]:
    groups: dict[_Recipe, list[Request]] = {}
    # First by the initializer's identity, since its key is slow to work out.
    identities = ((r.stack, r.shape, r.dtype, r.mesh, id(r.init)) for r in requests)
    for alike in positions_of_equals(identities):
        r = requests[alike[0]]
        recipe = _Recipe(r.stack, r.shape, r.dtype, r.mesh, static_key(r.init), r.init)
        groups.setdefault(recipe, []).extend(requests[i] for i in alike)
    return groups


def _create_group(recipe: _Recipe, group: Sequence[Request], key: jax.Array) -> list[jax.Array]:
    text = b"".join(hashlib.sha256(f"{r.collection}:{r.path}".encode()).digest()[:8] for r in group)
    members = np.arange(math.prod(recipe.stack), dtype=np.uint64) * _GOLDEN_RATIO
    digests = np.frombuffer(text, "<u8")[:, None] + members
    digests = digests.astype("<u8").view("<u4")
    is_one = recipe.init is jax.nn.initializers.ones
    if (is_one or recipe.init is jax.nn.initializers.zeros) and recipe.mesh is None:
        shape = *recipe.stack, *recipe.shape
        return list(jax.device_put([np.full(shape, is_one, recipe.dtype) for _ in group]))
    try:
        return _drawn(recipe, digests, key)
    except jax.errors.UnexpectedTracerError as error:
        raise ValueError(
            f"The initializer of {group[0].path!r} depends on the layer's input or weights, but "
            "only shapes exist while initializing. Compute it from shapes and settings."
        ) from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"The initializer of {group[0].path!r} failed: {error}") from error


def _drawn(recipe: _Recipe, digests: np.ndarray, key: jax.Array) -> list[jax.Array]:
    by_compiling = functools.partial(_drawn_by_compiling, recipe, digests)
    is_staged = isinstance(jax.device_put(0), jax.core.Tracer)  # as in a jit, but not in a vmap
    draws = digests.size // 2 * math.prod(recipe.shape)
    if is_staged or recipe.mesh is not None or draws > _MOST_HOST_DRAWS:
        return by_compiling(key)
    # Each jitted function in it would be traced again for this shape. JAX's own have no loops.
    with jax.disable_jit() if package_of(recipe.init) == "jax" else contextlib.nullcontext():
        sampler = Sampler.of(recipe.one, key)
    if sampler is None:
        return by_compiling(key)

    def on_host(keys: jax.Array) -> list[np.ndarray] | None:
        batch = keys.shape
        if not 0 < math.prod(batch) * draws <= _MOST_HOST_DRAWS:
            return None
        for_each_key = digests.reshape(len(digests), *[1] * len(batch), -1, 2)
        arrays = sampler(to_host(keys)[..., None, :] ^ for_each_key)
        return [array.reshape((*batch, *recipe.stack, *recipe.shape)) for array in arrays]

    like = jax.core.ShapedArray((*recipe.stack, *recipe.shape), recipe.dtype)
    return run_on_host_keys(on_host, by_compiling, key, [like] * len(digests))


def _drawn_by_compiling(recipe: _Recipe, digests: np.ndarray, key: jax.Array) -> list[jax.Array]:
    stacked = call_compiled(recipe.make, key, digests)
    if isinstance(stacked, list):
        return stacked
    if isinstance(stacked, jax.core.Tracer) or is_key(stacked):
        return list(jnp.unstack(stacked))
    return list(jax.device_put(list(np.asarray(stacked))))  # slicing on the device would compile
