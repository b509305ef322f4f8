"""Running a layer that defines its own `backward`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from abreast.nn.core._errors import LayerError, layer_error
from abreast.nn.core._lift import lift
from abreast.nn.core._paths import join
from abreast.nn.core._scope import Arrays, Frame, Scope
from abreast.nn.core._shapes import requests_and_shapes
from abreast.trees import PyTree, describe, flatten, is_inexact


def run_with_backward(layer: Any, scope: Scope, x: PyTree) -> PyTree:
    structure, inputs = flatten(x)
    requests, _ = requests_and_shapes(
        scope, lambda scope, arrays: layer.forward(scope, structure.build(arrays)), (inputs,), {}
    )
    outer = lift(scope, layer.forward)
    weights, state = (
        {r.path: held[r.path] for r in requests if r.collection == name and r.path in held}
        for name, held in (("weights", outer.weights), ("state", outer.state))
    )
    # JAX may call these rules after the model has returned, so they must hold none of its tracers.
    call, path, paths, draws = scope._call, scope._path, scope._paths, [scope._frame.draws]
    levels = tuple(level._replace(index=None) for level in scope._levels)
    start = draws[0], outer._read_only, outer._is_foreign

    def in_scope(fn: Callable[..., Any], arrays: Any, *args: Any) -> tuple[Any, Arrays]:
        weights, state, key, indices = arrays
        members = tuple(level._replace(index=i) for level, i in zip(levels, indices, strict=True))
        frame = Frame(weights, state, key, *start)
        inner = Scope(call, frame, layer, path, paths, members)
        try:
            result = fn(inner, *args)
        finally:
            inner._is_open = False
        draws.append(frame.draws)
        return result, frame.written

    def primal(arrays: Any, inputs: list[Any]) -> Any:
        return in_scope(layer.forward, arrays, structure.build(inputs))

    def forward(arrays: Any, inputs: list[Any]) -> Any:
        y, written = primal(arrays, inputs)
        return (y, written), (arrays, inputs, y)

    def backward(saved: Any, cotangents: Any) -> Any:
        arrays, inputs, y = saved
        x = structure.build(inputs)
        try:
            (of_x, of_weights), _ = in_scope(layer.backward, arrays, x, y, cotangents[0])
            leaves = structure.treedef.flatten_up_to(of_x) if of_x is not None else None
            of_inputs = [
                _checked(f"input{name}", leaves and leaves[slot], array)
                for name, slot, array in zip(structure.paths, structure.slots, inputs, strict=True)
            ]
            return (_by_path(of_weights, arrays[0], path), None, None, None), of_inputs
        except LayerError:
            raise
        except Exception as error:
            raise layer_error(layer, path, x, error) from error

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward)
    indices = [level.index for level in scope._levels]
    y, written = function((weights, state, outer.key, indices), inputs)
    scope._frame.draws = max(draws)
    outer._changed.update(written)
    outer.commit(jax.lax.stop_gradient(written))
    return y


def _by_path(gradients: Any, weights: Arrays, path: str) -> Arrays:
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


def _checked(name: str, gradient: Any, array: Any) -> Any:
    if gradient is None or not is_inexact(array):
        return None
    if np.shape(gradient) != array.shape:
        raise ValueError(
            f"`backward` gives {describe(gradient)} as the gradient of {name}, which is "
            f"{describe(array)}."
        )
    return jnp.asarray(gradient, array.dtype)
