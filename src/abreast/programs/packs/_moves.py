"""Rules for primitives that make, repeat or move entries, at places known before the run."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from abreast.programs._jaxprs import shape_of
from abreast.programs.packs._padding import (
    Padding,
    Sizes,
    is_ragged,
    positions,
    resized,
    shifted,
    sizes_of,
    window,
    with_length,
)
from abreast.programs.packs._rule import Arrays, Rule, Site, as_it_is, lengths, settings


def _iota(site: Site) -> Arrays:
    return site.bind(shape=site.shapes[0])


def _broadcast_key(eqn: JaxprEqn) -> Hashable:
    old, new = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    axes = zip(old, eqn.params["broadcast_dimensions"], strict=True)
    return settings(eqn, "shape"), *(size != new[axis] for size, axis in axes)


def _broadcast(site: Site) -> Arrays:
    (result,) = site.bind(*site.operands, shape=site.shapes[0])
    return [result if result.size == site.operands[0].size else site.sealed(result)]


def _tile_key(eqn: JaxprEqn) -> Hashable:
    return settings(eqn), lengths(eqn, 0, np.flatnonzero(np.array(eqn.params["reps"]) != 1))


def _reshape(site: Site) -> Arrays:
    (array,), old, padding = site.operands, site.sizes(0), site.padding
    if (order := site.eqn.params["dimensions"]) is not None:
        array, old = lax.transpose(array, order), [old[axis] for axis in order]
    groups = list(_matching_axes(old, site.result_sizes()))
    flat = array.reshape([math.prod(padding.shape(before)) for before, _ in groups])
    is_gathered = False
    for axis, (before, after) in enumerate(groups):
        if any(map(is_ragged, before[1:] + after[1:])):
            flat = jnp.take(flat, _sources(padding, before, after), axis, mode="clip")
            is_gathered = True
        else:  # the real entries come first either way
            flat = resized(flat, with_length(flat.shape, axis, math.prod(padding.shape(after))))
    result = flat.reshape(site.shapes[0])
    return [site.sealed(result) if is_gathered else result]


def needs_gather(reshapes: Sequence[JaxprEqn]) -> bool:
    """Whether padding would come to stand between the real entries, in a pack of those."""
    old = sizes_of([eqn.invars[0] for eqn in reshapes])
    old = [old[axis] for axis in reshapes[0].params["dimensions"] or range(len(old))]
    groups = _matching_axes(old, sizes_of([eqn.outvars[0] for eqn in reshapes]))
    return any(any(map(is_ragged, before[1:] + after[1:])) for before, after in groups)


def _matching_axes(old: list[Sizes], new: list[Sizes]) -> Iterator[tuple[list[Sizes], list[Sizes]]]:
    """Cuts two shapes into runs of axes that hold equally many entries, in every kind."""
    old, new = ([sizes for sizes in shape if max(sizes) > 1] for shape in (old, new))
    ends = {tuple(np.prod(new[:j], 0)): j for j in range(1, len(new))}
    first = other = 0
    for i in range(1, len(old)):
        if j := ends.get(tuple(np.prod(old[:i], 0))):
            yield old[first:i], new[other:j]
            first, other = i, j
    yield old[first:], new[other:]


def _sources(padding: Padding, before: Sequence[Sizes], after: Sequence[Sizes]) -> jax.Array:
    """For each flat position in the padded result, that in the padded operand."""
    rest = padding.flat_positions(after).ravel()
    source, stride = jnp.zeros_like(rest), 1
    for sizes in reversed(before[1:]):
        size = padding.own(sizes)
        source, rest = source + lax.rem(rest, size) * stride, lax.div(rest, size)
        stride *= padding.shape([sizes])[0]
    return source + rest * stride


def _slice(site: Site) -> Arrays:
    (array,), strides = site.operands, site.eqn.params["strides"]
    starts = zip(*(eqn.params["start_indices"] for eqn in site.eqns), strict=True)
    for axis, (start, length) in enumerate(zip(starts, site.shapes[0], strict=True)):
        span = length * (1 if strides is None else strides[axis])
        array = window(array, axis, site.padding.own(start), span)
    return [site.sealed(lax.slice(array, (0,) * array.ndim, array.shape, strides))]


def _split(site: Site) -> Arrays:
    (array,), axis = site.operands, site.eqn.params["axis"]
    parts = [site.result_sizes(i)[axis] for i in range(len(site.shapes))]
    return [
        site.sealed(window(array, axis, site.padding.own(start), shape[axis]), result=i)
        for i, (start, shape) in enumerate(zip(_starts(parts), site.shapes, strict=True))
    ]


def _starts(parts: Sequence[Sizes]) -> list[Sizes]:
    """Where each of the parts begins, if they are joined."""
    by_kind = (itertools.accumulate(sizes[:-1], initial=0) for sizes in zip(*parts, strict=True))
    return list(zip(*by_kind, strict=True))


def _concatenate(site: Site) -> Arrays:
    axis, (shape,) = site.eqn.params["dimension"], site.shapes
    parts = [site.sizes(i)[axis] for i in range(len(site.operands))]
    if not any(map(is_ragged, parts[:-1])):
        return as_it_is(site)
    result = resized(site.operands[0], shape)
    for array, starts in zip(site.operands[1:], _starts(parts)[1:], strict=True):
        start = site.padding.own(starts)
        moved = shifted(array, axis, start, shape[axis])
        result = lax.select(lax.ge(positions(shape, axis), start), moved, result)
    return [result]


def _pad_key(eqn: JaxprEqn) -> Hashable:
    return tuple(interior for _, _, interior in eqn.params["padding_config"])


def _pad(site: Site) -> Arrays:
    (array, value), (shape,) = site.operands, site.shapes
    # Which entries of the result come from the array is found by moving a mask with it.
    is_real = site.padding.filled(lax.full(array.shape, True), site.sizes(0))
    gaps = [(0, 0, interior) for _, _, interior in site.eqn.params["padding_config"]]
    array, is_real = lax.pad(array, np.zeros((), array.dtype), gaps), lax.pad(is_real, False, gaps)
    for axis, length in enumerate(shape):
        lows = [eqn.params["padding_config"][axis][0] for eqn in site.eqns]
        if any(lows) or length != array.shape[axis]:
            start = site.padding.own(np.clip(lows, -array.shape[axis], length).tolist())
            end = start + np.int32(array.shape[axis])
            array, is_real = (shifted(x, axis, start, length) for x in (array, is_real))
            places = positions(array.shape, axis)
            is_real &= lax.ge(places, start) & lax.lt(places, end)
    return [site.sealed(lax.select(is_real, array, lax.broadcast(value, shape)))]


def _reverse(site: Site) -> Arrays:
    (array,) = as_it_is(site)
    for axis in site.eqn.params["dimensions"]:
        start = site.padding.own([array.shape[axis] - size for size in site.sizes(0)[axis]])
        array = window(array, axis, start, array.shape[axis])
    return [array]


_UNMOVED = (
    *("transpose", "squeeze", "stack", "unstack"),
    *("optimization_barrier", "sharding_constraint"),
)
RULES = {
    **dict.fromkeys(_UNMOVED, Rule(settings, as_it_is)),
    "iota": Rule(lambda eqn: settings(eqn, "shape"), _iota),
    "broadcast_in_dim": Rule(_broadcast_key, _broadcast),
    "tile": Rule(_tile_key, as_it_is),
    "reshape": Rule(lambda eqn: settings(eqn, "new_sizes"), _reshape),
    "slice": Rule(lambda eqn: settings(eqn, "start_indices", "limit_indices"), _slice),
    "split": Rule(lambda eqn: settings(eqn, "sizes"), _split),
    "concatenate": Rule(settings, _concatenate),
    "pad": Rule(_pad_key, _pad),
    "rev": Rule(settings, _reverse),
}
