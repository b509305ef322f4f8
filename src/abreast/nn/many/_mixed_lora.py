"""One batch whose examples each have their own adapter."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from abreast.mapping import Members, checked_examples, checked_index, vmap
from abreast.nn.core import Arrays, Model, join
from abreast.nn.layers import Dense, LoRA, layers_of_type, with_adapters, without_adapters
from abreast.trees import (
    Kind,
    PyTree,
    check_shared_equal,
    describe,
    kinds_of,
    listed,
    take_traced_rows,
)


@dataclasses.dataclass(frozen=True)
class _Rows:
    """An array of the members of one kind. It has a row for each, unless it is shared."""

    array: jax.Array
    members: tuple[int, ...]
    is_shared: bool

    @property
    def stacked(self) -> jax.Array:
        return jax.lax.broadcast(self.array, [len(self.members)]) if self.is_shared else self.array


class Mixed(NamedTuple):
    """`shared` lacks the weights and the state in `own`, which have a row for each example."""

    shared: Model
    own: tuple[Arrays, Arrays]

    def model(self, own: tuple[Arrays, Arrays]) -> Model:
        """The model of one example, given that example's own weights and state."""
        return Model(self.shared.layer, self.shared.weights | own[0], self.shared.state | own[1])


def mix_lora(adapters: Members | Iterable[Model], index: ArrayLike, x: PyTree) -> PyTree:
    """Runs example `i` through `adapters[index[i]]`, and the backbone once for the whole batch.

    Args:
        adapters: models from `add_lora` on one backbone, with any ranks, scales and adapted
            layers; the bare model may be one. A `Members` must share the backbone. In a list, all
            but the adapters' weights must be equal.
        index: integers of shape `(examples,)`. One that is out of range raises if concrete, and
            gives NaN if traced.
        x: the packed input, with examples on axis 0 of every array.

    Returns:
        The packed output of inference, with each example as its model gives it in a batch of one.

    >>> from abreast import nn
    >>> base = nn.Dense(3).init(jnp.ones((1, 5)))
    >>> adapters = [base, nn.add_lora(base, rank=2), nn.add_lora(base, rank=4)]
    >>> mix_lora(adapters, [2, 0, 1, 2], jnp.ones((4, 5))).shape
    (4, 3)
    """
    mixed = mixed_adapters(adapters, index)
    x = checked_examples(x, np.shape(index)[0])

    def one(own: tuple[Arrays, Arrays], example: PyTree) -> PyTree:
        outputs = mixed.model(own)(jax.tree.map(lambda a: a[None], example))
        return jax.tree.map(_only_example, outputs)

    return vmap(one, strategy="vmap")(mixed.own, x)


def mixed_adapters(adapters: Members | Iterable[Model], index: ArrayLike) -> Mixed:
    """The adapters of each example, padded to the same ranks, and the backbone."""
    if not isinstance(adapters, Members):
        adapters = _on_one_backbone(listed("adapters", adapters))
    if np.ndim(index) != 1:
        raise ValueError(f"`index` must have one integer for each example, not {describe(index)}.")
    chosen = checked_index(index, None, len(adapters), "adapters")
    kinds = list(map(_Adapted, kinds_of(adapters)))
    for kind in kinds:
        if kind.backbone != kinds[0].backbone:
            raise ValueError(
                f"Member {kind.members[0]} of `adapters` has another backbone than member 0. Make "
                "them all from one model, or use ab.route."
            )
    paths = dict.fromkeys(path for kind in kinds for path in kind.adapters)
    ranks = {p: max(k.adapters[p].rank for k in kinds if p in k.adapters) for p in paths}
    shared, own = _joined([kind.weights_for(ranks) for kind in kinds])
    shared_state, own_state = _joined([kind.state for kind in kinds])
    if not shared:
        raise ValueError(
            "`adapters` share no weights, so each example would get a copy of the backbone. Make "
            """the Members with `shared=lambda path: "lora_" not in path`."""
        )
    rows = jnp.asarray(np.argsort(np.concatenate([kind.members for kind in kinds])))
    rows = rows.at[chosen].get(mode="fill", fill_value=len(rows), wrap_negative_indices=False)
    taken = jax.tree.map(lambda array: take_traced_rows(array, rows), (own, own_state))
    backbone = Model(with_adapters(kinds[0].backbone, ranks, None), shared, shared_state)
    return Mixed(backbone, taken)


