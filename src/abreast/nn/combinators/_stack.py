"""Layers with no weights that rearrange or merge the top of the data stack."""

from collections.abc import Sequence

import jax.numpy as jnp

from abreast.nn.core import Layer, Scope, pack, unpack
from abreast.support import checked_count
from abreast.trees import PyTree


class Select(Layer):
    """Replaces the top `n_in` items (by default, as many as `indices` reach) with those chosen.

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
    """Copies the top item.

    Input:
        One item, `a`.

    Output:
        `(a, a)`.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__([0, 0], name=name)


class Swap(Select):
    """Swaps the top two items.

    Input:
        `(a, b)`.

    Output:
        `(b, a)`.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__([1, 0], name=name)


class Drop(Select):
    """Drops the top item.

    Input:
        One item.

    Output:
        `()`.
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__([], n_in=1, name=name)


class Add(Layer):
    """Adds the top two items.

    Input:
        `(a, b)`, whose shapes broadcast together.

    Output:
        `a + b`.
    """

    n_in = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return x[0] + x[1]


class SubtractTop(Layer):
    """Subtracts the top item from the one below it.

    Input:
        `(a, b)`, whose shapes broadcast together.

    Output:
        `b - a`.
    """

    n_in = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return x[1] - x[0]


class Multiply(Layer):
    """Multiplies the top two items.

    Input:
        `(a, b)`, whose shapes broadcast together.

    Output:
        `a * b`.
    """

    n_in = 2

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return x[0] * x[1]


class Gate(Layer):
    """From `(memory, gate, candidate)`, gives `gate * memory + (1 - gate) * candidate`.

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
    """Joins the top `n_items` along `axis`.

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
    """Cuts the top item into `n_items` equal parts along `axis`.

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
