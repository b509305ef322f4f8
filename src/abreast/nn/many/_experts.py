"""A mixture of experts."""

from typing import cast

import jax
import jax.numpy as jnp

from abreast.mapping import route
from abreast.nn.combinators import LayerLike
from abreast.nn.core import BALANCE_LOSS, Layer, Model, Scope
from abreast.nn.layers import LECUN_NORMAL
from abreast.nn.many._members import as_members
from abreast.nn.many._runner import MemberArrays, MemberRunner
from abreast.support import checked_count
from abreast.trees import PyTree


class Experts(Layer):
    """A mixture of `n` experts (or of a list), with a learned router, on `(..., features)`.

    Each vector goes to its `top_k` experts, weighted by the router's probabilities, which are
    renormalized if `top_k` is above 1.

    Args:
        expert: one layer; or with no `n`, a list with one layer for each expert. It sees one
            vector, `(features,)`, and may not write state.
        n: the number of copies.
        top_k: how many experts each vector goes to.
        masked: whether a second input marks the padding.

    Input:
        `(..., features)`; then, with `masked`, booleans of shape `(...)`, False on padding.

    Output:
        `(..., *shape)`, for each array of that shape that an expert gives. Padding gives zeros,
        and does not count in the balance loss.

    Weights:
        router: `(features, experts)`.
        expert/...: those of `expert`, each of shape `(n, ...)`, or under its name if it has one.
            In a list, equal layers are stacked under the name of the first, or `expert/<index>`.

    State:
        balance_loss: a scalar, from the last call. Read it with `nn.balance_loss`.

    >>> from abreast import nn
    >>> Experts(nn.Dense(3), n=4, top_k=2).output_signature(jnp.ones((2, 7, 5))).shape
    (2, 7, 3)
    """

    has_members = True

    expert: LayerLike
    n: int | None = None
    top_k: int = 1
    masked: bool = False

    def __post_init__(self) -> None:
        self.expert = as_members("expert", self.expert, self.n)
        self.n_in = 1 + self.masked
        self.count = len(self.expert) if isinstance(self.expert, tuple) else cast(int, self.n)
        if checked_count("top_k", self.top_k) > self.count:
            raise ValueError(f"`top_k` is {self.top_k}, but there are only {self.count} experts.")

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        x, mask = x if self.masked else (x, None)
        rows = jnp.reshape(x, (-1, x.shape[-1]))
        if mask is not None:
            mask = _checked_mask(mask, x).ravel()
            # Padding may hold NaN, and zeros could give NaN gradients; a real row does neither.
            rows = jnp.where(mask[:, None], rows, jnp.where(mask.any(), rows[mask.argmax()], 0))
        router = scope.weight("router", (x.shape[-1], self.count), LECUN_NORMAL)
        chances = jax.nn.softmax(rows @ router)
        weights, index = jax.lax.top_k(chances, self.top_k)
        if self.top_k > 1:
            weights = weights / weights.sum(-1, keepdims=True)
        so_far = scope.state(BALANCE_LOSS, (), jax.nn.initializers.zeros)
        scope.set_state(BALANCE_LOSS, so_far + self._imbalance(chances, index, mask))

        runner = MemberRunner(scope, self, self.n, read_only="inside an expert")

        def run_expert(
            arrays: MemberArrays, item: tuple[jax.Array, jax.Array, jax.Array]
        ) -> PyTree:
            row, example, choice = item
            return runner.run(arrays, choice, row, example=example)[0]

        # Routing each choice as an example of its own gives it its own draws.
        examples = jnp.arange(index.size) // self.top_k
        items = (rows[examples] if self.top_k > 1 else rows), examples, index.ravel()
        outputs = route(runner.as_members(), index.ravel(), items, fn=run_expert)

        def mixed(y: jax.Array) -> jax.Array:
            y = y.reshape(*index.shape, *y.shape[1:])
            total = jnp.einsum("ek,ek...->e...", weights, y).astype(jnp.result_type(y, float))
            if mask is not None:
                total = jnp.where(jnp.expand_dims(mask, range(1, total.ndim)), total, 0)
            return total.reshape(*x.shape[:-1], *total.shape[1:])

        return jax.tree.map(mixed, outputs)

    def _imbalance(self, chances: jax.Array, index: jax.Array, mask: jax.Array | None) -> jax.Array:
        if mask is None:
            load = jnp.bincount(index.ravel(), length=self.count) / index.size
            return self.count * load @ chances.mean(0)
        shares = mask / jnp.maximum(mask.sum(), 1)
        load = jnp.bincount(
            index.ravel(), shares.repeat(self.top_k) / self.top_k, length=self.count
        )
        return self.count * load @ (shares @ chances)


def _checked_mask(mask: jax.Array, x: jax.Array) -> jax.Array:
    if jnp.shape(mask) != x.shape[:-1]:
        raise ValueError(
            f"The mask has shape {jnp.shape(mask)}, but needs {x.shape[:-1]}: one boolean for each "
            "vector of the input."
        )
    return jnp.asarray(mask, bool)


def balance_loss(model: Model) -> jax.Array:
    """The load-balancing losses of all `Experts` in the call that returned `model`, summed.

    Each is `n` times the dot product of the experts' loads and mean probabilities: 1 when even.

    Args:
        model: as `Model.apply` returned it, with at least one `Experts`.

    Returns:
        A scalar, to scale and add to the loss.
    """
    losses = [x.sum() for path, x in model.state.items() if path.split("/")[-1] == BALANCE_LOSS]
    if not losses:
        raise ValueError("`model` has no Experts layer, so it has no load-balancing loss.")
    return jnp.stack(losses).sum()