def _on_one_backbone(models: Sequence[Model]) -> Members:
    try:
        return Members(models, lambda path: "lora_" not in path)
    except ValueError as error:
        error.add_note(
            "A list of `adapters` shares all but their own weights. To pass them through jit or "
            "grad, or to give each a head of its own, make a Members first."
        )
        raise


class _Adapted:
    """The models of one kind, as a backbone and its adapters by path."""

    def __init__(self, kind: Kind) -> None:
        self.members, pairs = kind.members, zip(kind.arrays, kind.shared, strict=True)
        model: PyTree = kind.structure.build([_Rows(x, kind.members, flag) for x, flag in pairs])
        if not issubclass(type(model), Model):
            raise TypeError(
                f"Each of `adapters` must be an nn.Model, but member {kind.members[0]} is a "
                f"{type(model).__name__}. For members of any type, use ab.route."
            )
        self._weights: dict[str, _Rows] = model.weights
        self.state: dict[str, _Rows] = model.state
        self.adapters = dict(layers_of_type(LoRA, model.layer))
        for path, adapter in self.adapters.items():
            if not isinstance(adapter.layer, Dense) or join(path, "layer/w") not in self._weights:
                raise ValueError(
                    f"Member {kind.members[0]} of `adapters` has an adapter at {path!r} that is "
                    "tied, shared or not over a plain Dense, so it cannot be mixed. Use ab.route."
                )
        self.backbone = without_adapters(model.layer)

    def weights_for(self, ranks: Mapping[str, int]) -> dict[str, _Rows]:
        """Weights that give this kind's outputs, with adapters of these ranks and a scale of 1."""
        weights = dict(self._weights)
        for path, rank in ranks.items():
            for name in "w", "b":
                if join(path, name) in weights:
                    weights[join(path, f"layer/{name}")] = weights.pop(join(path, name))
            a, b = self._factors(path, weights[join(path, "layer/w")])
            stack, room = [(0, 0)] * (a.ndim - 2), (0, rank - a.shape[-1])
            a, b = jnp.pad(a, [*stack, (0, 0), room]), jnp.pad(b, [*stack, room, (0, 0)])
            weights[join(path, "lora_a")] = _Rows(a, self.members, False)
            weights[join(path, "lora_b")] = _Rows(b, self.members, False)
        return weights

    def _factors(self, path: str, w: _Rows) -> tuple[jax.Array, jax.Array]:
        if path in self.adapters:
            a, b = (self._weights[join(path, name)].stacked for name in ("lora_a", "lora_b"))
            return a, b * self.adapters[path].scale
        *stack, features, width = w.array.shape[not w.is_shared :]
        stack = [len(self.members), *stack]
        return jnp.zeros((*stack, features, 0), np.float32), jnp.zeros(
            (*stack, 0, width), np.float32
        )


def _joined(by_kind: Sequence[Mapping[str, _Rows]]) -> tuple[Arrays, Arrays]:
    """The arrays that all kinds share; and the others, with the rows of one kind after another."""
    shared, own = {}, {}
    for path, first in by_kind[0].items():
        column = [arrays[path] for arrays in by_kind]
        if all(rows.is_shared for rows in column):
            for rows in column:
                who = f"members 0 and {rows.members[0]}"
                check_shared_equal(path, first.array, rows.array, who)
            shared[path] = first.array
        else:
            own[path] = jnp.concatenate([rows.stacked for rows in column])
    return shared, own


def _only_example(output: jax.Array) -> jax.Array:
    if np.shape(output)[:1] != (1,):
        raise ValueError(
            f"The models of `adapters` must keep the examples on axis 0, but for one example they "
            f"give {describe(output)}."
        )
    return output[0]
