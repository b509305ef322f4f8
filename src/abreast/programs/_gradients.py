"""Differentiating a flat function with respect to some of its inputs, chosen by position."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

FlatFunction = Callable[..., list[jax.Array]]
# As a `custom_jvp` rule gets them, or the rule of a primitive.
Tangents = Sequence[jax.Array | SymbolicZero | ad.Zero]


def of_some(
    fn: FlatFunction, inputs: Sequence[jax.Array]
) -> Callable[[Mapping[int, jax.Array]], list[jax.Array]]:
    """`fn` as a function of a dict, whose arrays stand in for the `inputs` at their positions."""
    return lambda chosen: fn(*(chosen.get(i, x) for i, x in enumerate(inputs)))


def moving(tangents: Tangents) -> dict[int, jax.Array]:
    """Those that are not known to be zero, by position."""
    return {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero | ad.Zero)}


def batch_first(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The same arrays, which under `jax.vmap` then have the batch on axis 0.

    Once a `custom_jvp` function is traced, `jax.vmap` takes it on trust that the rule gives the
    batch on the same axes as the function. So the values of both should pass through this.
    """
    return [jax.lax.expand_dims(y, [0]).squeeze(0) if y.ndim else y for y in arrays]


def push_forward(
    fn: FlatFunction, inputs: Sequence[jax.Array], moved: Mapping[int, jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """All outputs, and their tangents for those of some inputs."""
    return jax.jvp(of_some(fn, inputs), ({i: inputs[i] for i in moved},), (dict(moved),))


def pull_back(
    fn: FlatFunction,
    inputs: Sequence[jax.Array],
    chosen: Iterable[int],
    cotangents: Mapping[int, jax.Array],
) -> tuple[list[jax.Array], list[jax.Array]]:
    """All outputs, and the gradients of the `chosen` inputs for cotangents of some outputs."""

    def with_all_outputs(arrays: dict[int, jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        outputs = of_some(fn, inputs)(arrays)
        return [outputs[i] for i in cotangents], outputs

    _, backward, outputs = jax.vjp(with_all_outputs, {i: inputs[i] for i in chosen}, has_aux=True)
    (gradients,) = backward(list(cotangents.values()))
    return outputs, list(gradients.values())
