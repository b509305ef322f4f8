"""Low-rank adapters."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from abreast.nn.core import (
    Arrays,
    Layer,
    Model,
    Runnable,
    Scope,
    checked_layer,
    create,
    declare_for_creation,
    join,
)
from abreast.nn.layers._linear import LECUN_NORMAL, Dense
from abreast.nn.layers._normalization import check_rate, drop
from abreast.support import checked_count, widened
from abreast.trees import check_predicate, describe, is_adapter, is_in_head

L = TypeVar("L", bound=Layer)


class LoRA(Layer):
    """A low-rank adapter, which computes `layer(x) + alpha / rank * x @ lora_a @ lora_b`.

    To freeze `layer`, share it or leave it out with `trainable`.

    Args:
        layer: the one to adapt, from an array to an array.
        rank: the features between the two factors.
        alpha: scales what is added; by default, `rank`.
        dropout: the share of the inputs to `lora_a` that is dropped in training.

    Input:
        `(..., features)`.

    Output:
        `(..., width)`, as `layer` gives.

    Weights:
        lora_a: `(features, rank)`, at first LeCun normal.
        lora_b: `(rank, width)`, at first zeros.
        layer/...: those of `layer`.
    """

    layer: Layer
    rank: int
    alpha: float | None = None
    dropout: float | None = None

    def __post_init__(self) -> None:
        checked_layer("layer", self.layer)
        checked_count("rank", self.rank)
        check_rate("dropout", self.dropout or 0)
        self.dropout = self.dropout or None  # so that 0 and None are one kind

    @property
    def scale(self) -> float:
        return 1 if self.alpha is None else self.alpha / self.rank

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        y: jax.Array = scope.run(self.layer, x)
        a = scope.weight("lora_a", (x.shape[-1], self.rank), LECUN_NORMAL)
        b = scope.weight("lora_b", (self.rank, y.shape[-1]), jax.nn.initializers.zeros)
        if self.dropout and scope.is_training_for("LoRA's dropout"):
            key = scope.rng()
            x = x if scope.shapes_only else drop(key, self.dropout, x, x.shape)
        return y + (self.scale * (jnp.asarray(x, y.dtype) @ a.astype(y.dtype))) @ b.astype(y.dtype)


def add_lora(
    model: Model,
    rank: int,
    where: Callable[[str], bool] | None = None,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    rng: ArrayLike = 0,
) -> Model:
    """Adds a `LoRA` adapter to the `Dense` layers of a model, and keeps the model's arrays.

    Args:
        model: from `init` or a file.
        rank: of each adapter.
        where: a predicate on the path of a `Dense` that stands in a field; by default, all. The
            head of a classifier from `load_bert` gets no adapter, and trains whole.
        alpha: as for `LoRA`.
        dropout: as for `LoRA`. It needs a loss that runs the model with `training=True`.
        rng: a seed or key for the new weights, whose names end in `lora_a` and `lora_b`.

    Returns:
        A new model, which gives the same outputs until it is trained. The weights of each adapted
        `Dense` move from `path/w` to `path/layer/w`, and likewise `b`.

    >>> sorted(add_lora(Dense(3).init(jnp.ones(5)), rank=2).weights)
    ['layer/b', 'layer/w', 'lora_a', 'lora_b']
    """
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be one nn.Model, as `init` gives, not {describe(model)}.")
    check_predicate("where", where)
    paths = (path for path, _ in layers_of_type(Dense, model.layer))
    dense = [path for path in paths if not is_in_head(join(path, "w"))]
    if not (ranks := {path: rank for path in dense if where is None or where(path)}):
        raise ValueError(f"`where` selects none of the model's Dense layers, {dense}.")
    layer = with_adapters(model.layer, ranks, alpha, dropout)

    weights, new = {}, []
    requests = declare_for_creation(layer, model.input_signature).requests
    for request in (r for r in requests if r.collection == "weights"):
        *parents, name = request.path.split("/")
        if request.path in model.weights:
            weights[request.path] = model.weights[request.path]
        elif name.startswith("lora_"):
            new.append(request)
        else:  # it has moved down, into the `layer` of its LoRA
            old_parents = parents[:-1] if parents[-1:] == ["layer"] else parents
            weights[request.path] = model.weights["/".join([*old_parents, name])]
    return model.replace(layer=layer, weights={**weights, **create(new, rng)[0]})


def merge_lora(model: Model) -> Model:
    """Folds each adapter into the matrix of its `Dense`, and returns a plain model.

    Args:
        model: from `add_lora` or `load_peft`. Its other arrays are not copied.

    Returns:
        A model with the layers and the paths of one that was never adapted, and the outputs of
        `model` in inference. Matrices keep their dtype, so 16 bits round small changes away.

    >>> sorted(merge_lora(add_lora(Dense(3).init(jnp.ones(5)), rank=2)).weights)
    ['b', 'w']
    """
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be one nn.Model, not {describe(model)}.")
    weights, adapters = dict(model.weights), dict(layers_of_type(LoRA, model.layer))
    for path, adapter in adapters.items():
        _fold_in(weights, path, adapter)
    for path in filter(is_adapter, weights):
        raise ValueError(
            f"`model` has an adapter at {path} that is shared, built inline or not over a Dense, "
            "so it cannot be merged."
        )
    return model.replace(layer=without_adapters(model.layer), weights=weights)


def _fold_in(weights: Arrays, path: str, adapter: LoRA) -> None:
    """Leaves the adapter's weights in place if they cannot be folded in."""
    inner = join(path, adapter.layer.name or "layer")
    if isinstance(adapter.layer, LoRA):
        _fold_in(weights, inner, adapter.layer)
    if type(_innermost(adapter)) is not Dense or join(inner, "w") not in weights:
        return
    a, b = (widened(weights.pop(join(path, name))) for name in ("lora_a", "lora_b"))
    w = weights.pop(join(inner, "w"))
    change = adapter.scale * jnp.matmul(a, b, precision="highest")
    weights[join(path, "w")] = (w + change).astype(w.dtype)
    if join(inner, "b") in weights:
        weights[join(path, "b")] = weights.pop(join(inner, "b"))


def _innermost(layer: Layer) -> Layer:
    return _innermost(layer.layer) if isinstance(layer, LoRA) else layer


def without_adapters(layer: Runnable) -> Runnable:
    """A copy with the `Dense` under each `LoRA` in its place."""
    adapters = (adapter for _, adapter in layers_of_type(LoRA, layer))
    bare = {id(each): dataclasses.replace(_innermost(each), name=each.name) for each in adapters}
    return copy.deepcopy(layer, bare)


def with_adapters(
    layer: Runnable, ranks: Mapping[str, int], alpha: float | None, dropout: float | None = None
) -> Runnable:
    """A copy with a `LoRA` of that rank over the `Dense` at each path."""
    adapted = {
        id(dense): LoRA(
            dataclasses.replace(dense, name=None), ranks[path], alpha, dropout, name=dense.name
        )
        for path, dense in layers_of_type(Dense, layer)
        if path in ranks
    }
    return copy.deepcopy(layer, adapted)


def layers_of_type(cls: type[L], layer: object, path: str = "") -> Iterator[tuple[str, L]]:
    """The outermost layers of type `cls` in the fields of `layer`, with their paths."""
    if isinstance(layer, cls):
        yield path, layer
    elif isinstance(layer, Layer):
        for name, child in layer._children:
            yield from layers_of_type(cls, child, join(path, name))
