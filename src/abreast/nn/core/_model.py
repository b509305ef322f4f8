"""`Model`: a layer together with its arrays."""

import dataclasses
import functools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from abreast.mapping import on_auto_axes
from abreast.nn.core._frames import Arrays, Collection
from abreast.nn.core._one_member import take_member
from abreast.nn.core._runnable import Runnable
from abreast.programs import call_compiled
from abreast.storage import FilePath, save
from abreast.support import format_bytes, format_table
from abreast.trees import (
    Aside,
    NodeRules,
    PyTree,
    as_key,
    checked_mesh,
    flatten,
    from_host,
    is_key,
    register_node,
    to_host,
    with_auto_axes,
)

_Static = tuple[Runnable, Aside]
_PickledStatic = tuple[Runnable, PyTreeDef, tuple[object, ...]]  # by release 0.1.0
_STATE = jax.tree_util.GetAttrKey("state")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A pytree of a layer, its weights and its state. `Layer.init` makes one.

    Attributes:
        layer: the description; static.
        weights: a flat dict from paths to the arrays that train.
        state: a flat dict from paths to the arrays that layers update themselves.
        input_signature: the shapes that it was initialized on. Models that differ only in this
            are one kind and share compiled code, whose results carry the first one's.

    >>> from abreast import nn
    >>> model = nn.Serial(nn.Dense(2), nn.BatchNorm()).init(jnp.ones((4, 3)))
    >>> y, model = model.apply(jnp.ones((4, 3)), training=True)
    >>> y.shape, list(model.state)
    ((4, 2), ['1/mean', '1/variance'])
    """

    layer: Runnable
    weights: Arrays
    state: Arrays
    input_signature: PyTree = None

    def __call__(self, x: PyTree = ()) -> PyTree:
        """Runs the model in inference mode. It drops changes to state, which `apply` returns.

        Args:
            x: the packed input.

        Returns:
            The packed output.
        """
        return self.layer.pure_fn(x, self.weights, self.state)[0]

    def apply(
        self,
        x: PyTree = (),
        rng: ArrayLike | None = None,
        training: bool | None = None,
        mesh: Mesh | None = None,
    ) -> tuple[PyTree, "Model"]:
        """Runs the model, and returns its output together with a model that has the new state.

        Args:
            x: the packed input.
            rng: a seed or a key, if any layer draws.
            training: whether to run in training mode, with dropout and batch statistics. None runs
                as False does, but `fit` refuses a loss that leaves such layers off unasked.
            mesh: axis 0 of every input is split over all its devices. Outputs, gradients and batch
                statistics are those of one device.

        Returns:
            The packed output, and a new `Model`.
        """
        if (mesh := checked_mesh(mesh)) is None:
            y, state = self.layer.pure_fn(x, self.weights, self.state, rng, training)
            return y, self.replace(state=state)
        structure, inputs = flatten(x)
        split = NamedSharding(with_auto_axes(mesh), jax.P(mesh.axis_names))
        whole = NamedSharding(split.mesh, jax.P())

        def stored(array: jax.Array) -> PyTree:  # outside the computation, parts must be equal
            is_even = np.ndim(array) and len(array) % split.mesh.size == 0
            return jax.lax.with_sharding_constraint(array, split if is_even else whole)

        def run(
            weights: Arrays, state: Arrays, inputs: list[jax.Array], key: jax.Array | None
        ) -> PyTree:
            weights = jax.lax.with_sharding_constraint(weights, whole)
            inputs = jax.tree.map(stored, inputs)
            parts = [jax.lax.with_sharding_constraint(a, split) if a.ndim else a for a in inputs]
            y, state = self.layer.pure_fn(structure.build(parts), weights, state, key, training)
            return jax.tree.map(stored, y), jax.lax.with_sharding_constraint(state, whole)

        key = None if rng is None else as_key("rng", rng)
        placed = functools.partial(on_auto_axes, run, mesh)
        y, state = call_compiled(placed, self.weights, self.state, inputs, key)
        return y, self.replace(state=state)

    def replicate(self, mesh: Mesh) -> "Model":
        """A copy whose arrays are whole on every device of `mesh`.

        Args:
            mesh: the devices.

        Returns:
            A `Model` for `apply` with that mesh.
        """
        checked_mesh(mesh)
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            mesh = with_auto_axes(mesh)  # JAX differentiates Explicit types only under set_mesh
        placed: Model = jax.device_put(self, NamedSharding(mesh, jax.P()))
        return placed

    def unreplicate(self) -> "Model":
        """A copy whose arrays are on the default device."""
        gathered: Model = jax.tree.map(lambda x: from_host(to_host(x), x), self)
        return gathered

    def replace(self, **changes: Any) -> "Model":
        """A copy with another `layer`, `weights` or `state`.

        Args:
            **changes: the new values, by those names.

        Returns:
            A new `Model`.
        """
        return dataclasses.replace(self, **changes)

    def member(self, index: int, path: str | None = None) -> "Model":
        """One member of an `Ensemble`, `Experts`, `Repeat` or `MultiHead`, as a model of its own.

        A head gets the first example's state.

        Args:
            index: the member's number; a negative one counts from the end.
            path: of the layer of many members, if there are several.

        Returns:
            A `Model` with that member's arrays, and any that it shares.
        """
        held: dict[Collection, Arrays] = {"weights": self.weights, "state": self.state}
        return Model(*take_member(self.layer, held, self.input_signature, index, path))

    def save(self, path: FilePath) -> None:
        """Writes the arrays and the input signature, for `Layer.init_from_file`.

        Args:
            path: the safetensors file, which is replaced atomically.
        """
        save(path, self)

    def summary(self) -> str:
        """A table of every array's path, shape and size."""
        rows: list[list[object]] = [["path", "role", "dtype", "shape", "values", "size"]]
        for role, arrays in (("weight", self.weights), ("state", self.state)):
            sizes = {path: math.prod(array.shape) for path, array in arrays.items()}
            for path in sorted(arrays, key=_natural_order):
                array = arrays[path]
                size = format_bytes(sizes[path] * array.dtype.itemsize)
                rows.append([path, role, array.dtype, array.shape, f"{sizes[path]:,}", size])
            if arrays:
                total = format_bytes(sum(sizes[p] * x.dtype.itemsize for p, x in arrays.items()))
                rows.append(["total", role, "", "", f"{sum(sizes.values()):,}", total])
        return format_table(rows)

    def __repr__(self) -> str:
        return f"Model({self.layer._title}, {len(self.weights)} weights, {len(self.state)} states)"

    def tree_flatten_with_keys(self) -> tuple[Sequence[tuple[Hashable, Arrays]], _Static]:
        children = (jax.tree_util.GetAttrKey("weights"), self.weights), (_STATE, self.state)
        return children, (self.layer, Aside(self.input_signature))

    @classmethod
    def tree_unflatten(
        cls, static: _Static | _PickledStatic, children: Sequence[Arrays]
    ) -> "Model":
        signature = static[1].value if len(static) == 2 else static[1].unflatten(static[2])
        return cls(static[0], children[0], children[1], signature)


