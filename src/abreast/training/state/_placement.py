"""Where a run's arrays live, and moving them between there and the host."""

import dataclasses
import math
import mmap
import tempfile
from collections.abc import Callable, Hashable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from abreast.programs import Hardware, cached_for, call_compiled, hardware_of
from abreast.support import format_bytes
from abreast.trees import PyTree, from_host, member_sharding, to_host, with_auto_axes

_ALIGNMENT = 64  # at which JAX takes a NumPy array on the CPU without a copy
_BYTES_AT_ONCE = 8 << 20  # of a mapped file that is converted


@dataclasses.dataclass(frozen=True)
class Placement:
    """Over `mesh` if there is one, or else on `device`, or else wherever JAX puts new arrays.

    Attributes:
        is_spread: whether several devices take part, by `mesh` or by the caller's own doing.
    """

    hardware: Hardware
    mesh: Mesh | None = None
    device: jax.Device | None = None
    is_spread: bool = False

    @classmethod
    def following(cls, arrays: PyTree, mesh: Mesh | None) -> "Placement":
        """On `mesh`, or where the caller has committed `arrays`."""
        if mesh is not None:
            return cls(hardware_of(mesh=mesh), mesh, is_spread=True)
        leaves = jax.tree.leaves(arrays, lambda node: not jax.tree_util.is_tree_node(type(node)))
        placed = [x for x in leaves if isinstance(x, jax.Array) and x.committed]
        devices = {device for array in placed for device in array.sharding.device_set}
        is_spread = len(devices) > 1 or not jax.sharding.get_abstract_mesh().empty
        if not devices:
            return cls(hardware_of(), is_spread=is_spread)
        return cls(hardware_of(placed), None, None if is_spread else devices.pop(), is_spread)

    def holding(self, state: float, others: float) -> "Placement":
        """With that many bytes of the members' state, and of other arrays, on each device."""
        memory = self.hardware.memory
        if state > memory and not self.hardware.is_cpu:  # which may swap
            raise ValueError(
                f"The members' weights and optimizer state need {format_bytes(state)}, but the "
                f"{self.hardware.kind} has {format_bytes(memory)}. Train fewer at a time, share "
                "what is frozen, or spread them with `mesh`."
            )
        return dataclasses.replace(self, hardware=self.hardware.holding(state + others))

    @property
    def has_threads(self) -> bool:
        return self.hardware.is_cpu and not self.is_spread

    @property
    def is_default(self) -> bool:
        return self.device is None and not self.is_spread

    @property
    def spans_hosts(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    def rows(self, tree: PyTree) -> PyTree:
        """Places arrays that have a row for each member."""
        mesh = self.mesh
        if mesh is None:
            return jax.device_put(tree, self.device)
        return jax.tree.map(lambda x: _sharded(x, member_sharding(mesh, len(x))), tree)

    def copied_rows(self, tree: PyTree) -> PyTree:
        """As `rows`, such that a call which uses them up leaves `tree` as it is."""
        if self.has_threads and self.is_default:  # JAX copies NumPy's, on the thread of the call
            return jax.tree.map(to_host, tree)
        if self.mesh is None:
            return jax.device_put(tree, self.device, may_alias=False)
        return jax.tree.map(copied, self.rows(tree))

    def whole(self, tree: PyTree) -> PyTree:
        """Places arrays that every member needs all of."""
        if self.mesh is None:
            return jax.device_put(tree, self.device)
        everywhere = jax.NamedSharding(with_auto_axes(self.mesh), jax.P())
        return jax.tree.map(lambda x: _sharded(x, everywhere), tree)

    def examples(self, tree: PyTree) -> PyTree:
        """As `whole`. On a CPU, an array that is mapped from a file stays out of memory."""
        return self.whole(jax.tree.map(_usable_in_place, tree) if self.has_threads else tree)

    def compute(self, fn: Callable[..., PyTree], *args: PyTree, key: Hashable = None) -> PyTree:
        """`fn` on arrays of members, which it cuts, pads and joins.

        An accelerator runs it compiled, so that the arrays stay there. On a CPU NumPy runs it, with
        nothing to compile; and so it does for several devices, between which rows would move.

        Args:
            key: stands for `fn` and all that it closes over, so that it is not traced again.
        """
        if self.hardware.is_cpu or self.is_spread:
            return fn(*jax.tree.map(to_host, args))
        args = jax.device_put(args, self.device)
        if key is None:
            return call_compiled(fn, *args)
        return cached_for([], key, lambda _: jax.jit(fn))(*args)

    def zeros(self, types: PyTree, members: int) -> PyTree:
        """Arrays of those types, with a row for each of that many members."""

        def zeros() -> PyTree:
            module = np if self.hardware.is_cpu or self.is_spread else jnp
            return jax.tree.map(lambda t: module.zeros((members, *t.shape), t.dtype), types)

        return self.rows(self.compute(zeros))

    def read(self, tree: PyTree) -> PyTree:
        """Brings arrays to the host, and waits once for them all."""
        return jax.tree.map(to_host, tree) if self.spans_hosts else jax.device_get(tree)

    def for_caller(self, array: np.ndarray | jax.Array) -> jax.Array:
        """With several hosts, each gets all members."""
        return cast(jax.Array, jax.device_put(array) if self.spans_hosts else self.rows(array))

    def on_any_host(self, *flags: bool) -> list[bool]:
        """So that hosts, whose clocks and signals differ, take the same turn."""
        return on_any_process(*flags) if self.spans_hosts else list(flags)


def on_any_process(*flags: bool) -> list[bool]:
    """For each flag, whether any process has it set. It is also a barrier."""
    if jax.process_count() == 1:
        return list(flags)
    return list(map(bool, multihost_utils.process_allgather(np.array(flags)).any(0)))


def copied(array: jax.Array) -> jax.Array:
    sharding = array.sharding if array.committed else None
    return cast(jax.Array, jax.device_put(array, sharding, may_alias=False))


def _sharded(array: jax.Array, sharding: jax.NamedSharding) -> jax.Array:
    if getattr(array, "sharding", None) == sharding:
        return array
    placed: jax.Array = from_host(to_host(array), array, sharding)
    return placed


def _usable_in_place(array: np.ndarray | jax.Array) -> np.ndarray | jax.Array:
    """A mapped array that JAX would copy into memory is converted into a temporary file instead."""
    if not (isinstance(array, np.ndarray) and array.nbytes > _BYTES_AT_ONCE and _is_mapped(array)):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if array.dtype == dtype and array.flags.c_contiguous and not array.ctypes.data % _ALIGNMENT:
        return array
    rows = max(1, _BYTES_AT_ONCE * len(array) // array.nbytes)
    with tempfile.TemporaryFile() as file:  # the mapping keeps it until the array is freed
        for start in range(0, len(array), rows):
            file.write(array[start : start + rows].astype(dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype, "r", shape=array.shape)


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
