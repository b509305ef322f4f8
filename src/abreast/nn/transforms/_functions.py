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
    """Makes the backward pass recompute `fun(scope, ...)`, with the same random draws.

    Args:
        scope: the current scope.
        fun: takes a scope first.
        **options: for `jax.checkpoint`, such as `policy`. Positions do not count the scope.

    Returns:
        A function that takes the other arguments of `fun`, and gives its result.
    """

    def run(lifted: Lifted, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return jax.checkpoint(lambda *a, **k: lifted.here(*a, **k), **options)(*args, **kwargs)

    return _wrapped(scope, fun, run)


def named_call(
    scope: Scope, fun: ScopeFunction, *, name: str | None = None
) -> Callable[..., PyTree]:
    """Names the operations of `fun(scope, ...)` in profiles, as `jax.named_call` does.

    Args:
        scope: the current scope.
        fun: takes a scope first.
        name: by default, that of `fun`. It does not change the paths of weights.

    Returns:
        A function that takes the other arguments of `fun`, and gives its result.
    """
    name = name or getattr(fun, "__name__", "call")
    return jax.named_call(_wrapped(scope, fun, Lifted.here), name=name)


def jit(scope: Scope, fun: ScopeFunction, **options: Any) -> Callable[..., PyTree]:
    """Compiles `fun(scope, ...)` inside a layer. It is traced at every call, and compiled once.

    Args:
        scope: the current scope.
        fun: takes a scope first.
        **options: for `jax.jit`, such as `static_argnums`. Positions do not count the scope.

    Returns:
        A function that takes the other arguments of `fun`, and gives its result.
    """

    def run(lifted: Lifted, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        def of_arrays(*arrays: PyTree) -> PyTree:
            return jax.jit(lambda *a, **k: lifted(*arrays, *a, **k), **options)(*args, **kwargs)

        return call_compiled(of_arrays, lifted.weights, lifted.state, lifted.key)

    return _wrapped(scope, fun, run)


def value_and_grad(
    scope: Scope, fun: ScopeFunction, argnums: _Argnums = 0, has_aux: bool = False, **options: Any
) -> Callable[..., PyTree]:
    """Takes `jax.value_and_grad` of `fun(scope, ...)`. `argnums` does not count the scope.

    Args:
        scope: the current scope.
        fun: takes a scope first, and gives a scalar. Its changes to state are kept.
        argnums: the position, or positions, of the arguments to differentiate.
        has_aux: whether `fun` gives `(value, aux)`, of which only `value` is differentiated.
        **options: for `jax.value_and_grad`.

    Returns:
        A function that takes the other arguments of `fun`, and gives `(value, gradient)`; or with
        `has_aux`, `((value, aux), gradient)`.
    """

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
    """Takes `jax.grad` of `fun(scope, ...)` inside a layer. `argnums` does not count the scope.

    Args:
        scope: the current scope.
        fun: takes a scope first, and gives a scalar. Its changes to state are kept.
        argnums: the position, or positions, of the arguments to differentiate.
        has_aux: whether `fun` gives `(value, aux)`, of which only `value` is differentiated.
        **options: for `jax.grad`.

    Returns:
        A function that takes the other arguments of `fun`, and gives the gradient; or with
        `has_aux`, `(gradient, aux)`.

    >>> from abreast import nn
    >>> slope = nn.transform(lambda scope, x: nn.grad(scope, lambda scope, x: x**2)(x))
    >>> slope(3.0).item()
    6.0
    """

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
    """Vectorizes `fun(scope, ...)` inside a layer. All items share its weights and state.

    State may be written only with a value that is the same for all items.

    Args:
        scope: the current scope.
        fun: takes a scope first, and handles one item.
        in_axes: as for `jax.vmap`, not counting the scope.
        out_axes: as for `jax.vmap`.
        axis_name: names the axis of the items, for collectives.
        axis_size: the number of items, if no argument is mapped.
        split_rng: whether each item draws its own random numbers, or all draw the same.
        **options: for `jax.vmap`.

    Returns:
        A function that takes the other arguments of `fun` for all items, and stacks their results.

    >>> from abreast import nn
    >>> def each(scope, xs):
    ...     return nn.vmap(scope, lambda scope, x: scope.run(nn.Dense(2), x))(xs)
    >>> nn.transform(each).init(jax.numpy.ones((8, 5))).weights["Dense_0/w"].shape
    (5, 2)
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
