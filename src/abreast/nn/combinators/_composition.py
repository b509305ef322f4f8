"""Combining layers over a data stack, whose first item is the top.

A layer takes its `n_in` inputs from the top, and puts its outputs there.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from abreast.nn.combinators._stack import Concatenate
from abreast.nn.core import Layer, Scope, checked_layer, pack, unpack
from abreast.trees import PyTree

Stack = tuple[Any, ...]


def run_on_stack(scope: Scope, layer: Layer, stack: Sequence[Any]) -> Stack:
    """The outputs of `layer` for the top of `stack`."""
    return unpack(scope.run(layer, pack(stack[: layer.n_in])), layer.n_out)


def as_layer(argument: str, item: Any) -> Layer:
    """None passes one item through, and a list is a `Serial`."""
    if item is None or isinstance(item, list | tuple):
        return Serial(item or ())
    return checked_layer(argument, item)


def _flattened(items: Any) -> Iterator[Layer]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _flattened(item)
        else:
            yield checked_layer("layers", item)


def _stack_effect(layers: Sequence[Layer], set_aside: Sequence[int]) -> tuple[int, int]:
    """How deep layers in series reach into the stack, and how many items they leave."""
    deepest = taken = 0
    for layer, aside in zip(layers, set_aside, strict=True):
        taken += layer.n_in
        deepest = max(deepest, taken)
        taken -= layer.n_out - aside
    return deepest, deepest - taken + sum(set_aside)


class SerialWithSideOutputs(Layer):
    """Layers in series, where the last `n_side_outputs` of each skip to the end of the result."""

    _listed_field = "layers"

    def __init__(
        self,
        layers: Sequence[Any],
        n_side_outputs: int | Sequence[int] = 1,
        name: str | None = None,
    ) -> None:
        self.layers, self.name = tuple(as_layer("layers", layer) for layer in layers), name
        if isinstance(n_side_outputs, int):
            n_side_outputs = [n_side_outputs] * len(layers)
        self.n_side_outputs = tuple(n_side_outputs)
        most = [layer.n_out for layer in self.layers]
        counts = zip(self.n_side_outputs, most, strict=False)
        if len(self.n_side_outputs) != len(most) or not all(0 <= n <= top for n, top in counts):
            raise ValueError(
                f"`n_side_outputs` is {n_side_outputs}, but needs one count for each layer, up to "
                f"its n_out: {most}."
            )
        self.n_in, self.n_out = _stack_effect(self.layers, self.n_side_outputs) if most else (1, 1)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack, side = unpack(x, self.n_in), list[Any]()
        for layer, aside in zip(self.layers, self.n_side_outputs, strict=True):
            outputs = run_on_stack(scope, layer, stack)
            stack = (*outputs[: layer.n_out - aside], *stack[layer.n_in :])
            side.extend(outputs[layer.n_out - aside :])
        return pack((*stack, *side))

    def _first_starved(self, available: int) -> tuple[Layer, int] | None:
        for layer, aside in zip(self.layers, self.n_side_outputs, strict=True):
            if available < layer.n_in:
                return layer, available
            available += layer.n_out - aside - layer.n_in
        return None


class Serial(SerialWithSideOutputs):
    """Layers one after another. Nested lists flatten, and no layers is the identity.

    >>> from abreast import nn
    >>> net = Serial(nn.Dup(), [nn.Multiply(), nn.Add()])
    >>> net.n_in, net.n_out, net((3, 1))
    (2, 1, 10)
    """

    def __init__(self, *layers: Any, name: str | None = None) -> None:
        super().__init__(list(_flattened(layers)), 0, name)


class Parallel(Layer):
    """Layers side by side, each on the next inputs. None passes one item; a list is a `Serial`."""

    _listed_field = "layers"

    def __init__(self, *layers: Any, name: str | None = None) -> None:
        self.layers, self.name = tuple(as_layer("layers", layer) for layer in layers), name
        self.n_in = sum(layer.n_in for layer in self.layers)
        self.n_out = sum(layer.n_out for layer in self.layers)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack, outputs = unpack(x, self.n_in), list[Any]()
        for layer in self.layers:
            outputs.extend(run_on_stack(scope, layer, stack))
            stack = stack[layer.n_in :]
        return pack(outputs)

    def _first_starved(self, available: int) -> tuple[Layer, int] | None:
        for layer in self.layers:
            if available < layer.n_in:
                return layer, available
            available -= layer.n_in
        return None


class Branch(Layer):
    """Layers side by side, all on the top inputs. None passes one item; a list is a `Serial`."""

    _listed_field = "layers"

    def __init__(self, *layers: Any, name: str | None = None) -> None:
        self.layers, self.name = tuple(as_layer("layers", layer) for layer in layers), name
        self.n_in = max((layer.n_in for layer in self.layers), default=0)
        self.n_out = sum(layer.n_out for layer in self.layers)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack = unpack(x, self.n_in)
        return pack([y for layer in self.layers for y in run_on_stack(scope, layer, stack)])

    def _first_starved(self, available: int) -> tuple[Layer, int] | None:
        return next(((layer, available) for layer in self.layers if available < layer.n_in), None)


class Residual(Serial):
    """Layers in series, with the top input, or what `shortcut` makes of it, added to the top."""

    def __init__(self, *layers: Any, shortcut: Any = None, name: str | None = None) -> None:
        super().__init__(*layers, name=name)
        self.shortcut = None if shortcut is None else as_layer("shortcut", shortcut)
        self.body_inputs = self.n_in
        if self.n_out < 1 or (self.shortcut and self.shortcut.n_out != 1):
            raise ValueError("A Residual needs an output from `layers`, and one from `shortcut`.")
        self.n_in = max(self.n_in, self.shortcut.n_in if self.shortcut else 1)

    def forward(self, scope: Scope, x: PyTree) -> PyTree:
        stack = unpack(x, self.n_in)
        (skipped,) = run_on_stack(scope, self.shortcut, stack) if self.shortcut else stack[:1]
        stack = stack[: self.body_inputs]
        for layer in self.layers:
            stack = (*run_on_stack(scope, layer, stack), *stack[layer.n_in :])
        return pack((skipped + stack[0], *stack[1:]))


class Bidirectional(Layer):
    """Runs `layer` along `axis`, and a copy with its own weights backwards, and merges the two."""

    def __init__(
        self, layer: Any, axis: int = 1, merge_layer: Layer | None = None, name: str | None = None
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
