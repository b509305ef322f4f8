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
    """`lax.cond`. Both branches get their weights; only the one taken changes state."""
    branches = true_fun, false_fun
    return _branch(scope, branches, operands, lambda runs: lax.cond(pred, *runs, *operands))


def switch(
    scope: Scope, index: ArrayLike, branches: Sequence[ScopeFunction], *operands: PyTree
) -> PyTree:
    """`lax.switch`. All branches get their weights; only the one taken changes state."""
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
    """`lax.scan` of `f(scope, carry, x)`. Each step draws afresh, unless `split_rng` is False."""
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
    """`lax.fori_loop` of `body_fun(scope, i, value)`."""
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
    """`lax.while_loop`. `cond_fun(scope, value)` may read state, but not write it."""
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
    """`lax.associative_scan` of `fn(scope, a, b)`. State is read-only."""
    lifted = lift(scope, fn, read_only="inside nn.associative_scan")
    stage(lifted.here, elems, elems)  # for a single element, JAX would never call it
    calls = itertools.count()

    def combine(a: PyTree, b: PyTree) -> PyTree:
        return lifted(lifted.weights, lifted.state, lifted.step_key(next(calls)), a, b)[0]

    return lax.associative_scan(combine, elems, reverse, axis)
