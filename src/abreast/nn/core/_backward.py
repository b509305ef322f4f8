"""Running a layer that defines its own `backward`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from abreast.nn.core._context import Context
from abreast.nn.core._errors import LayerError, layer_error
from abreast.nn.core._frames import Arrays, Request
from abreast.nn.core._lift import Fork, ScopeFunction, Traceable
from abreast.nn.core._paths import join
from abreast.nn.core._scope import Scope
from abreast.nn.core._shapes import requests_and_shapes
from abreast.trees import PyTree, describe, flatten, is_inexact

_Saved = tuple[Traceable, list[jax.Array], PyTree]


def run_with_backward(
    context: Context, forward: ScopeFunction, backward: ScopeFunction, x: PyTree
) -> PyTree:
    structure, inputs = flatten(x)
    # JAX may call the rules after the model has returned, so they must not hold the context.
    fork, layer, path, draws = Fork(context), context.layer, context.path, [context.frame.draws]

    def run_forward(scope: Scope, inputs: list[jax.Array]) -> PyTree:
        return forward(scope, structure.build(inputs))

    def primal(given: Traceable, inputs: list[jax.Array]) -> tuple[PyTree, Arrays]:
        y, inner = fork.run(lambda scope: run_forward(scope, inputs), given)
        draws.append(inner.frame.draws)
        return y, inner.frame.written

    def forward_rule(given: Traceable, inputs: list[jax.Array]) -> tuple[PyTree, _Saved]:
        y, written = primal(given, inputs)
        return (y, written), (given, inputs, y)

    def backward_rule(saved: _Saved, cotangents: tuple[PyTree, Arrays]) -> PyTree:
        given, inputs, y = saved
        x = structure.build(inputs)
        try:
            (of_x, of_weights), _ = fork.run(lambda s: backward(s, x, y, cotangents[0]), given)
            leaves = None if of_x is None else structure.treedef.flatten_up_to(of_x)
            of_inputs = [
                _checked(f"input{name}", leaves[slot] if leaves else None, array)
                for name, slot, array in zip(structure.paths, structure.slots, inputs, strict=True)
            ]
            of_given = _by_path(of_weights, given.weights, path), None, None, None
            return Traceable._make(of_given), of_inputs
        except LayerError:
            raise
        except Exception as error:
            raise layer_error(layer, path, x, error) from error

    function = jax.custom_vjp(primal)
    function.defvjp(forward_rule, backward_rule)
    requests, _ = requests_and_shapes(context, run_forward, inputs)
    y, written = function(_requested(Traceable.of(context), requests), inputs)
    context.frame.draws = max(draws)
    context.commit(jax.lax.stop_gradient(written))
    return y


def _requested(whole: Traceable, requests: Sequence[Request]) -> Traceable:
    """Only the arrays that the layer uses, since `backward` owes a gradient for each weight."""
    asked = {(request.collection, request.path) for request in requests}
    weights = {path: x for path, x in whole.weights.items() if ("weights", path) in asked}
    state = {path: x for path, x in whole.state.items() if ("state", path) in asked}
    return whole._replace(weights=weights, state=state)


def _by_path(gradients: Arrays | None, weights: Arrays, path: str) -> dict[str, jax.Array | None]:
    """Names may be relative to the layer, as in `scope.weight`, or whole paths."""
    found = {
        join(path, name) if join(path, name) in weights else name.lstrip("/"): gradient
        for name, gradient in dict(gradients or {}).items()
    }
    if found.keys() != weights.keys():
        raise ValueError(
            f"`backward` must give a gradient, or None, for each of the weights {sorted(weights)}, "
            f"but gives {sorted(found)}."
        )
    return {name: _checked(repr(name), found[name], weight) for name, weight in weights.items()}


def _checked(name: str, gradient: ArrayLike | None, array: jax.Array) -> jax.Array | None:
    if gradient is None or not is_inexact(array):
        return None
    if np.shape(gradient) != array.shape:
        raise ValueError(
            f"`backward` gives {describe(gradient)} as the gradient of {name}, which is "
            f"{describe(array)}."
        )
    return jnp.asarray(gradient, array.dtype)
