"""JAX's function transforms for functions of a scope. Each takes its namesake's arguments."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from abreast.nn.core import Lifted, Scope, ScopeFunction, lift
from abreast.programs import call_compiled
from abreast.trees import PyTree

_Argnums = int | Sequence[int]

_ITEMS = "abreast items"


def _wrapped(scope: Scope, fun: ScopeFunction, run: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Each call lifts `fun`. `run(lifted, ...)` gives the result, and the state to write back."""

    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        lifted = lift(scope, fun)
        result, state = run(lifted, *args, **kwargs)
        lifted.commit(state)
        return result

    return call


def remat(scope: Scope, fun: ScopeFunction, **options: Any) -> Callable[..., PyTree]:
    """`jax.checkpoint`: the backward pass recomputes `fun(scope, ...)`, with the same draws."""

    def run(lifted: Lifted, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return jax.checkpoint(lambda *a, **k: lifted.here(*a, **k), **options)(*args, **kwargs)

    return _wrapped(scope, fun, run)


def named_call(
    scope: Scope, fun: ScopeFunction, *, name: str | None = None
) -> Callable[..., PyTree]:
    """`jax.named_call`: names the operations of `fun(scope, ...)` in profiles."""
    name = name or getattr(fun, "__name__", "call")
    return jax.named_call(_wrapped(scope, fun, Lifted.here), name=name)


def jit(scope: Scope, fun: ScopeFunction, **options: Any) -> Callable[..., PyTree]:
    """`jax.jit`: compiles `fun(scope, ...)`. It is traced at every call, and compiled once."""

    def run(lifted: Lifted, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        def of_arrays(*arrays: PyTree) -> PyTree:
            return jax.jit(lambda *a, **k: lifted(*arrays, *a, **k), **options)(*args, **kwargs)

        return call_compiled(of_arrays, lifted.weights, lifted.state, lifted.key)

    return _wrapped(scope, fun, run)


def value_and_grad(
    scope: Scope, fun: ScopeFunction, argnums: _Argnums = 0, has_aux: bool = False, **options: Any
) -> Callable[..., PyTree]:
    """`jax.value_and_grad` of `fun(scope, ...)`. `argnums` does not count the scope."""

    def run(lifted: Lifted, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        def with_state(*args: PyTree, **kwargs: PyTree) -> PyTree:
            result, state = lifted.here(*args, **kwargs)
            value, aux = result if has_aux else (result, None)
            return value, (aux, state)

        differentiated = jax.value_and_grad(with_state, argnums, has_aux=True, **options)
        (value, (aux, state)), gradient = differentiated(*args, **kwargs)
        result = (value, aux) if has_aux else value
        return (result, gradient), state

    return _wrapped(scope, fun, run)


def grad(
    scope: Scope, fun: ScopeFunction, argnums: _Argnums = 0, has_aux: bool = False, **options: Any
) -> Callable[..., PyTree]:
    """`jax.grad` of `fun(scope, ...)`. `argnums` does not count the scope."""

    def call(*args: PyTree, **kwargs: PyTree) -> PyTree:
        value, gradient = value_and_grad(scope, fun, argnums, has_aux, **options)(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return call


def vmap(
    scope: Scope,
    fun: ScopeFunction,
    in_axes: PyTree = 0,
    out_axes: PyTree = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    *,
    split_rng: bool = True,
    **options: Any,
) -> Callable[..., PyTree]:
    """`jax.vmap` of `fun(scope, ...)`. Weights and state are common to all items.

    Each item draws its own random numbers, unless `split_rng` is False. State may be written only
    with a value that is the same for all items.
    """
    name = _ITEMS if axis_name is None else axis_name

    def run(lifted: Lifted, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        def item(*args: PyTree, **kwargs: PyTree) -> PyTree:
            key = lifted.step_key(jax.lax.axis_index(name)) if split_rng else lifted.key
            return lifted(lifted.weights, lifted.state, key, *args, **kwargs)

        mapped = jax.vmap(item, in_axes, (out_axes, None), name, axis_size, **options)
        try:
            return mapped(*args, **kwargs)
        except ValueError as error:
            if not (lifted.changed and "out_axes" in str(error) and "None" in str(error)):
                raise
            raise ValueError(
                f"The items of nn.vmap write different values to {sorted(lifted.changed)}, but "
                "have one state between them. Use nn.Ensemble to give each its own, or average "
                "over `axis_name`, as BatchNorm(axis_name=...) does."
            ) from error

    return _wrapped(scope, fun, run)
