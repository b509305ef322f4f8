"""`generate`: continuing prompts, each with its own adapter, in one compiled loop."""

import functools
from collections.abc import Iterable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from abreast import nn
from abreast.mapping import Members, checked_index
from abreast.models._llama import Decoding, Llama
from abreast.models._naming import LLAMA
from abreast.models._sampling import Sampling, checked_sampling, next_token
from abreast.nn.core import Arrays
from abreast.nn.layers import layers_of_type, safe_to_batch
from abreast.nn.many import Mixed, mixed_adapters
from abreast.programs.passes import fold_in_each
from abreast.support import checked_count
from abreast.trees import as_key, describe, listed

_SHORTEST_BUCKET = 16
_TOKENS_AT_ONCE = 256  # of all prompts together: enough for large products, in little memory
_GROUPS, _ROWS = "groups", "rows"


class Generated(NamedTuple):
    """What `generate` returns: the new tokens of each row, without its prompt.

    Args:
        ids: `(batch, max_new_tokens)`. A row that has stopped repeats its last token.
        mask: the same shape; True up to and including a row's stop token. A row whose logits are
            not finite ends before that token.
    """

    ids: Array
    mask: Array


def generate(
    model: nn.Model | Members | Iterable[nn.Model],
    ids: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    max_new_tokens: int,
    index: ArrayLike | None = None,
    stop: int | Iterable[int] | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    key: int | Array | None = None,
) -> Generated:
    """Continues each prompt, until it gives a stop token or has `max_new_tokens` new ones.

    It compiles by itself, so call it outside `jit`.

    Args:
        model: from `load_llama`, with any adapters; or with `index`, several on one backbone, as
            for `nn.mix_lora`.
        ids: the prompts, `(batch, tokens)`.
        mask: the same shape; 0 or False on padding, which may be at either end.
        max_new_tokens: the most tokens to add to each prompt.
        index: for each row, which of the models continues it.
        stop: the ids that end a row. By default they are the model's own; `()` is none.
        temperature: 0 takes the likeliest token. Above that it samples, and divides the logits.
        top_k: samples among only that many of the likeliest tokens, and any that tie with them.
        top_p: then among only the fewest of the likeliest whose chances add up to this.
        key: for sampling, a seed or a key, of which row `i` gets `fold_in(key, i)`; or a key for
            each row.

    Returns:
        A `Generated`, with the `ids` and the `mask` of the new tokens.
    """
    count = checked_count("max_new_tokens", max_new_tokens)
    sampling = checked_sampling(temperature, top_k, top_p, key is not None)
    prompts, lengths = _from_the_left(ids, mask)
    mixed, groups = _grouped(model, index, len(prompts))
    if not isinstance(layer := mixed.shared.layer, Llama):
        raise TypeError(f"`model` must come from load_llama, but is {mixed.shared}.")
    if layer.context is not None and lengths.max() + count > layer.context:
        raise ValueError(
            f"Row {lengths.argmax()} has {lengths.max()} tokens and `max_new_tokens` is {count}, "
            f"but the model's context holds only {layer.context}. Shorten one of them."
        )
    _check_ids("ids", prompts, layer)
    keys = as_key("key", 0 if key is None else key, len(prompts))
    keys = keys if keys.ndim else fold_in_each(keys, len(prompts))
    mixed = mixed._replace(shared=mixed.shared.replace(layer=layer.as_variant(Decoding)))
    given = prompts.astype(np.int32), lengths, keys, groups, _stop_ids(stop, layer), sampling
    return Generated(*_generate(mixed, *given, count))


def _from_the_left(ids: ArrayLike, mask: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """The prompts, padded at the end to a power of two, and their true lengths."""
    if any(isinstance(x, jax.core.Tracer) for x in (ids, mask)):
        raise TypeError("`generate` needs the values of `ids` and `mask`. Call it outside `jit`.")
    if isinstance(ids, list) and len(set(map(np.shape, ids))) > 1:
        raise ValueError("The rows of `ids` differ in length. Pad them, and give a `mask`.")
    ids = np.asarray(ids)
    if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
        raise ValueError(f"`ids` must be integers of shape (batch, tokens), not {describe(ids)}.")
    flags = np.ones(ids.shape, bool) if mask is None else np.asarray(mask)
    if flags.shape != ids.shape or not np.isin(flags, (0, 1)).all():
        raise ValueError(
            f"`mask` must be 0 on padding and 1 elsewhere, with the shape of `ids`, {ids.shape}; "
            f"not {describe(flags)}."
        )
    lengths = np.count_nonzero(flags, axis=1).astype(np.int32)
    if not lengths.all():
        raise ValueError(f"Row {lengths.argmin()} of `mask` has no token. A prompt needs one.")
    width = max(_SHORTEST_BUCKET, 1 << (int(lengths.max()) - 1).bit_length())
    prompts = np.zeros((len(ids), width), ids.dtype)
    prompts[np.arange(width) < lengths[:, None]] = ids[flags.astype(bool)]
    return prompts, lengths


def _grouped(
    model: nn.Model | Members | Iterable[nn.Model], index: ArrayLike | None, rows: int
) -> tuple[Mixed, np.ndarray]:
    """The adapters of equally large groups of rows, and the rows in each group.

    A copy of its adapter for each row would take a sixth of a step to read.
    """
    if isinstance(model, nn.Model):
        if index is not None:
            raise ValueError("`index` picks among several models, but `model` is one.")
        return Mixed(model, ({}, {})), np.arange(rows, dtype=np.int32)[None]
    if index is None or np.shape(index) != (rows,):
        raise ValueError(
            f"`model` is {describe(model)}, so `index` must say which of them continues each of "
            f"the {rows} rows; it is {describe(index)}."
        )
    models = model if isinstance(model, Members) else listed("model", model)
    index = np.asarray(checked_index(index, None, len(models), "adapters"))
    size = np.gcd.reduce(np.unique_counts(index).counts)
    groups = np.argsort(index, stable=True).astype(np.int32).reshape(-1, size)
    return mixed_adapters(models, index[groups[:, 0]]), groups


def _stop_ids(stop: int | Iterable[int] | None, layer: Llama) -> np.ndarray:
    if stop is None and layer.stop is None:
        raise ValueError(
            "The model names no end-of-text token. Give `stop`, or `stop=()` for none."
        )
    if stop is None:
        return np.array(layer.stop, np.int32)
    is_array = isinstance(stop, np.ndarray | Array) or not isinstance(stop, Iterable)
    ids = np.asarray(stop if is_array else list(cast(Iterable[int], stop))).ravel()
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"`stop` must be token ids, as from the tokenizer, not {stop!r}.")
    _check_ids("stop", ids, layer)
    return ids.astype(np.int32)