def _natural_order(path: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in path.split("/")]


def signature_to_json(signature: PyTree) -> object:
    """None if it holds anything but shapes, plain containers and scalars."""

    def encode(node: PyTree) -> object:
        if isinstance(node, jax.ShapeDtypeStruct) and not is_key(node):
            return {"array": [list(node.shape), str(node.dtype)]}
        if type(node) in (tuple, list):
            return {type(node).__name__: list(map(encode, node))}
        if type(node) is dict and all(type(key) is str for key in node):
            return {"dict": {key: encode(value) for key, value in node.items()}}
        if node is None or type(node) in (bool, int, float, str):
            return {"value": node}
        raise TypeError

    try:
        return None if signature is None else encode(signature)
    except TypeError:
        return None


def signature_from_json(encoded: Mapping[str, Any]) -> PyTree:
    ((kind, content),) = encoded.items()
    if kind == "array":
        if not all(type(size) is int and 0 <= size < 2**31 for size in content[0]):
            raise ValueError(f"{content[0]} is no shape")
        return jax.ShapeDtypeStruct(content[0], jnp.dtype(content[1]))
    if kind == "dict":
        return {key: signature_from_json(value) for key, value in content.items()}
    if kind == "value":
        return content
    return (tuple if kind == "tuple" else list)(map(signature_from_json, content))


def _before_adapting(path: str, paths: Container[str]) -> str:
    """A `LoRA` holds its layer beside its factors."""
    above, found, name = path.rpartition("layer/")
    return above + name if found and "/" not in name and f"{above}lora_a']" in paths else path


register_node(
    Model,
    NodeRules(
        is_state=lambda key: key == _STATE,
        is_closed=lambda static: static[0]._is_closed,
        origin=_before_adapting,
        notes=lambda model: {"input_signature": signature_to_json(model.input_signature)},
    ),
)
