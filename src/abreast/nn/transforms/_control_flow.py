"""JAX's control flow for functions of a scope. Each takes its namesake's arguments."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from abreast.nn.core import Arrays, Lifted, Scope, ScopeFunction, lift
from abreast.programs import stage
from abreast.trees import PyTree

_Loop = tuple[jax.Array | np.int32, Arrays, PyTree]  # the step's number, the state, the carry


def cond(
    scope: Scope,
    pred: ArrayLike,
    true_fun: ScopeFunction,
    false_fun: ScopeFunction,
    *operands: PyTree,
) -> PyTree:
    """Runs `lax.cond` inside a layer. Both branches get weights, but only one changes state.

    Args:
        scope: the current scope.
        pred: a scalar, which may be traced.
        true_fun: `true_fun(scope, *operands)` runs if `pred` holds.
        false_fun: runs otherwise, and must give the same structure, shapes and dtypes.
        *operands: pytrees of arrays.

    Returns:
        The result of the branch taken.

    >>> from abreast import nn
    >>> def magnitude(scope, x):
    ...     return nn.cond(scope, x < 0, lambda scope, x: -x, lambda scope, x: x, x)
    >>> nn.transform(magnitude)(-3).item()
    3
    """
    branches = true_fun, false_fun
    return _branch(scope, branches, operands, lambda runs: lax.cond(pred, *runs, *operands))


def switch(
    scope: Scope, index: ArrayLike, branches: Sequence[ScopeFunction], *operands: PyTree
) -> PyTree:
    """Runs `lax.switch` inside a layer. All branches get weights, but only one changes state.

    Args:
        scope: the current scope.
        index: an integer scalar, which may be traced. It is clamped to the branches.
        branches: functions `(scope, *operands)` that give the same structure, shapes and dtypes.
        *operands: pytrees of arrays.

    Returns:
        The result of the branch taken.
    """
    return _branch(scope, branches, operands, lambda runs: lax.switch(index, runs, *operands))


def _branch(
    scope: Scope, branches: Sequence[ScopeFunction], operands: PyTree, choose: Callable[..., PyTree]
) -> PyTree:
    # Traced here, in order, since the names of inline layers must not depend on JAX's order.
    lifted = [lift(scope, branch) for branch in branches]
    staged = [stage(branch.here, *operands) for branch in lifted]
    old = {path: branch.state[path] for branch in lifted for path in branch.changed}

    def with_all_state(run: Callable[..., PyTree], *operands: PyTree) -> tuple[PyTree, Arrays]:
        result, changed = run(*operands)
        return result, {**old, **changed}

    result, state = choose([functools.partial(with_all_state, run) for run in staged])
    for branch in lifted:
        branch.commit(state)
    return result


def _advance(lifted: Lifted, split_rng: bool, loop: _Loop, *x: PyTree) -> _Loop:
    """The loop one step on, with the result of `lifted` in place of the carry."""
    index, state, carry = loop
    key = lifted.step_key(index) if split_rng else lifted.key
    result, changed = lifted(lifted.weights, state, key, carry, *x)
    return index + 1, {**state, **changed}, result


def scan(
    scope: Scope,
    f: ScopeFunction,
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    split_rng: bool = True,
) -> tuple[PyTree, PyTree]:
    """Runs `lax.scan` of `f(scope, carry, x)` inside a layer.

    Args:
        scope: the current scope.
        f: gives `(carry, y)`. All steps have the same weights, and state passes between them.
        init: the first carry.
        xs: a pytree of arrays, with a row for each step.
        length: the number of steps, if there is no `xs`.
        reverse: whether to run from the last row to the first.
        unroll: as for `lax.scan`.
        split_rng: whether each step draws its own random numbers, or all draw the same.

    Returns:
        The last carry, and each `y` stacked on axis 0.

    >>> from abreast import nn
    >>> def running_sums(scope, xs):
    ...     return nn.scan(scope, lambda scope, total, x: (total + x, total + x), 0, xs)[1]
    >>> nn.transform(running_sums)(np.array([1, 2, 3])).tolist()
    [1, 3, 6]
    """
    lifted = lift(scope, f)

    def step(loop: _Loop, x: PyTree) -> tuple[_Loop, PyTree]:
        index, state, (carry, y) = _advance(lifted, split_rng, loop, x)
        return (index, state, carry), y

    start: _Loop = np.int32(0), lifted.state, init
    (_, state, carry), ys = lax.scan(step, start, xs, length, reverse, unroll)
    lifted.commit(state)
    return carry, ys


def fori_loop(
    scope: Scope,
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: ScopeFunction,
    init_val: PyTree,
    *,
    unroll: int | bool | None = None,
    split_rng: bool = True,
) -> PyTree:
    """Runs `lax.fori_loop` of `body_fun(scope, i, value)` inside a layer.

    Args:
        scope: the current scope.
        lower: the first `i`.
        upper: one more than the last `i`.
        body_fun: gives the next value. State passes from step to step.
        init_val: the first value.
        unroll: as for `lax.fori_loop`.
        split_rng: whether each step draws its own random numbers, or all draw the same.

    Returns:
        The last value.
    """
    lifted = lift(scope, body_fun)

    def step(index: jax.Array, loop: tuple[Arrays, PyTree]) -> tuple[Arrays, PyTree]:
        state, value = loop
        key = lifted.step_key(index - lower) if split_rng else lifted.key
        value, changed = lifted(lifted.weights, state, key, index, value)
        return {**state, **changed}, value

    with jax.disable_jit(False):  # a body that never ran would not count its inline layers
        state, value = lax.fori_loop(lower, upper, step, (lifted.state, init_val), unroll=unroll)
    lifted.commit(state)
    return value


def while_loop(
    scope: Scope,
    cond_fun: ScopeFunction,
    body_fun: ScopeFunction,
    init_val: PyTree,
    *,
    split_rng: bool = True,
) -> PyTree:
    """Runs `lax.while_loop` inside a layer. Its condition may read state, but not write it.

    Args:
        scope: the current scope.
        cond_fun: gives a boolean scalar: whether to take another step.
        body_fun: `body_fun(scope, value)` gives the next value. State passes from step to step.
        init_val: the first value.
        split_rng: whether each step draws its own random numbers, or all draw the same.

    Returns:
        The first value for which `cond_fun` is False.
    """
    body = lift(scope, body_fun)
    test = lift(scope, cond_fun, read_only="in the condition of nn.while_loop")
    stage(test.here, init_val)  # so that its inline layers come first, whatever JAX's order
    run_test, run_body = (functools.partial(_advance, f, split_rng) for f in (test, body))
    start: _Loop = np.int32(0), body.state, init_val
    with jax.disable_jit(False):
        _, state, value = lax.while_loop(lambda loop: run_test(loop)[-1], run_body, start)
    body.commit(state)
    return value


def associative_scan(
    scope: Scope, fn: ScopeFunction, elems: PyTree, reverse: bool = False, axis: int = 0
) -> PyTree:
    """Runs `lax.associative_scan` of `fn(scope, a, b)` inside a layer. State is read-only.

    Args:
        scope: the current scope.
        fn: an associative function. `a` and `b` are slices of `elems`, which keep `axis`.
        elems: a pytree of arrays.
        reverse: whether to combine from the end.
        axis: the one to run along.

    Returns:
        A pytree like `elems`, whose element `k` combines all those up to `k`; or with `reverse`,
        all those from `k` on.
    """
    lifted = lift(scope, fn, read_only="inside nn.associative_scan")
    stage(lifted.here, elems, elems)  # for a single element, JAX would never call it
    calls = itertools.count()

    def combine(a: PyTree, b: PyTree) -> PyTree:
        return lifted(lifted.weights, lifted.state, lifted.step_key(next(calls)), a, b)[0]

    return lax.associative_scan(combine, elems, reverse, axis)
