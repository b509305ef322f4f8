"""Layers with no weights that rearrange or merge the top of the data stack."""

from collections.abc import Sequence

import jax.numpy as jnp

from abreast.nn.core import Layer, Scope, pack, unpack
from abreast.support import checked_count
from abreast.trees import PyTree


class Select(Layer):
    """A layer that reorders, copies or drops its inputs, by giving those at `indices`.

    Args:
        indices: the items to give, where 0 is the top. They may repeat.
        n_in: how many items to take; at least as many as `indices` reach.

    Input:
        `n_in` items of any kind.

    Output:
        One item for each of `indices`.

    >>> Select([2, 0, 0])(("a", "b", "c"))
    ('c', 'a', 'a')
    """

    def __init__(
        self, indices: Sequence[int], n_in: int | None = None, name: str | None = None
    ) -> None:
        self.indices, self.name = tuple(checked_count("indices", i, least=0) for i in indices), name
        reach = max(self.indices, default=-1) + 1
        self.n_in = reach if n_in is None else checked_count("n_in", n_in, least=reach)
        self.n_out = len(self.indices)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack = unpack(x, self.n_in)
        return pack([stack[i] for i in self.indices])


class Dup(Select):
    """A layer that gives its input twice.

    Input:
        One item, `a`.

    Output:
        `(a, a)`.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__([0, 0], name=name)


class Swap(Select):
    """A layer that swaps its two inputs.

    Input:
        `(a, b)`.

    Output:
        `(b, a)`.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__([1, 0], name=name)


class Drop(Select):
    """A layer that discards its input.

    Input:
        One item.

    Output:
        `()`.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__([], n_in=1, name=name)


class Add(Layer):
    """A layer that adds its two inputs.

    Input:
        `(a, b)`, whose shapes broadcast together.

    Output:
        `a + b`.
    """

    n_in = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return x[0] + x[1]


class SubtractTop(Layer):
    """A layer that subtracts its first input from its second.

    Input:
        `(a, b)`, whose shapes broadcast together.

    Output:
        `b - a`.
    """

    n_in = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return x[1] - x[0]


class Multiply(Layer):
    """A layer that multiplies its two inputs.

    Input:
        `(a, b)`, whose shapes broadcast together.

    Output:
        `a * b`.
    """

    n_in = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return x[0] * x[1]


class Gate(Layer):
    """A layer that mixes two inputs by a gate: `gate * memory + (1 - gate) * candidate`.

    Input:
        Three arrays whose shapes broadcast together.

    Output:
        One array of that shape.
    """

    n_in = 3

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        memory, gate, candidate = x
        return gate * memory + (1 - gate) * candidate


class Concatenate(Layer):
    """A layer that concatenates its `n_items` inputs along `axis`.

    Args:
        n_items: how many arrays it takes.
        axis: the only one on which their shapes may differ.

    Input:
        `n_items` arrays.

    Output:
        One array, with the top item first along `axis`.
    """

    n_items: int = 2
    axis: int = -1

    def __post_init__(self) -> None:
        self.n_in = checked_count("n_items", self.n_items)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return jnp.concatenate(unpack(x, self.n_in), self.axis)


class Split(Layer):
    """A layer that splits its input into `n_items` equal parts along `axis`.

    Args:
        n_items: how many arrays it gives. It must divide the size of `axis`.
        axis: the one to cut.

    Input:
        One array.

    Output:
        `n_items` arrays, with the first part on top.
    """

    n_items: int = 2
    axis: int = -1

    def __post_init__(self) -> None:
        self.n_out = checked_count("n_items", self.n_items)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return pack(jnp.split(x, self.n_items, self.axis))
