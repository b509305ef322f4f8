"""Low-rank adapters."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from abreast.nn.core import (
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
from abreast.support import checked_count
from abreast.trees import check_predicate, describe

L = TypeVar("L", bound=Layer)


class LoRA(Layer):
    """`layer(x) + alpha / rank * x @ lora_a @ lora_b`, which starts equal to `layer`.

    To freeze `layer`, share it or leave it out with `trainable`.

    Args:
        layer: the one to adapt, from an array to an array.
        rank: the features between the two factors.
        alpha: scales what is added; by default, `rank`.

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

    def __post_init__(self) -> None:
        checked_layer("layer", self.layer)
        checked_count("rank", self.rank)

    @property
    def scale(self) -> float:
        return 1 if self.alpha is None else self.alpha / self.rank

    def forward(self, scope: Scope, x: jax.Array) -> jax.Array:
        y: jax.Array = scope.run(self.layer, x)
        a = scope.weight("lora_a", (x.shape[-1], self.rank), LECUN_NORMAL)
        b = scope.weight("lora_b", (self.rank, y.shape[-1]), jax.nn.initializers.zeros)
        return y + (self.scale * (jnp.asarray(x, y.dtype) @ a.astype(y.dtype))) @ b.astype(y.dtype)


def add_lora(
    model: Model,
    rank: int,
    where: Callable[[str], bool] | None = None,
    *,
    alpha: float | None = None,
    rng: ArrayLike = 0,
) -> Model:
    """`model` with a `LoRA` over its `Dense` layers, keeping the arrays that it has.

    Args:
        model: from `init` or a file.
        rank: of each adapter.
        where: a predicate on the path of a `Dense` that stands in a field; by default, all.
        alpha: as for `LoRA`.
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
    dense = [path for path, _ in layers_of_type(Dense, model.layer)]
    if not (ranks := {path: rank for path in dense if where is None or where(path)}):
        raise ValueError(f"`where` selects none of the model's Dense layers, {dense}.")
    layer = with_adapters(model.layer, ranks, alpha)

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


def with_adapters(layer: Runnable, ranks: Mapping[str, int], alpha: float | None) -> Runnable:
    """A copy with a `LoRA` of that rank over the `Dense` at each path."""
    adapted = {
        id(dense): LoRA(dataclasses.replace(dense, name=None), ranks[path], alpha, name=dense.name)
        for path, dense in layers_of_type(Dense, layer)
        if path in ranks
    }
    return copy.deepcopy(layer, adapted)


def layers_of_type(cls: type[L], layer: object, path: str = "") -> Iterator[tuple[str, L]]:
    """The outermost ones that stand in fields, with their paths."""
    if isinstance(layer, cls):
        yield path, layer
    elif isinstance(layer, Layer):
        for name, child in layer._children:
            yield from layers_of_type(cls, child, join(path, name))
