"""Layers made of many members. Each member has its own weights, state and draws."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import (
    Strategy,
    check_multihead_limits,
    checked_count,
    checked_options,
    chunked_multihead_map,
    route,
    vmap,
)
from abreast.nn._combinators import as_layer
from abreast.nn._layer import BALANCE_LOSS, Layer
from abreast.nn._linear import LECUN_NORMAL
from abreast.nn._member_kinds import (
    MemberArrays,
    MemberRunner,
    as_members,
    layer_kinds,
    refuse_shared_writes,
)
from abreast.nn._model import Model
from abreast.nn._scope import Scope
from abreast.trees import PyTree, kinds_of


class Ensemble(Layer):
    """`n` copies of `layer`, or a list of layers, with the members on axis 0 of each output.

    Args:
        layer: one layer; or with no `n`, a list with one layer for each member.
        n: the number of copies.
        in_axis: the axis of the input that gives each member its own, or one entry for each
            input. With None, all get the same.
        chunk: as for `ab.map`, as are `memory`, `strategy` and `mesh`.
    """

    _has_members = True

    layer: Any
    n: int | None = None
    in_axis: Any = None
    _: dataclasses.KW_ONLY
    chunk: int | None = None
    memory: int | float | str | None = None
    strategy: Strategy = "auto"
    mesh: jax.sharding.Mesh | None = None

    def __post_init__(self) -> None:
        checked_options(self.chunk, self.memory, self.strategy, self.mesh)
        self.layer = as_members("layer", self.layer, self.n)
        first = self.layer if self.n else self.layer[0]
        self.n_in, self.n_out = first.n_in, first.n_out

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        runner = MemberRunner(scope, layer_kinds(self, self.n), mesh=self.mesh)

        def member(arrays: MemberArrays, index: Any, x: PyTree) -> PyTree:
            y, own, shared = runner.run(arrays, index, x)
            if len(runner.kinds) > 1:
                refuse_shared_writes(shared, "an Ensemble of several kinds")
            return {"output": y, "own": MemberArrays(arrays.kind, {}, own), "shared state": shared}

        how: Any = {
            "chunk": self.chunk,
            "memory": self.memory,
            "strategy": self.strategy,
            "mesh": self.mesh,
        }
        out_axes = {"output": 0, "own": 0, "shared state": None}
        mapped = vmap(
            member, (0, 0, self.in_axis), out_axes, **{} if scope._call.shapes_only else how
        )
        members = runner.as_members()
        result = mapped(members, np.arange(len(members), dtype=np.uint32), x)
        for kind in kinds_of(result["own"]):
            runner.lifted.commit(kind.structure.build(kind.arrays).state)
        runner.lifted.commit(result["shared state"])
        return result["output"]


class MultiHead(Layer):
    """`num_heads` copies of `head`, which sees one example, with their results summed.

    Every input has the batch on axis 0. State is kept for each example and head.
    `num_parallel_heads` and `memory` are as for `ab.chunked_multihead_map`.
    """

    _has_members = True

    head: Any
    num_heads: int
    num_parallel_heads: int | None = None
    memory: int | float | str | None = None

    def __post_init__(self) -> None:
        checked_count("num_heads", self.num_heads)
        check_multihead_limits(self.num_parallel_heads, self.memory)
        self.head = as_layer("head", self.head)
        self.n_in, self.n_out = self.head.n_in, self.head.n_out

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        examples = len(jax.tree.leaves(x)[0])
        runner = MemberRunner(scope, layer_kinds(self, self.num_heads), state_axes=(examples,))
        (stacked,) = runner.stacked
        for path, array in stacked.state.items():
            if len(array) != examples:
                raise ValueError(f"{path!r} is kept for {len(array)} examples, not {examples}.")

        def pair(weights: Any, head: Any, state: Any, x: PyTree, example: Any) -> PyTree:
            y, own, shared = runner.run(MemberArrays(0, weights, state), head, x, example=example)
            refuse_shared_writes(shared, "a MultiHead")
            return y, own

        is_real = not scope._call.shapes_only
        mapped = chunked_multihead_map(
            pair,
            in_has_batch_dim=(False, False, True, True, True),
            in_has_head_dim=(True, True, True, False, False),
            out_has_batch_dim=True,
            out_has_head_dim=(False, True),
            num_parallel_heads=self.num_parallel_heads,
            memory=self.memory if is_real else None,
        )
        heads, batch = (np.arange(n, dtype=np.uint32) for n in (self.num_heads, examples))
        y, state = mapped(stacked.weights, heads, stacked.state, x, batch)
        runner.lifted.commit(state)
        return y


class Experts(Layer):
    """A mixture of `n` experts (or of a list), with a learned router, on `(..., features)`.

    An expert sees one vector, and may not write state. Each vector goes to its `top_k` experts,
    weighted by the router's probabilities, which are renormalized if `top_k` is above 1. Read the
    load-balancing loss with `nn.balance_loss`.
    """

    _has_members = True

    expert: Any
    n: int | None = None
    top_k: int = 1

    def __post_init__(self) -> None:
        self.expert = as_members("expert", self.expert, self.n)
        self.count = self.n or len(self.expert)
        if checked_count("top_k", self.top_k) > self.count:
            raise ValueError(f"`top_k` is {self.top_k}, but there are only {self.count} experts.")

    def forward(self, scope: Scope, x: Any) -> PyTree:
        rows = jnp.reshape(x, (-1, x.shape[-1]))
        chances = jax.nn.softmax(
            rows @ scope.weight("router", (x.shape[-1], self.count), LECUN_NORMAL)
        )
        weights, index = jax.lax.top_k(chances, self.top_k)
        if self.top_k > 1:
            weights = weights / weights.sum(-1, keepdims=True)
        load = jnp.bincount(index.ravel(), length=self.count) / index.size
        so_far = scope.state(BALANCE_LOSS, (), jax.nn.initializers.zeros)
        scope.set_state(BALANCE_LOSS, so_far + self.count * load @ chances.mean(0))

        runner = MemberRunner(scope, layer_kinds(self, self.n), read_only="inside an expert")

        def apply(arrays: MemberArrays, item: Any) -> PyTree:
            row, example, choice = item
            return runner.run(arrays, choice, row, example=example)[0]

        # Routing each choice as an example of its own gives it its own draws.
        examples = np.arange(index.size) // self.top_k
        items = rows[examples] if self.top_k > 1 else rows, examples, index.ravel()
        outputs = route(runner.as_members(), index.ravel(), items, fn=apply)

        def mixed(y: Any) -> Any:
            y = y.reshape(*index.shape, *y.shape[1:])
            total = jnp.einsum("ek,ek...->e...", weights, y).astype(jnp.result_type(y, float))
            return total.reshape(*x.shape[:-1], *total.shape[1:])

        return jax.tree.map(mixed, outputs)


def balance_loss(model: Model) -> jax.Array:
    """The load-balancing losses of all `Experts` in the call that returned `model`, summed.

    Each is `n` times the dot product of the experts' loads and mean probabilities: 1 when even.
    """
    losses = [x.sum() for path, x in model.state.items() if path.split("/")[-1] == BALANCE_LOSS]
    if not losses:
        raise ValueError("`model` has no Experts layer, so it has no load-balancing loss.")
    return jnp.stack(losses).sum()


class Repeat(Layer):
    """`n` copies of `block` in series, traced once. With `remat`, each is recomputed backwards."""

    _has_members = True

    block: Any
    n: int
    remat: bool = False

    def __post_init__(self) -> None:
        checked_count("n", self.n)
        self.block = as_layer("block", self.block)
        self.n_in, self.n_out = self.block.n_in, self.block.n_out
        if self.n_in != self.n_out:
            raise ValueError(
                f"`block` takes {self.n_in} inputs, so it must give as many, not {self.n_out}."
            )

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        runner = MemberRunner(scope, layer_kinds(self, self.n))

        def step(carry: Any, block: Any) -> Any:
            (x, state), (arrays, index) = carry, block
            y, own, shared = runner.run(arrays, index, x, shared=(runner.shared_weights, state))
            return (y, {**state, **shared}), own

        body = jax.checkpoint(step, prevent_cse=False) if self.remat else step
        blocks = runner.stacked[0], np.arange(self.n, dtype=np.uint32)
        (y, shared), own = jax.lax.scan(body, (x, runner.shared_state), blocks)
        runner.lifted.commit({**shared, **own})
        return y
