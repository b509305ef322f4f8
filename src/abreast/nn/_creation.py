"""Declaring a layer's arrays by tracing shapes, and then creating them in a few calls."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import call_compiled
from abreast.nn._paths import Paths
from abreast.nn._scope import Arrays, Call, Collection, Frame, Request, Scope
from abreast.nn._shapes import in_fast_eval_shape
from abreast.trees import (
    PyTree,
    describe,
    flatten,
    is_array,
    is_key,
    member_sharding,
    signature,
    static_key,
)


class Declared(NamedTuple):
    requests: list[Request]
    input_signature: PyTree
    output_signature: PyTree
    asked: list[Request]  # in order, with repeats


def run_root(layer: Any, call: Call, frame: Frame, x: PyTree) -> PyTree:
    paths = Paths()
    paths.place(layer, "")
    return Scope(call, frame, layer, "", paths)._run_at(layer, "", x, paths, ())


def declare(
    layer: Any, x: PyTree, training: bool, fold_constants: bool = False, member_traces: Any = None
) -> Declared:
    structure, arrays = flatten(x)
    types = [jax.ShapeDtypeStruct(*signature(array)[:2]) for array in arrays]
    declared: dict[tuple[Collection, str], Request] = {}
    call = Call(training, True, declared, member_traces=member_traces)
    outputs: list[Any] = []

    def run(blank: Any, *arrays: Any) -> list[Any]:
        call.blank = blank if fold_constants else None
        with jax.ensure_compile_time_eval() if fold_constants else contextlib.nullcontext():
            y = run_root(layer, call, Frame({}, {}, None), structure.build(arrays))
        y_structure, y_arrays = flatten(y)
        outputs.append(y_structure)
        return y_arrays

    shapes = jax.eval_shape(run, False, *types)
    signatures = structure.build(types), outputs[0].build(shapes)
    return Declared(list(declared.values()), *signatures, call.requests)


def declare_for_creation(layer: Any, x: PyTree) -> Declared:
    """In training mode, since what only training uses must exist too."""
    declared = declare(layer, x, training=True)
    if any(
        _holds_tracer(init) for init in {id(r.init): r.init for r in declared.requests}.values()
    ):
        # An initializer built from jnp arithmetic has closed over a value of the trace.
        return declare(layer, x, training=True, fold_constants=True)
    return declared


def _holds_tracer(value: Any) -> bool:
    found = []
    static_key(value, lambda part: found.append(isinstance(part, jax.core.Tracer)))
    return any(found)


def as_key(argument: str, rng: Any) -> Any:
    if is_array(rng) and rng.dtype == np.uint32 and rng.ndim == 1:
        return jax.random.wrap_key_data(rng)
    if is_array(rng) and not rng.shape and is_key(rng):
        return rng
    if type(rng) is int or (is_array(rng) and not rng.shape and rng.dtype.kind in "iu"):
        return jax.random.key(rng)
    raise TypeError(f"`{argument}` must be a seed or one key, not {describe(rng)}.")


def create(requests: Sequence[Request], rng: Any) -> tuple[Arrays, Arrays]:
    """The weights and the state. Each array depends only on `rng`, its path and its request."""
    arrays: dict[Collection, Arrays] = {"weights": {}, "state": {}}
    key = None if in_fast_eval_shape() else as_key("rng", rng)
    for recipe, group in _grouped(requests).items():
        if key is None:
            made = [jnp.zeros((*recipe.stack, *recipe.shape), recipe.dtype)] * len(group)
        else:
            made = _create_group(recipe, group, key)
        for request, array in zip(group, made, strict=True):
            arrays[request.collection][request.path] = array
    return dict(sorted(arrays["weights"].items())), dict(sorted(arrays["state"].items()))


@dataclasses.dataclass(frozen=True)
class _Recipe:
    stack: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: Any
    mesh: Any
    init_key: Hashable
    init: Any = dataclasses.field(compare=False)

    def make(self, key: jax.Array, digests: Any) -> Any:
        """One array for each row of `digests`: stacked, or with a mesh, as a list."""

        def one(key: jax.Array) -> Any:
            array = jnp.asarray(self.init(key, self.shape, self.dtype), self.dtype)
            if array.shape != self.shape:
                raise ValueError(f"it gives shape {array.shape} where {self.shape} was declared")
            return array

        def stacked(key: jax.Array, stack: tuple[int, ...]) -> Any:
            if not stack:
                return one(key)
            members = np.arange(stack[0], dtype=np.uint32)
            return jax.vmap(lambda i: stacked(jax.random.fold_in(key, i), stack[1:]))(members)

        def of_path(digest: Any) -> Any:
            return stacked(functools.reduce(jax.random.fold_in, digest, key), self.stack)

        arrays = jax.vmap(of_path)(digests)
        if self.mesh is None:
            return arrays
        sharding = member_sharding(self.mesh, self.stack[0])
        return jax.lax.with_sharding_constraint(list(jnp.unstack(arrays)), sharding)


def _grouped(requests: Iterable[Request]) -> dict[_Recipe, list[Request]]:
    by_object: dict[Hashable, list[Request]] = {}
    for r in requests:
        by_object.setdefault((r.stack, r.shape, r.dtype, r.mesh, id(r.init)), []).append(r)
    groups: dict[_Recipe, list[Request]] = {}
    for group in by_object.values():
        r = group[0]
        recipe = _Recipe(r.stack, r.shape, r.dtype, r.mesh, static_key(r.init), r.init)
        groups.setdefault(recipe, []).extend(group)
    return groups


def _create_group(recipe: _Recipe, group: Sequence[Request], key: Any) -> list[Any]:
    text = b"".join(hashlib.sha256(f"{r.collection}:{r.path}".encode()).digest()[:8] for r in group)
    digests = np.frombuffer(text, "<u4").reshape(len(group), 2)
    try:
        stacked = call_compiled(recipe.make, key, digests)
    except jax.errors.UnexpectedTracerError as error:
        raise ValueError(
            f"The initializer of {group[0].path!r} depends on the layer's input or weights, but "
            "only shapes exist while initializing. Compute it from shapes and settings."
        ) from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"The initializer of {group[0].path!r} failed: {error}") from error
    if isinstance(stacked, list):
        return stacked
    if isinstance(stacked, jax.core.Tracer) or is_key(stacked):
        return list(jnp.unstack(stacked))
    return list(jax.device_put(list(np.asarray(stacked))))  # slicing on the device would compile
