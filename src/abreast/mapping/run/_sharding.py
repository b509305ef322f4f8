"""Spreading members over the first axis of a mesh, with the chunk loop inside each device."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from abreast.mapping.run._chunk_loop import only_if
from abreast.mapping.run._sweep import Sweep, narrowing
from abreast.programs import FlatFunction
from abreast.support import widened
from abreast.trees import PyTree, member_devices, member_sharding, with_auto_axes


def tracing_for(mesh: Mesh | None) -> contextlib.AbstractContextManager[object]:
    """The mesh as a member will see it on its device, so that the types in its trace hold there."""
    if mesh is None or member_devices(mesh) == 1:
        return contextlib.nullcontext()
    on_a_device = {mesh.axis_names[0]: jax.sharding.AxisType.Manual}
    seen = with_auto_axes(mesh).abstract_mesh.update_axis_types(on_a_device)
    return jax.sharding.use_abstract_mesh(seen)


def spread(
    sweep: Sweep,
    wrap: Callable[[Sweep], FlatFunction],
    members: int,
    mesh: Mesh,
    inputs: list[jax.Array],
    must_skip_copies: bool,
) -> list[jax.Array]:
    """Runs `sweep`, which is sized for one device, over all members."""
    if any(isinstance(x, jax.Ref) for x in inputs):
        raise ValueError(
            "The members share a Ref, which the devices of `mesh` cannot. Pass its value, or leave "
            "`mesh` out."
        )
    axis, padding = mesh.axis_names[0], sweep.loop.size * member_devices(mesh) - members
    member = narrowing(sweep.fn, [x.dtype for x in inputs])

    def whole(array: jax.Array) -> jax.Array:
        """Where the devices do not divide it, JAX could not store parts."""
        return cast(jax.Array, lax.with_sharding_constraint(array, member_sharding(mesh, members)))

    def counted_if_real(is_real: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        if must_skip_copies:  # then the members run one at a time, and so take one branch
            return list(only_if(is_real, member, *arrays))
        pairs = zip(member(*arrays), sweep.reductions, strict=True)
        return [jnp.where(is_real, y, jnp.zeros_like(y)) if how == "sum" else y for y, how in pairs]

    # The last member fills the last devices, since zeros could put NaN into a gradient.
    rows = np.minimum(np.arange(members + padding), members - 1)

    def filled(array: jax.Array) -> jax.Array:
        return whole(array)[rows] if padding else array

    inputs = [filled(x) if own else widened(x) for x, own in zip(inputs, sweep.mapped, strict=True)]
    sweep = dataclasses.replace(sweep, fn=member)
    if padding:
        inputs = [cast(jax.Array, np.arange(members + padding) < members), *inputs]
        sweep = dataclasses.replace(sweep, fn=counted_if_real, mapped=[True, *sweep.mapped])

    def on_one_device(*arrays: jax.Array) -> list[jax.Array]:
        pairs = zip(wrap(sweep)(*arrays), sweep.reductions, strict=True)
        return [y if how == "stack" else y[None] for y, how in pairs]

    outputs = jax.shard_map(
        on_one_device,
        mesh=with_auto_axes(mesh),
        in_specs=tuple(jax.P(axis) if mapped else jax.P() for mapped in sweep.mapped),
        out_specs=jax.P(axis),
        axis_names={axis},
        check_vma=False,  # the member was traced outside, without such types
    )(*inputs)
    finish: dict[str, Callable[[jax.Array], jax.Array]] = {
        "stack": lambda y: whole(y[:members]) if padding else y,
        "sum": lambda y: y.sum(0),
        "same": lambda y: y[0],
    }
    return [finish[how](y) for y, how in zip(outputs, sweep.reductions, strict=True)]


def resplit(array: jax.Array, splits: Mapping[int, Hashable]) -> jax.Array:
    """`array` with those of its axes split over other Explicit mesh axes, or over None."""
    sharding = jax.typeof(array).sharding
    spec = jax.P(*(splits.get(axis, names) for axis, names in enumerate(sharding.spec)))
    return (
        array if spec == sharding.spec else jax.sharding.reshard(array, sharding.update(spec=spec))
    )


def on_auto_axes(fn: Callable[..., PyTree], mesh: Mesh, *args: PyTree) -> PyTree:
    """Calls `fn` where the compiler places the arrays, even if their types name Explicit axes."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args)]
    if not any(m.explicit_axes for m in (*meshes, jax.sharding.get_abstract_mesh())):
        return fn(*args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.auto_axes(fn, out_sharding=jax.P())(*args)
