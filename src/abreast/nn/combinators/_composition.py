"""Combining layers over a data stack, whose first item is the top.

A layer takes its `n_in` inputs from the top, and puts its outputs there.
"""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence

import jax
import jax.numpy as jnp

from abreast.nn.combinators._stack import Concatenate
from abreast.nn.core import Layer, Scope, checked_layer, pack, unpack
from abreast.trees import PyTree

Stack = tuple[PyTree, ...]
LayerLike = Layer | Sequence["LayerLike"] | None  # what `as_layer` takes


def run_on_stack(scope: Scope, layer: Layer, stack: Stack) -> Stack:
    """The outputs of `layer` for the top of `stack`."""
    return unpack(scope.run(layer, pack(stack[: layer.n_in])), layer.n_out)


def as_layer(argument: str, item: object) -> Layer:
    """None passes one item through, and a list is a `Serial`."""
    if item is None or isinstance(item, list | tuple):
        return Serial(item or ())
    return checked_layer(argument, item)


def _flattened(items: Sequence[object]) -> Iterator[Layer]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _flattened(item)
        elif item is not None:
            yield checked_layer("layers", item)


class _Listed(Layer):
    """Layers in a row, each of which takes its inputs from some depth of the stack."""

    _listed_field = "layers"

    def _depths(self) -> Iterable[tuple[Layer, int]]:
        """Each layer, and how many fewer items it can reach than the whole is given."""
        raise NotImplementedError

    def _first_starved(self, available: int) -> tuple[Layer, int] | None:
        left = ((layer, available - depth) for layer, depth in self._depths())
        return next(((layer, count) for layer, count in left if count < layer.n_in), None)


class SerialWithSideOutputs(_Listed):
    """Runs layers in series, and passes the last outputs of each straight to the result.

    Args:
        layers: in the order in which they run. None passes one item; a list is a `Serial`.
        n_side_outputs: one count for all the layers, or one for each.

    Input:
        As many items as the layers reach down the stack, which is `n_in`.

    Output:
        What the last layer leaves on the stack; then the side outputs, in the order of the layers.

    Weights:
        Those of each layer, under its name or else its index.

    >>> from abreast import nn
    >>> SerialWithSideOutputs([nn.Dup(), nn.Fn("Double", lambda x: 2 * x)], [1, 0])(3)
    (6, 3)
    """

    def __init__(
        self,
        layers: Sequence[LayerLike],
        n_side_outputs: int | Sequence[int] = 1,
        name: str | None = None,
    ) -> None:
        self.layers, self.name = tuple(as_layer("layers", layer) for layer in layers), name
        if isinstance(n_side_outputs, int):
            n_side_outputs = [n_side_outputs] * len(layers)
        self.n_side_outputs = tuple(n_side_outputs)
        most = [layer.n_out for layer in self.layers]
        counts = zip(self.n_side_outputs, most, strict=False)
        if len(self.n_side_outputs) != len(most) or any(n < 0 or n > top for n, top in counts):
            raise ValueError(
                f"`n_side_outputs` is {n_side_outputs}, but needs one count for each layer, up to "
                f"its n_out: {most}."
            )
        self.n_in = max((depth + layer.n_in for layer, depth in self._depths()), default=1)
        self.n_out = self.n_in + sum(layer.n_out - layer.n_in for layer in self.layers)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        return pack(self._in_series(scope, unpack(x, self.n_in)))

    def _in_series(self, scope: Scope, stack: Stack) -> Stack:
        side: Stack = ()
        for layer, aside in zip(self.layers, self.n_side_outputs, strict=True):
            outputs, kept = run_on_stack(scope, layer, stack), layer.n_out - aside
            stack, side = outputs[:kept] + stack[layer.n_in :], side + outputs[kept:]
        return stack + side

    def _depths(self) -> Iterable[tuple[Layer, int]]:
        depth = 0
        for layer, aside in zip(self.layers, self.n_side_outputs, strict=True):
            yield layer, depth
            depth += layer.n_in - layer.n_out + aside


class Serial(SerialWithSideOutputs):
    """Runs layers one after another. Nested lists are flattened, and `None` is skipped.

    Args:
        *layers: in the order in which they run. Each takes its inputs from the top of the stack,
            and puts its outputs there.

    Input:
        As many items as the layers reach down the stack, which is `n_in`.

    Output:
        What the last layer leaves on the stack.

    Weights:
        Those of each layer, under its name or else its index.

    >>> from abreast import nn
    >>> net = Serial(nn.Dup(), [nn.Multiply(), nn.Add()])
    >>> net.n_in, net.n_out, net((3, 1))
    (2, 1, 10)
    """

    def __init__(self, *layers: LayerLike, name: str | None = None) -> None:
        super().__init__(list(_flattened(layers)), 0, name)


