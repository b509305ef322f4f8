"""Combinators that loop over, choose between, or wrap other layers."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import ChunkLoop, ChunkResult
from abreast.nn.combinators._composition import LayerLike, Stack, as_layer, run_on_stack
from abreast.nn.combinators._stack import Select
from abreast.nn.core import Arrays, Layer, Scope, ScopeFunction, eval_shape, lift, pack, unpack
from abreast.nn.transforms import cond, remat, scan, switch
from abreast.support import checked_count
from abreast.trees import PyTree


class Wrapper(Layer):
    """A layer around one other, with the same numbers of inputs and outputs."""

    layer: Any  # given as a LayerLike, and kept as a Layer

    def __post_init__(self) -> None:
        self.layer = as_layer("layer", self.layer)
        self.n_in, self.n_out = self.layer.n_in, self.layer.n_out

    def _inner(self, scope: Scope, x: PyTree) -> PyTree:
        return scope.run(self.layer, x)

    def _first_starved(self, available: int) -> tuple[Layer, int] | None:
        return self.layer, available


class Remat(Wrapper):
    """Recomputes `layer` in the backward pass, instead of storing its values.

    Args:
        layer: a layer, or a list for a `Serial`. It draws the same numbers in both passes.

    Input:
        As for `layer`.

    Output:
        As for `layer`.

    Weights:
        Those of `layer`, under its name or else `layer`.
    """

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return remat(scope, lambda scope: self._inner(scope, x))()


class Scan(Wrapper):
    """Runs `layer` along `axis`: from `(inputs..., carries...)` to `(outputs..., carries...)`.

    Args:
        layer: one step, from `(inputs..., carries...)` to `(outputs..., carries...)`. All steps
            have the same weights, and each draws afresh.
        axis: of the inputs, to run along; and of the outputs, to stack on.
        n_carry: how many of the last items pass from step to step.
        remat: whether the backward pass recomputes each step.

    Input:
        At least one item that has `axis`, and then the first carries.

    Output:
        The outputs of every step, stacked on `axis`, and then the last carries.

    Weights:
        Those of `layer`, under its name or else `layer`.

    >>> from abreast import nn
    >>> sums, total = Scan([nn.Add(), nn.Dup()])((jnp.array([1, 2, 3]), 0))
    >>> sums.tolist(), total.item()
    ([1, 3, 6], 6)
    """

    axis: int = 0
    n_carry: int = 1
    remat: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_carry < 0 or self.n_carry > min(self.n_in - 1, self.n_out):
            raise ValueError(
                f"`n_carry` is {self.n_carry}, but `layer` has {self.n_in} inputs and {self.n_out} "
                "outputs. It must take and give the carries, and take one more input to scan over."
            )

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack = unpack(x, self.n_in)
        scanned, stacked = self.n_in - self.n_carry, self.n_out - self.n_carry

        def step(scope: Scope, carry: Stack, inputs: Stack) -> tuple[Stack, Stack]:
            x, recomputed = pack(inputs + carry), remat(scope, self._inner, prevent_cse=False)
            outputs = unpack(recomputed(x) if self.remat else self._inner(scope, x), self.n_out)
            return outputs[stacked:], outputs[:stacked]

        xs = jax.tree.map(lambda a: jnp.moveaxis(a, self.axis, 0), stack[:scanned])
        carry, ys = scan(scope, step, stack[scanned:], xs)
        return pack(jax.tree.map(lambda a: jnp.moveaxis(a, 0, self.axis), ys) + carry)


class Chunk(Wrapper):
    """Runs `layer` on `chunk_size` examples at a time, in the backward pass too.

    Each chunk is a batch of its own: it draws its own random numbers, `BatchNorm` takes its
    statistics alone, and state passes from one chunk to the next. For other layers, the results
    are those of the whole batch.

    Args:
        layer: gives a row of each output for each example, on axis 0 as in every input.
        chunk_size: the most examples in a chunk. It need not divide their number.

    Input:
        As for `layer`, with every array of shape `(examples, ...)`.

    Output:
        As for `layer`, with every array of shape `(examples, ...)`.

    Weights:
        Those of `layer`, under its name or else `layer`.
    """

    chunk_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_count("chunk_size", self.chunk_size)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        sizes = {len(array) for array in jax.tree.leaves(x)}
        if len(sizes) != 1:
            raise ValueError(f"Every input needs one number of examples, but they have {sizes}.")
        (size,) = sizes
        if size <= self.chunk_size:
            return self._inner(scope, x)
        full, short = lift(scope, self._inner), lift(scope, self._inner)

        def run_chunk(
            count: int, start: jax.Array | np.int32, rows: PyTree, state: Arrays
        ) -> ChunkResult:
            lifted = full if count == self.chunk_size else short
            key = full.step_key(start // count) if lifted is full else short.key
            y, changed = lifted(lifted.weights, state, key, rows)
            if self.chunk_size == 1:  # a scalar then belongs to its one example
                y = jax.tree.map(lambda leaf: jnp.reshape(leaf, np.shape(leaf) or 1), y)
            if any(np.shape(leaf)[:1] != (count,) for leaf in jax.tree.leaves(y)):
                raise ValueError("`layer` must give one row of each output for each example.")
            return ChunkResult(y, {**state, **changed})

        result = ChunkLoop(size, self.chunk_size, recompute=True)(run_chunk, x, full.state)
        for lifted in (full, short):
            lifted.commit(result.carry)
        return result.rows


class BatchLeadingAxes(Wrapper):
    """Runs `layer` with the leading axes of its inputs merged into one batch axis.

    Args:
        layer: a layer, or a list for a `Serial`, on arrays of shape `(batch, ...)`.
        n_last_axes_to_keep: counted on the first input. The axes before them are the leading ones.

    Input:
        Arrays of shape `(*leading, ...)`, with the same leading axes.

    Output:
        The outputs of `layer`, each of shape `(*leading, ...)`.

    Weights:
        Those of `layer`, under its name or else `layer`.
    """

    n_last_axes_to_keep: int = 1

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        shapes, kept = [array.shape for array in jax.tree.leaves(x)], self.n_last_axes_to_keep
        leading = shapes[0][: len(shapes[0]) - kept]
        if len(shapes[0]) < kept or any(shape[: len(leading)] != leading for shape in shapes):
            raise ValueError(
                f"All inputs need the same leading axes, and the first needs {kept} more to keep."
            )
        merged = jax.tree.map(lambda a: a.reshape(math.prod(leading), *a.shape[len(leading) :]), x)
        return jax.tree.map(lambda a: a.reshape(*leading, *a.shape[1:]), self._inner(scope, merged))


class Cache(Wrapper):
    """Runs `layer` the first time, keeps its outputs as state, and returns those from then on.

    Args:
        layer: a layer, or a list for a `Serial`.

    Input:
        As for `layer`. Once the cache is full, its values do not matter.

    Output:
        As for `layer`. Only the model that `apply` returns remembers it.

    Weights:
        Those of `layer`, under its name or else `layer`.

    State:
        output_0, output_1, ...: the arrays of the output, at first zeros.
        is_full: a boolean scalar, at first False.
    """

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        zeros = jax.nn.initializers.zeros
        types, treedef = jax.tree.flatten(eval_shape(scope, self._inner, x))
        kept = [scope.state(f"output_{i}", t.shape, zeros, t.dtype) for i, t in enumerate(types)]
        is_full = scope.state("is_full", (), zeros, bool)

        def fill(scope: Scope) -> list[jax.Array]:
            return jax.tree.leaves(self._inner(scope, x))

        outputs = cond(scope, is_full, lambda scope: kept, fill)
        for i, output in enumerate(outputs):
            scope.set_state(f"output_{i}", output)
        scope.set_state("is_full", True)
        return jax.tree.unflatten(treedef, outputs)


def _check_alike(argument: str, branches: Sequence[Layer]) -> None:
    if len(counts := {(branch.n_in, branch.n_out) for branch in branches}) != 1:
        raise ValueError(
            f"{argument} must exist and agree in (n_in, n_out), but have {sorted(counts)}."
        )


class Cond(Layer):
    """Runs the layer `true` or the layer `false`, depending on the output of the layer `cond`.

    Args:
        cond: a layer whose one output is a scalar, the condition.
        true: runs if the condition holds.
        false: runs otherwise. It must agree with `true` in its numbers of inputs and outputs, and
            in the shapes and dtypes that it gives. By default, the inputs pass through.

    Input:
        The inputs of `cond`, and then those of the branches.

    Output:
        That of the branch taken. Only that branch changes state.

    Weights:
        Those of all three, each under its name or else `cond`, `true` or `false`.
    """

    cond: Any  # each is given as a LayerLike, and kept as a Layer
    true: Any
    false: Any = None

    def __post_init__(self) -> None:
        self.cond, self.true = as_layer("cond", self.cond), as_layer("true", self.true)
        if self.false is None:
            self.false = Select(range(self.true.n_in))
        self.false = as_layer("false", self.false)
        _check_alike("`true` and `false`", (self.true, self.false))
        if self.cond.n_out != 1:
            raise ValueError(f"`cond` must have one output, but has {self.cond.n_out}.")
        self.n_in, self.n_out = self.cond.n_in + self.true.n_in, self.true.n_out

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack = unpack(x, self.n_in)
        (pred,) = run_on_stack(scope, self.cond, stack)
        true, false = (_runner(layer, stack[self.cond.n_in :]) for layer in (self.true, self.false))
        return cond(scope, pred, true, false)


class Switch(Layer):
    """Runs the branch that its first input selects. An index out of range is clamped.

    Args:
        *branches: layers, which must agree in their numbers of inputs and outputs, and in the
            shapes and dtypes that they give. None passes one item; a list is a `Serial`.

    Input:
        An integer scalar, and then the inputs of the branches.

    Output:
        That of the branch taken. Only that branch changes state.

    Weights:
        Those of every branch, under its name or else its index.

    >>> from abreast import nn
    >>> Switch(nn.Add(), nn.Multiply())((1, jnp.array(2), jnp.array(5))).item()
    10
    """

    _listed_field = "branches"

    def __init__(self, *branches: LayerLike, name: str | None = None) -> None:
        self.branches, self.name = tuple(as_layer("branches", b) for b in branches), name
        _check_alike("`branches`", self.branches)
        self.n_in, self.n_out = 1 + self.branches[0].n_in, self.branches[0].n_out

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        index, *stack = unpack(x, self.n_in)
        return switch(scope, index, [_runner(branch, stack) for branch in self.branches])


def _runner(layer: Layer, stack: Sequence[PyTree]) -> ScopeFunction:
    return lambda scope: scope.run(layer, pack(stack))
