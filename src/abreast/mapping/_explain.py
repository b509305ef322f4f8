"""Finding the plans of the maps inside a function."""

import contextvars
import itertools
from collections.abc import Callable

import jax

from abreast.mapping.plan import Plan, Plans
from abreast.trees import PyTree, flatten

_recording: contextvars.ContextVar[Plans | None] = contextvars.ContextVar("plans", default=None)
# Part of the key of JAX's tracing caches, which would otherwise skip a jitted function's body.
_explanation = jax.make_user_context(0)
_explanations = itertools.count(1)


def explain(fn: Callable[..., object], *args: PyTree, **kwargs: PyTree) -> Plans:
    """Traces `fn(*args, **kwargs)` without running it, and returns the `Plan` of each map in it.

    To see the plan for a gradient, explain the function that takes it. A map with
    `strategy="tune"` is timed, unless its times are on disk already.

    Args:
        fn: any function that JAX can trace.
        *args: its arguments. Arrays may be given as `jax.ShapeDtypeStruct`; all that is not an
            array is passed as it is.
        **kwargs: its keyword arguments, likewise.

    Returns:
        A list that prints as a table. An inner map comes before the map around it.

    >>> import abreast as ab
    >>> (plan,) = explain(ab.vmap(jax.numpy.sin, chunk=4), jax.numpy.ones(10))
    >>> plan.kinds, plan.strategy, plan.chunk
    (1, 'scan', 4)
    """
    structure, arrays = flatten((args, kwargs))

    def call(*arrays: jax.Array) -> None:
        traced_args, traced_kwargs = structure.build(arrays)
        fn(*traced_args, **traced_kwargs)

    plans = Plans()
    token = _recording.set(plans)
    try:
        with _explanation(next(_explanations)):
            jax.eval_shape(call, *arrays)
    finally:
        _recording.reset(token)
    return plans


def is_explaining() -> bool:
    return _recording.get() is not None


def new_record() -> Callable[[Plan], None]:
    """A function that adds one map's plan to the explanation, or at a later call replaces it."""
    plans = _recording.get()
    assert plans is not None
    position = len(plans)

    def record(plan: Plan) -> None:
        plans[position : position + 1] = [plan]

    return record