class _SideBySide(_Listed):
    """Layers that all read the stack as it is given, and whose outputs are joined."""

    def __init__(self, *layers: LayerLike, name: str | None = None) -> None:
        self.layers, self.name = tuple(as_layer("layers", layer) for layer in layers), name
        self.n_in = max((depth + layer.n_in for layer, depth in self._depths()), default=0)
        self.n_out = sum(layer.n_out for layer in self.layers)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack = unpack(x, self.n_in)
        each = (run_on_stack(scope, layer, stack[depth:]) for layer, depth in self._depths())
        return pack([y for outputs in each for y in outputs])


class Parallel(_SideBySide):
    """Runs several layers side by side, each on its own share of the inputs.

    Args:
        *layers: the first takes the top items, the second those below them, and so on. None passes
            one item through, and a list is a `Serial`.

    Input:
        The inputs of each layer, the first layer's on top.

    Output:
        The outputs of each layer, the first layer's on top.

    Weights:
        Those of each layer, under its name or else its index.

    >>> from abreast import nn
    >>> Parallel(nn.Add(), None, nn.Dup())((1, 2, 10, 20))
    (3, 10, 20, 20)
    """

    def _depths(self) -> Iterable[tuple[Layer, int]]:
        depths = itertools.accumulate((layer.n_in for layer in self.layers), initial=0)
        return zip(self.layers, depths, strict=False)


class Branch(_SideBySide):
    """Runs several layers on the same inputs, and gives all their outputs.

    Args:
        *layers: each takes as many of the top items as it needs. None passes one item through, and
            a list is a `Serial`.

    Input:
        As many items as the layer that takes the most.

    Output:
        The outputs of each layer, the first layer's on top.

    Weights:
        Those of each layer, under its name or else its index.

    >>> from abreast import nn
    >>> Branch(nn.Add(), nn.Multiply(), None)((2, 5))
    (7, 10, 2)
    """

    def _depths(self) -> Iterable[tuple[Layer, int]]:
        return ((layer, 0) for layer in self.layers)


class Residual(Serial):
    """A residual connection: adds the input, or its `shortcut`, to the output of some layers.

    Args:
        *layers: as for `Serial`. They must give at least one output.
        shortcut: a layer with one output, or a list for a `Serial`, that runs on the top inputs.

    Input:
        As many items as `layers` or `shortcut` take, whichever is more, and at least one.

    Output:
        The outputs of `layers`, with the sum in place of the first.

    Weights:
        Those of `layers`, as in a `Serial`, and those of `shortcut`, under its name or else
        `shortcut`.

    >>> from abreast import nn
    >>> Residual(nn.Dup(), nn.Multiply())(3)
    12
    """

    def __init__(
        self, *layers: LayerLike, shortcut: LayerLike = None, name: str | None = None
    ) -> None:
        super().__init__(*layers, name=name)
        self.shortcut = None if shortcut is None else as_layer("shortcut", shortcut)
        self.body_inputs = self.n_in
        if self.n_out < 1 or (self.shortcut and self.shortcut.n_out != 1):
            raise ValueError("A Residual needs an output from `layers`, and one from `shortcut`.")
        self.n_in = max(self.n_in, self.shortcut.n_in if self.shortcut else 1)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack = unpack(x, self.n_in)
        (skipped,) = run_on_stack(scope, self.shortcut, stack) if self.shortcut else stack[:1]
        top, *rest = self._in_series(scope, stack[: self.body_inputs])
        return pack((skipped + top, *rest))


class Bidirectional(Layer):
    """Runs `layer` along `axis`, and a copy with its own weights backwards, and merges the two.

    Args:
        layer: a layer, or a list for a `Serial`, whose inputs and outputs all have `axis`.
        axis: the axis of time.
        merge_layer: takes the outputs of both directions; by default, `Concatenate()`.

    Input:
        As for `layer`.

    Output:
        What `merge_layer` makes of the forward outputs, and then the backward ones, which are
        turned back into the order of the input.

    Weights:
        forwards/...: those of `layer`.
        backwards/...: those of its copy.
        merge_layer/...: those of `merge_layer`, or under its name if it has one.

    >>> from abreast import nn
    >>> Bidirectional(nn.GRU(4)).output_signature(jnp.ones((2, 7, 3))).shape
    (2, 7, 8)
    """

    def __init__(
        self,
        layer: LayerLike,
        axis: int = 1,
        merge_layer: Layer | None = None,
        name: str | None = None,
    ) -> None:
        self.forwards = as_layer("layer", layer)
        self.backwards = copy.deepcopy(self.forwards)
        self.merge_layer = checked_layer("merge_layer", merge_layer or Concatenate())
        self.axis, self.name = axis, name
        self.n_in, self.n_out = self.forwards.n_in, self.merge_layer.n_out
        if self.forwards.name:  # both copies would claim it
            self.forwards, self.backwards = Serial(self.forwards), Serial(self.backwards)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        def flipped(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda array: jnp.flip(array, self.axis), tree)

        there, back = scope.run(self.forwards, x), flipped(scope.run(self.backwards, flipped(x)))
        count = self.forwards.n_out
        return scope.run(self.merge_layer, pack(unpack(there, count) + unpack(back, count)))
