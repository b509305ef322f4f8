"""JAX's function transforms for functions of a scope. Each takes its namesake's arguments."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from abreast.nn.core import Scope, lift
from abreast.programs import call_compiled
from abreast.trees import PyTree

Function = Callable[..., PyTree]

_ITEMS = "abreast items"


def _wrapped(scope: Scope, fun: Function, transform: Callable[[Function], Function]) -> Function:
    """For a transform that passes `(result, changed_state)` through as it is."""

    def call(*args: Any, **kwargs: Any) -> PyTree:
        lifted = lift(scope, fun)
        result, state = transform(lambda *a, **k: lifted.here(*a, **k))(*args, **kwargs)
        lifted.commit(state)
        return result

    return call


def remat(scope: Scope, fun: Function, **options: Any) -> Function:
    """`jax.checkpoint`: the backward pass recomputes `fun(scope, ...)`, with the same draws."""
    return _wrapped(scope, fun, functools.partial(jax.checkpoint, **options))


def named_call(scope: Scope, fun: Function, *, name: str | None = None) -> Function:
    """`jax.named_call`: names the operations of `fun(scope, ...)` in profiles."""
    name = name or getattr(fun, "__name__", "call")
    return _wrapped(scope, fun, functools.partial(jax.named_call, name=name))


def jit(scope: Scope, fun: Function, **options: Any) -> Function:
    """`jax.jit`: compiles `fun(scope, ...)`. It is traced at every call, and compiled once."""

    def call(*args: Any, **kwargs: Any) -> PyTree:
        lifted = lift(scope, fun)

        def of_arrays(*arrays: Any) -> PyTree:
            return jax.jit(lambda *a, **k: lifted(*arrays, *a, **k), **options)(*args, **kwargs)

        result, state = call_compiled(of_arrays, lifted.weights, lifted.state, lifted.key)
        lifted.commit(state)
        return result

    return call


def value_and_grad(
    scope: Scope, fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Any
) -> Function:
    """`jax.value_and_grad` of `fun(scope, ...)`. `argnums` does not count the scope."""

    def call(*args: Any, **kwargs: Any) -> PyTree:
        lifted = lift(scope, fun)

        def with_state(*args: Any, **kwargs: Any) -> PyTree:
            result, state = lifted.here(*args, **kwargs)
            value, aux = result if has_aux else (result, None)
            return value, (aux, state)

        differentiated = jax.value_and_grad(with_state, argnums, has_aux=True, **options)
        (value, (aux, state)), gradient = differentiated(*args, **kwargs)
        lifted.commit(state)
        return (value, aux) if has_aux else value, gradient

    return call


def grad(
    scope: Scope, fun: Function, argnums: Any = 0, has_aux: bool = False, **options: Any
) -> Function:
    """`jax.grad` of `fun(scope, ...)`. `argnums` does not count the scope."""

    def call(*args: Any, **kwargs: Any) -> PyTree:
        value, gradient = value_and_grad(scope, fun, argnums, has_aux, **options)(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return call


def vmap(
    scope: Scope,
    fun: Function,
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    *,
    split_rng: bool = True,
    **options: Any,
) -> Function:
    """`jax.vmap` of `fun(scope, ...)`. Weights and state are common to all items.

    Each item draws its own random numbers, unless `split_rng` is False. State may be written only
    with a value that is the same for all items.
    """
    name = _ITEMS if axis_name is None else axis_name

    def call(*args: Any, **kwargs: Any) -> PyTree:
        lifted = lift(scope, fun)

        def item(*args: Any, **kwargs: Any) -> PyTree:
            key = lifted.step_key(jax.lax.axis_index(name)) if split_rng else lifted.key
            return lifted(lifted.weights, lifted.state, key, *args, **kwargs)

        mapped = jax.vmap(item, in_axes, (out_axes, None), name, axis_size, **options)
        try:
            result, state = mapped(*args, **kwargs)
        except ValueError as error:
            if not (lifted.changed and "out_axes" in str(error) and "None" in str(error)):
                raise
            raise ValueError(
                f"The items of nn.vmap write different values to {sorted(lifted.changed)}, but "
                "have one state between them. Use nn.Ensemble to give each its own, or average "
                "over `axis_name`, as BatchNorm(axis_name=...) does."
            ) from error
        lifted.commit(state)
        return result

    return call
