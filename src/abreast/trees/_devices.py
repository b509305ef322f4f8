"""Where the arrays of members live."""

from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from abreast.trees._leaves import describe, is_key, unwrapped
from abreast.trees._types import ArrayValue


def checked_mesh(mesh: object) -> Mesh | None:
    if mesh is None or (isinstance(mesh, Mesh) and len(mesh.axis_names) in (1, 2)):
        return mesh
    raise TypeError(
        "`mesh` must be a jax.sharding.Mesh with an axis for members and, optionally, a second "
        f"for examples, such as Mesh(jax.devices(), 'members'); not {describe(mesh)}."
    )


def with_auto_axes(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def member_devices(mesh: Mesh | None) -> int:
    return 1 if mesh is None else int(mesh.devices.shape[0])


def member_sharding(mesh: Mesh, members: int) -> NamedSharding:
    """Axis 0 over the mesh's first axis. JAX can store an array only in equal parts, or whole."""
    is_even = members % member_devices(mesh) == 0
    return NamedSharding(with_auto_axes(mesh), jax.P(mesh.axis_names[0]) if is_even else jax.P())


def to_host(array: ArrayValue) -> np.ndarray:
    """The whole array, or the data of a key. With several processes, all must call this."""
    data = unwrapped(array)
    if not isinstance(data, jax.Array) or data.is_fully_addressable or data.is_fully_replicated:
        return np.asarray(data)
    return np.asarray(multihost_utils.process_allgather(data, tiled=True))


def from_host(data: np.ndarray, like: Any, sharding: NamedSharding | None = None) -> jax.Array:
    """The reverse of `to_host`. With a sharding, each process moves only its own parts."""
    if sharding is None:
        array: jax.Array = jax.device_put(data)
    else:
        array = jax.make_array_from_callback(data.shape, sharding, lambda part: data[part])
    return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array