def _check_ids(argument: str, ids: np.ndarray, layer: Llama) -> None:
    for bad in ids[(ids < 0) | (ids >= layer.embeddings.vocabulary)]:
        raise IndexError(
            f"`{argument}` has {bad}, but the model's ids run from 0 to "
            f"{layer.embeddings.vocabulary - 1}."
        )


class _Row(NamedTuple):
    """The state of one row in the loop. `token` is the last, which the cache does not hold yet."""

    step: Array
    token: Array
    is_running: Array
    cache: nn.KVCache
    ids: Array
    mask: Array


@functools.partial(jax.jit, static_argnames="count")
def _generate(
    mixed: Mixed,
    prompts: Array,
    lengths: Array,
    keys: Array,
    groups: Array,
    stop: Array,
    sampling: Sampling | None,
    count: int,
) -> tuple[Array, Array]:
    (rows, width), longest = prompts.shape, lengths.max()
    chunk = min(width, max(4, _TOKENS_AT_ONCE >> (rows - 1).bit_length()))

    def of_row(
        own: tuple[Arrays, Arrays], prompt: Array, length: Array, key: Array
    ) -> tuple[Array, Array]:
        model = mixed.model(own)

        # Padding is written to the cache too, but a new token takes its slot before any sees it.
        def read_chunk(number: Array, cache: nn.KVCache) -> nn.KVCache:
            positions = number * chunk + jnp.arange(chunk, dtype=np.int32)
            ids = lax.dynamic_slice_in_dim(prompt, number * chunk, chunk)
            return cast(nn.KVCache, model((ids[None], positions[None], cache))[1])

        def add_token(row: _Row) -> _Row:
            position = length - 1 + row.step
            logits, cache = model((row.token[None, None], position[None, None], row.cache))
            token = next_token(logits[0, 0], sampling, jax.random.fold_in(key, row.step))
            is_real = row.is_running & jnp.isfinite(logits).all()  # an adapter may have diverged
            token = jnp.where(is_real, token, row.token)
            ids, mask = row.ids.at[row.step].set(token), row.mask.at[row.step].set(is_real)
            return _Row(row.step + 1, token, is_real & (token != stop).all(), cache, ids, mask)

        def goes_on(row: _Row) -> Array:
            # One answer for all rows, or `vmap` would select between whole caches at each step.
            is_any_running: Array = lax.pmax(row.is_running.astype(np.int32), (_GROUPS, _ROWS)) > 0
            return (row.step < count) & is_any_running

        chunks = (longest - 1 + chunk - 1) // chunk
        cache = lax.fori_loop(jnp.int32(0), chunks, read_chunk, _empty_cache(model, width + count))
        blank = jnp.zeros(count, np.int32), jnp.zeros(count, bool)
        first = _Row(jnp.int32(0), prompt[length - 1], jnp.bool_(True), cache, *blank)
        last = lax.while_loop(goes_on, add_token, first)
        return jnp.where(last.mask, last.ids, last.token), last.mask

    # The loop over blocks needs them on the first axis, and would move them there at every step.
    axes = tuple({path: int(LLAMA.is_stacked(path)) for path in arrays} for arrays in mixed.own)
    own = jax.tree.map(lambda array, axis: jnp.moveaxis(array, 0, axis), mixed.own, axes)
    of_group = jax.vmap(of_row, (None, 0, 0, 0), axis_name=_ROWS)
    of_groups = jax.vmap(of_group, (axes, 0, 0, 0), axis_name=_GROUPS)
    keys = lax.map(safe_to_batch, keys)
    ids, mask = of_groups(own, prompts[groups], lengths[groups], keys[groups])
    places = jnp.argsort(groups.ravel())
    return ids.reshape(rows, count)[places], mask.reshape(rows, count)[places]


def _empty_cache(model: nn.Model, slots: int) -> nn.KVCache:
    """An empty cache for one row of the model."""
    ((_, blocks),) = layers_of_type(nn.Repeat, model.layer)
    ((_, heads),) = layers_of_type(nn.Attention, model.layer)
    dtype = model.weights["embeddings/w"].dtype
    return nn.KVCache.empty(blocks.n, 1, slots, heads.groups, heads.size, dtype)
