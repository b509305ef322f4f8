"""Shapes without values: no initializer, mask or key is traced, and equal layers only once."""

import dataclasses
import math
from collections.abc import Callable, Hashable

import jax
from jax.core import ShapedArray

from abreast.nn.core._context import Context, LayerTrace, ShapeTrace
from abreast.nn.core._frames import DeclaringFrame, Request
from abreast.nn.core._lift import Fork, ScopeFunction, Traceable
from abreast.nn.core._paths import is_under, join
from abreast.nn.core._scope import Scope, context_of
from abreast.nn.core._settings import next_serial
from abreast.trees import PyTree, flatten, static_key

# A JAX context and not a global, because JAX's caches are keyed on it: a cheapened trace of a
# jitted function is never found by a real call.
shapes_only = jax.make_user_context(False)


def fast_eval_shape(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Gives the shapes and dtypes of a function's result, like `jax.eval_shape` but sooner.

    Args:
        fn: a function that may initialize or call layers.
        *args: for `fn`: arrays or `jax.ShapeDtypeStruct`s, in any pytrees.
        **kwargs: likewise.

    Returns:
        The result of `fn`, with a `jax.ShapeDtypeStruct` in place of each array.

    >>> from abreast import nn
    >>> fast_eval_shape(nn.Dense(3).init, jax.numpy.ones(5)).weights["w"].shape
    (5, 3)
    """
    layouts = []

    def distinct_results(args: PyTree, kwargs: PyTree) -> dict[int, jax.Array]:
        # JAX's cost is by the result, and equal weights are one placeholder.
        leaves, treedef = jax.tree.flatten(fn(*args, **kwargs))
        first: dict[int, int] = {}
        layouts.append((treedef, [first.setdefault(id(x), i) for i, x in enumerate(leaves)]))
        return {i: leaves[i] for i in first.values()}

    with shapes_only(True):
        shapes = jax.eval_shape(distinct_results, args, kwargs)
    ((treedef, places),) = layouts
    return jax.tree.unflatten(treedef, [shapes[i] for i in places])


def eval_shape(scope: Scope, fun: ScopeFunction, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Gives the shapes of `fun(scope, ...)`, without creating weights or using state and keys.

    Args:
        scope: the current scope.
        fun: takes a scope first.
        *args: for `fun`: arrays or `jax.ShapeDtypeStruct`s, in any pytrees.
        **kwargs: likewise.

    Returns:
        The result of `fun`, with a `jax.ShapeDtypeStruct` in place of each array.
    """
    context = context_of(scope)
    return requests_and_shapes(context, lambda scope, a, k: fun(scope, *a, **k), args, kwargs)[1]


def requests_and_shapes(
    context: Context, fun: ScopeFunction, *args: PyTree
) -> tuple[list[Request], PyTree]:
    """What `fun(scope, *args)` asks for and gives, found without a change to `context`."""
    shapes = ShapeTrace(blank=context.shapes.blank if context.shapes else None)
    frame = DeclaringFrame({}, {}, None, declared=context.frame.declarations(context.path))
    levels = tuple(level._replace(outer_paths=level.outer_paths.copy()) for level in context.levels)
    paths = context.paths.copy()
    apart = dataclasses.replace(context, shapes=shapes, frame=frame, paths=paths, levels=levels)
    fork, given = Fork(apart), Traceable({}, {}, None, context.indices)
    result = jax.eval_shape(lambda args: fork.run(lambda s: fun(s, *args), given)[0], args)
    return shapes.requests, result


def run_for_shapes(
    context: Context, shapes: ShapeTrace, forward: ScopeFunction, x: PyTree
) -> PyTree:
    """Runs `forward`, unless an equal layer has already run on an equal input."""
    key = _memo_key(context, x)
    if key in shapes.layers:
        return _replay(shapes.layers[key], context, shapes, x)

    first, serial, outer_oldest = len(shapes.requests), next_serial(), shapes.oldest_inline
    shapes.oldest_inline = math.inf
    y = forward(Scope(context), x)
    # An inline layer that is older than this call may be tied to one elsewhere.
    if key is not None and shapes.oldest_inline > serial:
        requests = [
            request._replace(
                path=request.path[len(context.path) :].lstrip("/"),
                mesh=None if context.levels else request.mesh,
                stack=request.stack[len(context.stack(request.collection)) :],
            )
            for request in shapes.requests[first:]
        ]
        structure, arrays = flatten(y)
        shapes.layers[key] = LayerTrace(requests, structure, list(map(jax.typeof, arrays)))
    shapes.oldest_inline = min(shapes.oldest_inline, outer_oldest)
    return y


def _memo_key(context: Context, x: PyTree) -> Hashable:
    """None for a layer with a tie to the outside, or where placeholders lack a device's type."""
    if not context.path or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    for held in context.layer._family:
        path = context.paths.get(held)
        if path is not None and not is_under(path, context.path):
            return None
    leaves, treedef = jax.tree.flatten(x)
    types = (jax.typeof(v) if isinstance(v, jax.core.Tracer) else static_key(v) for v in leaves)
    return context.layer._key, treedef, *types


def _replay(traced: LayerTrace, context: Context, shapes: ShapeTrace, x: PyTree) -> PyTree:
    for request in traced.requests:
        path, stack = join(context.path, request.path), context.stack(request.collection)
        mesh = context.levels[0].mesh if context.levels else request.mesh
        context.grant(request._replace(path=path, stack=stack + request.stack, mesh=mesh))
    # Any array of the right type will do, and an input costs no operation.
    spare: dict[ShapedArray, jax.Array]
    spare = {jax.typeof(v): v for v in jax.tree.leaves(x) if isinstance(v, jax.core.Tracer)}
    for aval in traced.types:
        if aval not in spare:
            spare[aval] = shapes.placeholder(aval.shape, aval.dtype, aval.weak_type)
    return traced.structure.build([spare[aval] for aval in traced.types])
