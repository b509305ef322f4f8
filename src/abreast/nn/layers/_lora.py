"""Low-rank adapters."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from abreast.nn.core import (
    Layer,
    LayerSettings,
    Model,
    Scope,
    checked_layer,
    create,
    declare_for_creation,
    join,
)
from abreast.nn.layers._linear import LECUN_NORMAL, Dense
from abreast.support import checked_count


class LoRA(Layer):
    """`layer(x) + alpha / rank * x @ lora_a @ lora_b`, which starts equal to `layer`.

    `alpha` defaults to `rank`. To freeze `layer`, share it or leave it out with `trainable`.
    """

    layer: Layer
    rank: int
    alpha: float | None = None

    def __post_init__(self) -> None:
        checked_layer("layer", self.layer)
        checked_count("rank", self.rank)

    def forward(self, scope: Scope, x: Any) -> Any:
        y = scope.run(self.layer, x)
        a = scope.weight("lora_a", (x.shape[-1], self.rank), LECUN_NORMAL)
        b = scope.weight("lora_b", (self.rank, y.shape[-1]), jax.nn.initializers.zeros)
        scale = 1 if self.alpha is None else self.alpha / self.rank
        return y + (scale * (jnp.asarray(x, y.dtype) @ a.astype(y.dtype))) @ b.astype(y.dtype)


def add_lora(
    model: Model,
    rank: int,
    where: Callable[[str], bool] | None = None,
    *,
    alpha: float | None = None,
    rng: Any = 0,
) -> Model:
    """`model` with a `LoRA` over its `Dense` layers, keeping the arrays that it has.

    Args:
        model: from `init` or a file.
        rank: of each adapter.
        where: a predicate on the path of a `Dense` that stands in a field; by default, all.
        alpha: as for `LoRA`.
        rng: a seed or key for the new weights, whose names end in `lora_a` and `lora_b`.
    """
    dense = dict(_dense_layers(model.layer, ""))
    adapted = {
        id(layer): LoRA(dataclasses.replace(layer, name=None), rank, alpha, name=layer.name)
        for path, layer in dense.items()
        if where is None or where(path)
    }
    if not adapted:
        raise ValueError(f"`where` selects none of the model's Dense layers, {list(dense)}.")
    layer = copy.deepcopy(model.layer, adapted)

    weights, new = {}, []
    for request in declare_for_creation(layer, model.input_signature).requests:
        *parents, name = request.path.split("/")
        unwrapped = "/".join([*parents[:-1], name]) if parents[-1:] == ["layer"] else None
        old = request.path if request.path in model.weights else unwrapped
        if request.collection == "weights" and name.startswith("lora_") and old != request.path:
            new.append(request)
        elif request.collection == "weights":
            weights[request.path] = model.weights[old or request.path]
    return model.replace(layer=layer, weights={**weights, **create(new, rng)[0]})


def _dense_layers(layer: LayerSettings, path: str) -> list[tuple[str, Dense]]:
    if isinstance(layer, Dense):
        return [(path, layer)]
    return [
        found for name, child in layer._children for found in _dense_layers(child, join(path, name))
    ]
