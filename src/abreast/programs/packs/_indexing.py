"""Rules for reading and writing at computed places. An index out of range acts as it does alone."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from abreast.programs._jaxprs import scattered_sizes, shape_of
from abreast.programs.packs._padding import Shape, Sizes, is_ragged, positions, shifted, window
from abreast.programs.packs._rule import Arrays, Rule, Site, settings

_Mode = lax.GatherScatterMode
_MODES = _Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS
_FAR = np.iinfo(np.int32).max  # an index that is out of every range


def _wide(indices: jax.Array) -> jax.Array:
    return indices if indices.dtype.itemsize >= 4 else indices.astype(np.int32)


def _clamped(site: Site, start: jax.Array, sizes: Sizes, taken: Sizes) -> jax.Array:
    start = _wide(start)
    last = site.padding.own(np.subtract(sizes, taken).tolist(), start.dtype)
    return lax.min(lax.max(start, np.zeros((), start.dtype)), last)


def _dynamic_slice(site: Site) -> Arrays:
    array, *starts = site.operands
    for axis, (sizes, taken) in enumerate(zip(site.sizes(0), site.result_sizes(), strict=True)):
        if sizes != taken:
            start = _clamped(site, starts[axis], sizes, taken)
            array = window(array, axis, start, site.shapes[0][axis])
    return [site.sealed(array)]


def _dynamic_update(site: Site) -> Arrays:
    array, update, *starts = site.operands
    is_new = lax.full(array.shape, True)
    for axis, (sizes, taken) in enumerate(zip(site.sizes(0), site.sizes(1), strict=True)):
        if sizes != taken:
            start = _clamped(site, starts[axis], sizes, taken).astype(np.int32)
            update = shifted(update, axis, start, array.shape[axis])
            places = positions(array.shape, axis)
            is_new &= lax.ge(places, start) & lax.lt(places, start + site.padding.own(taken))
    return [lax.select(is_new, update, array)]


def _uses(shape: Shape, taken: Shape, indexed: Sequence[int], batched: Sequence[int]) -> list[str]:
    """How each axis is used. One that is read in windows has its sizes there, so is not padded."""

    def use(axis: int) -> str:
        if axis in batched:
            return "batch"
        if axis in indexed:
            return "one" if taken[axis] == 1 else f"{taken[axis]} of {shape[axis]}"
        return "all" if taken[axis] == shape[axis] else f"first {taken[axis]} of {shape[axis]}"

    return list(map(use, range(len(shape))))


def _gathered_axes(eqn: JaxprEqn) -> list[str]:
    numbers, taken = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape = shape_of(eqn.invars[0])
    return _uses(shape, taken, numbers.start_index_map, numbers.operand_batching_dims)


def _gather_key(eqn: JaxprEqn) -> Hashable:
    if eqn.params["mode"] not in _MODES:
        return None
    return settings(eqn, "slice_sizes"), *_gathered_axes(eqn)


def _gather(site: Site) -> Arrays:
    array, indices, params = site.operands[0], _wide(site.operands[1]), site.eqn.params
    for column, axis in enumerate(params["dimension_numbers"].start_index_map):
        if is_ragged(sizes := site.sizes(0)[axis]):
            last = site.padding.own([size - 1 for size in sizes], indices.dtype)
            beyond = last if params["mode"] == _Mode.CLIP else _FAR
            is_beyond = (positions(indices.shape, indices.ndim - 1) == column) & (indices > last)
            indices = jnp.where(is_beyond, beyond, indices)
            if params["mode"] == _Mode.PROMISE_IN_BOUNDS:  # reads the last, and has no gradient
                is_end = positions(array.shape, axis) == array.shape[axis] - 1
                array = jnp.where(is_end, lax.dynamic_index_in_dim(array, last, axis), array)
    uses = zip(_gathered_axes(site.eqn), array.shape, params["slice_sizes"], strict=True)
    taken = tuple(whole if use == "all" else part for use, whole, part in uses)
    flags = {"unique_indices": False, "indices_are_sorted": False}
    return [site.sealed(*site.bind(array, indices, slice_sizes=taken, **flags))]


def _scatter_key(eqn: JaxprEqn) -> Hashable:
    numbers = eqn.params["dimension_numbers"]
    indexed, batched = numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims
    applies_function = eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is not None
    if applies_function or not indexed or eqn.params["mode"] not in _MODES:
        return None
    uses = _uses(shape_of(eqn.invars[0]), scattered_sizes(eqn), indexed, batched)
    return settings(eqn, "update_jaxpr"), *uses


def _scatter(site: Site) -> Arrays:
    """An index past a member's own end writes into the padding, which is as good as dropping it."""
    (array, indices, updates), params = site.operands, site.eqn.params
    indices = _wide(indices)
    if params["mode"] == _Mode.CLIP:
        written = list(zip(*map(scattered_sizes, site.eqns), strict=True))
        columns = [
            _clamped(site, indices[..., column], site.sizes(0)[axis], written[axis])
            for column, axis in enumerate(params["dimension_numbers"].scatter_dims_to_operand_dims)
        ]
        indices = jnp.stack(columns, -1)
    real = site.padding.filled(indices, site.sizes(1), value=_FAR)
    flags = {"unique_indices": params["unique_indices"] and real is indices}
    flags |= {"indices_are_sorted": False, "mode": _Mode.FILL_OR_DROP}
    return [site.sealed(*site.bind(array, real, updates, **flags))]


RULES = {
    "dynamic_slice": Rule(lambda eqn: (), _dynamic_slice),
    "dynamic_update_slice": Rule(lambda eqn: (), _dynamic_update),
    "gather": Rule(_gather_key, _gather),
    "scatter": Rule(_scatter_key, _scatter),
    "scatter-add": Rule(_scatter_key, _scatter),
}
