"""Choosing the next token from its logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from abreast.support import checked_count


class Sampling(NamedTuple):
    """The settings of sampling. They are traced, so that other values cause no new compile."""

    temperature: np.float32
    top_k: np.float32 | None
    top_p: np.float32 | None


def checked_sampling(
    temperature: float, top_k: int | None, top_p: float | None, has_key: bool
) -> Sampling | None:
    """The checked settings of sampling, or None if the choice is greedy."""
    if not 0 <= temperature < np.inf:
        raise ValueError(f"`temperature` must be a number of at least 0, not {temperature!r}.")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"`top_p` must be above 0 and at most 1, not {top_p!r}.")
    if not temperature:
        if top_k is not None or top_p is not None:
            raise ValueError(
                "`top_k` and `top_p` are for sampling, but a `temperature` of 0 is greedy. Give "
                "`temperature=1.0` and a `key`, or leave them out."
            )
        return None
    if not has_key:
        raise ValueError("A `temperature` above 0 samples, which needs a `key`, such as `key=0`.")
    count = None if top_k is None else np.float32(checked_count("top_k", top_k))
    share = None if top_p in (None, 1) else np.float32(top_p)
    return Sampling(np.float32(temperature), count, share)


def next_token(logits: Array, sampling: Sampling | None, key: Array) -> Array:
    if sampling is None:
        return jnp.argmax(logits).astype(np.int32)
    return jax.random.categorical(key, filtered(logits, sampling)).astype(np.int32)


def filtered(logits: Array, sampling: Sampling) -> Array:
    """One row's logits at the temperature, and minus infinity for what `top_k` or `top_p` drops."""
    logits = logits.astype(np.float32)
    logits = (logits - logits.max()) / sampling.temperature
    if sampling.top_k is not None:
        logits = _best(logits, jnp.ones_like(logits), sampling.top_k)
    if sampling.top_p is not None:
        logits = _best(logits, jax.nn.softmax(logits), sampling.top_p)
    return logits


def _best(logits: Array, weights: Array, limit: np.float32) -> Array:
    """Keeps each token for which the better ones weigh less than `limit`. The best logit is 0.

    Sorting a vocabulary would take longer than the model does. Floats of one sign are ordered as
    their bits are, so this finds the bound one bit at a time.
    """
    gaps = lax.bitcast_convert_type(jnp.abs(logits), np.int32)

    def with_bit(number: Array, bound: Array) -> Array:
        wider = bound | jnp.int32(1 << 30) >> number.astype(np.int32)
        return jnp.where(jnp.where(gaps < wider, weights, 0).sum() < limit, wider, bound)

    return jnp.where(gaps <= lax.fori_loop(0, 31, with_bit, jnp.int32(0)), logits, -np.inf)
