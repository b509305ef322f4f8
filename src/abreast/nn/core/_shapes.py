"""Shapes without values: no initializer, mask or key is traced, and equal layers only once."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from abreast.nn.core._lift import lift
from abreast.nn.core._paths import is_under, join
from abreast.nn.core._scope import Call, Frame, Request, Scope
from abreast.nn.core._settings import next_serial
from abreast.trees import PyTree, Structure, flatten, static_key

# A JAX context and not a global, because JAX's caches are keyed on it: a cheapened trace of a
# jitted function is never found by a real call.
shapes_only = jax.make_user_context(False)


def fast_eval_shape(fn: Callable[..., PyTree], /, *args: Any, **kwargs: Any) -> PyTree:
    """What `jax.eval_shape` returns, skipping all that layers know without tracing.

    >>> from abreast import nn
    >>> fast_eval_shape(nn.Dense(3).init, jax.numpy.ones(5)).weights["w"].shape
    (5, 3)
    """
    layouts = []

    def distinct_results(args: Any, kwargs: Any) -> dict[int, Any]:
        # JAX's cost is by the result, and equal weights are one placeholder.
        leaves, treedef = jax.tree.flatten(fn(*args, **kwargs))
        first: dict[int, int] = {}
        layouts.append((treedef, [first.setdefault(id(x), i) for i, x in enumerate(leaves)]))
        return {i: leaves[i] for i in first.values()}

    with shapes_only(True):
        shapes = jax.eval_shape(distinct_results, args, kwargs)
    ((treedef, places),) = layouts
    return jax.tree.unflatten(treedef, [shapes[i] for i in places])


def in_fast_eval_shape() -> bool:
    return bool(shapes_only.value)


def eval_shape(scope: Scope, fun: Callable[..., PyTree], /, *args: Any, **kwargs: Any) -> PyTree:
    """`jax.eval_shape` of `fun(scope, ...)`. It creates no weight, and leaves state and keys be."""
    return requests_and_shapes(scope, fun, args, kwargs)[1]


def requests_and_shapes(
    scope: Scope, fun: Callable[..., PyTree], args: Any, kwargs: Any
) -> tuple[list[Request], PyTree]:
    lift(scope, fun)  # checks the scope
    call = Call(scope.training, shapes_only=True, declared={}, blank=scope._call.blank)
    levels = tuple(level._replace(outer_paths=level.outer_paths.copy()) for level in scope._levels)

    def apart(args: Any, kwargs: Any) -> PyTree:
        frame, paths, inline = Frame({}, {}, None), scope._paths.copy(), scope._inline.copy()
        inner = Scope(call, frame, scope._layer, scope._path, paths, levels, inline)
        call.declared = _known_state(scope)
        try:
            return fun(inner, *args, **kwargs)
        finally:
            inner._is_open = False

    shapes = jax.eval_shape(apart, args, kwargs)
    return call.requests, shapes


def _known_state(scope: Scope) -> Any:
    """The layer's own state, which it may have declared before asking for shapes."""
    if scope._call.declared is not None:
        return dict(scope._call.declared)
    return {
        ("state", path): Request("state", path, array.shape, array.dtype, lambda *_: None, ())
        for path, array in scope._frame.state.items()
        if path.rpartition("/")[0] == scope._path
    }


class _Traced(NamedTuple):
    """What a layer did, with its requests relative to its own path and member axes."""

    requests: list[Request]
    structure: Structure
    types: list[Any]


def run_for_shapes(layer: Any, scope: Scope, x: PyTree) -> PyTree:
    """Runs `layer.forward`, unless an equal layer has already run on an equal input."""
    call = scope._call
    key = _memo_key(layer, scope, x)
    if key in call.traced:
        return _replay(call.traced[key], scope, x)

    first, serial, outer_oldest = len(call.requests), next_serial(), call.oldest_inline
    call.oldest_inline = math.inf
    y = layer.forward(scope, x)
    # An inline layer that is older than this call may be tied to one elsewhere.
    if key is not None and call.oldest_inline > serial:
        requests = [
            request._replace(
                path=request.path[len(scope._path) :].lstrip("/"),
                mesh=None if scope._levels else request.mesh,
                stack=request.stack[len(scope._stack(request.collection)) :],
            )
            for request in call.requests[first:]
        ]
        structure, arrays = flatten(y)
        call.traced[key] = _Traced(requests, structure, [jax.typeof(array) for array in arrays])
    call.oldest_inline = min(call.oldest_inline, outer_oldest)
    return y


def _memo_key(layer: Any, scope: Scope, x: PyTree) -> Hashable:
    """None for a layer with a tie to the outside, or where placeholders lack a device's type."""
    if not scope._path or jax.sharding.get_abstract_mesh().manual_axes:
        return None
    for held in layer._family:
        path = scope._paths.get(held)
        if path is not None and not is_under(path, scope._path):
            return None
    leaves, treedef = jax.tree.flatten(x)
    types = (jax.typeof(v) if isinstance(v, jax.core.Tracer) else static_key(v) for v in leaves)
    return layer._key, treedef, *types


def _replay(traced: _Traced, scope: Scope, x: PyTree) -> PyTree:
    for request in traced.requests:
        path, stack = join(scope._path, request.path), scope._stack(request.collection)
        mesh = scope._levels[0].mesh if scope._levels else request.mesh
        scope._grant(request._replace(path=path, stack=stack + request.stack, mesh=mesh))
    # Any array of the right type will do, and an input costs no operation.
    spare = {jax.typeof(v): v for v in jax.tree.leaves(x) if isinstance(v, jax.core.Tracer)}
    return traced.structure.build(
        [
            spare[t] if t in spare else scope._call.placeholder(t.shape, t.dtype, t.weak_type)
            for t in traced.types
        ]
    )
