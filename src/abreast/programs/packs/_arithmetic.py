"""Rules for primitives that combine the entries along some axes."""

import functools
from collections.abc import Hashable, Sequence
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from abreast.programs._jaxprs import shape_of, type_of
from abreast.programs.packs._rule import Arrays, Rule, Site, as_it_is, lengths, settings
from abreast.programs.passes import Form

_LOWEST_IS_NEUTRAL = "reduce_max", "argmax"
_HIGHEST_IS_NEUTRAL = "reduce_min", "argmin"


def _neutral(name: str, dtype: np.dtype) -> np.ndarray:
    if name == "reduce_and":
        return np.asarray(~np.zeros((), dtype))
    if name not in _LOWEST_IS_NEUTRAL + _HIGHEST_IS_NEUTRAL:
        return np.array(name == "reduce_prod", dtype)
    extremes: tuple[float, float] = (False, True) if dtype == np.bool_ else (-np.inf, np.inf)
    if jnp.issubdtype(dtype, np.integer):
        extremes = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(extremes[name in _HIGHEST_IS_NEUTRAL], dtype)


def _reduction_key(eqn: JaxprEqn) -> Hashable:
    dtype = type_of(eqn.invars[0]).dtype
    # Complex numbers have no lowest, and some floats of 8 bits have no infinity.
    has_no_ends = jnp.issubdtype(dtype, np.complexfloating) or str(dtype).startswith("float8")
    is_ordered = eqn.primitive.name in _LOWEST_IS_NEUTRAL + _HIGHEST_IS_NEUTRAL
    return None if is_ordered and has_no_ends else settings(eqn)


def _reduce(site: Site) -> Arrays:
    (array,), name, axes = site.operands, site.eqn.primitive.name, site.eqn.params["axes"]
    filled = site.padding.filled(array, site.sizes(0), axes, _neutral(name, array.dtype))
    shares_gradient = name in ("reduce_max", "reduce_min") and jnp.issubdtype(array, np.floating)
    if shares_gradient and site.padding.derivatives and filled is not array:
        is_real = site.padding.mask(array.shape, site.sizes(0), axes)
        return [_extreme(name == "reduce_max", axes, filled, is_real)]
    return site.bind(filled)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extreme(is_max: bool, axes: Sequence[int], array: jax.Array, is_real: jax.Array) -> jax.Array:
    """Ties share the derivative, and the padding must not tie with a real infinity."""
    return (lax.reduce_max if is_max else lax.reduce_min)(array, axes)


@_extreme.defjvp
def _extreme_jvp(
    is_max: bool, axes: Sequence[int], primals: Arrays, tangents: Arrays
) -> tuple[jax.Array, jax.Array]:
    (array, is_real), extreme = primals, _extreme(is_max, axes, *primals)
    ties = (lax.eq(array, lax.expand_dims(extreme, axes)) & is_real).astype(array.dtype)
    return extreme, lax.reduce_sum(tangents[0] * ties, axes) / lax.reduce_sum(ties, axes)


def _cumulative_sum(site: Site) -> Arrays:
    filled = site.padding.filled(site.operands[0], site.sizes(0), [site.eqn.params["axis"]])
    return [site.sealed(*site.bind(filled))]


def _product(site: Site, summed: Sequence[Sequence[int] | None], **changes: object) -> Arrays:
    """The transposes sum over the other axes, so for those all must be zero."""
    axes = [None, None] if site.padding.is_differentiated else summed
    operands = [site.padding.filled(site.operands[i], site.sizes(i), axes[i]) for i in range(2)]
    return [site.sealed(*site.bind(*operands, **changes))]


def _dot(site: Site) -> Arrays:
    return _product(site, site.eqn.params["dimension_numbers"][0])


def _is_depthwise(eqn: JaxprEqn) -> bool:
    lhs, rhs, _ = eqn.params["dimension_numbers"]
    inputs, outputs = shape_of(eqn.invars[0])[lhs[1]], shape_of(eqn.invars[1])[rhs[0]]
    return bool(1 < eqn.params["feature_group_count"] == inputs == outputs)


def _convolution_key(eqn: JaxprEqn) -> Hashable:
    is_plain = eqn.params["feature_group_count"] == 1
    if not (is_plain or _is_depthwise(eqn)) or eqn.params["batch_group_count"] != 1:
        return None
    lhs, rhs, _ = eqn.params["dimension_numbers"]
    space = lengths(eqn, 0, lhs[2:]), lengths(eqn, 1, rhs[2:])
    return settings(eqn, "feature_group_count"), is_plain, space


def _convolution(site: Site) -> Arrays:
    lhs, rhs, _ = site.eqn.params["dimension_numbers"]
    if _is_depthwise(site.eqn):  # which may be lowered as a dense one, with zeros
        return _product(site, [None, None], feature_group_count=site.operands[0].shape[lhs[1]])
    return _product(site, [lhs[1:2], rhs[1:2]])


def _pooling_key(eqn: JaxprEqn) -> Hashable:
    """An axis that the window leaves alone may be padded."""
    params, shape = eqn.params, shape_of(eqn.invars[-1])
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    steps = zip(*(params[name] for name in names if name in params), strict=True)
    is_pooled = [max(s) > 1 or any(p) for s, p in zip(steps, params["padding"], strict=True)]
    return settings(eqn), *(size for size, flag in zip(shape, is_pooled, strict=True) if flag)


def _along_one_axis(parameter: str) -> Rule:
    """The other axes may be padded."""

    def key(eqn: JaxprEqn) -> Hashable:
        return settings(eqn), lengths(eqn, 0, [eqn.params.get(parameter, -1)])

    return Rule(key, as_it_is)


_REDUCTIONS = "reduce_sum", "reduce_prod", "reduce_and", "reduce_or", "reduce_xor"
_POOLINGS = (
    *("reduce_window_sum", "reduce_window_max", "reduce_window_min"),
    *("select_and_scatter_add", "select_and_gather_add"),
)
RULES = {
    **dict.fromkeys(
        _REDUCTIONS + _LOWEST_IS_NEUTRAL + _HIGHEST_IS_NEUTRAL, Rule(_reduction_key, _reduce)
    ),
    "cumsum": Rule(settings, _cumulative_sum),
    "dot_general": Rule(settings, _dot),
    **dict.fromkeys(
        ["conv_general_dilated", *(f"abreast_{form}_convolution" for form in get_args(Form))],
        Rule(_convolution_key, _convolution),
    ),
    **dict.fromkeys(_POOLINGS, Rule(_pooling_key, as_it_is)),
    **dict.fromkeys(
        ["cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"], _along_one_axis("axis")
    ),
    "sort": _along_one_axis("dimension"),
}
