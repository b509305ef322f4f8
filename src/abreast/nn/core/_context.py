"""`Context`: where in a model one layer is running. Only `core` sees it; layers get a `Scope`."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from abreast.nn.core._frames import Arrays, Collection, DeclaringFrame, Frame, Request
from abreast.nn.core._paths import InlineNames, Paths
from abreast.nn.core._settings import LayerSettings
from abreast.trees import PyTree, Structure

# Draws count up from zero, so keys derived under these never meet one that a layer was handed.
_STEP_TAG, _MEMBER_TAG = np.uint32(2**32 - 1), np.uint32(2**32 - 2)


class LayerTrace(NamedTuple):
    """What a layer asked for, relative to its own path and member axes, and what it gave."""

    requests: list[Request]
    structure: Structure
    types: list[ShapedArray]


class MemberTrace(NamedTuple):
    """One kind of member, as the layer at the path `owner` ran it."""

    owner: str
    path: str
    layer: LayerSettings
    members: tuple[int, ...]
    inputs: PyTree
    requests: list[Request]


@dataclasses.dataclass
class ShapeTrace:
    """The record of a whole call in which only shapes matter.

    Attributes:
        requests: every request in order.
        layers: what each layer gave for each input, so that an equal one need not run.
        oldest_inline: the lowest serial among inline layers; -1 where none may be skipped.
        blank: a traced False to make placeholders from, where constants are being folded.
        members: where to note each kind of member, if one is to be taken out.
    """

    requests: list[Request] = dataclasses.field(default_factory=list)
    layers: dict[Hashable, LayerTrace] = dataclasses.field(default_factory=dict)
    oldest_inline: float = math.inf
    blank: jax.Array | None = None
    members: list[MemberTrace] | None = None

    def placeholder(self, shape: Sequence[int], dtype: DTypeLike, weak: bool = False) -> jax.Array:
        zeros = jnp.zeros_like(jax.ShapeDtypeStruct((), dtype, weak_type=weak))
        if self.blank is not None:
            zeros = jax.lax.select(self.blank, zeros, zeros)
        return jax.lax.broadcast(zeros, shape)


class Level(NamedTuple):
    """One enclosing layer of many members.

    Attributes:
        axes: the member axes of weights and of state.
        path: the enclosing layer's.
        outer_paths: the paths outside it, where `Shared` layers live.
    """

    axes: Mapping[Collection, tuple[int, ...]]
    path: str
    outer_paths: Paths
    mesh: Mesh | None


class _Runs(Protocol):
    def _run(self, context: "Context", x: PyTree) -> PyTree: ...


@dataclasses.dataclass(eq=False, repr=False)
class Context:
    """One call of one layer.

    Attributes:
        shapes: None when values matter.
        indices: for each of `levels`, which member this is.
        inline: the names of the layers that this call has built and run.
    """

    training: bool
    shapes: ShapeTrace | None
    frame: Frame
    layer: LayerSettings
    path: str = ""
    paths: Paths = dataclasses.field(default_factory=Paths)
    levels: tuple[Level, ...] = ()
    indices: tuple[ArrayLike, ...] = ()
    inline: InlineNames = dataclasses.field(default_factory=InlineNames)
    is_open: bool = True

    def run_root(self, x: PyTree) -> PyTree:
        return self.enter(self.layer, self.paths.place(self.layer, ""), x)

    def enter(self, layer: LayerSettings, path: str, x: PyTree) -> PyTree:
        """Runs `layer` at `path`, in a context of its own."""
        common = self.training, self.shapes, self.frame
        inner = Context(*common, layer, path, self.paths, self.levels, self.indices)
        try:
            return cast(_Runs, layer)._run(inner, x)
        finally:
            inner.is_open = False

    def stack(self, collection: Collection) -> tuple[int, ...]:
        """The member axes that the layers around add to an array."""
        return tuple(size for level in self.levels for size in level.axes[collection])

    def grant(self, request: Request) -> jax.Array | None:
        """The requested array, or None after declaring it."""
        if self.shapes is not None:
            self.shapes.requests.append(request)
        return self.frame.grant(request, len(self.stack(request.collection)))

    def draw(self) -> jax.Array:
        self.check_can("draw a key")
        frame, key = self.frame, self.frame.key
        if key is None and isinstance(frame, DeclaringFrame) and self.shapes is not None:
            return self.shapes.placeholder((), cast(np.dtype, jax.random.key_dtype()))
        if key is None:
            raise ValueError("This layer draws random numbers, but no key was given. Pass `rng`.")
        if self.shapes is not None:
            return key
        frame.draws += 1
        for index in self.indices:
            key = jax.random.fold_in(jax.random.fold_in(key, _MEMBER_TAG), index)
        return jax.random.fold_in(key, frame.draws - 1)

    def step_key(self, step: ArrayLike) -> jax.Array | None:
        if self.frame.key is None or self.shapes is not None:
            return self.frame.key
        return jax.random.fold_in(jax.random.fold_in(self.frame.key, _STEP_TAG), step)

    def commit(self, changed: Arrays) -> None:
        """Takes over state that was written in another frame."""
        if changed:
            self.check_can("write state")
            self.frame.written.update(changed)

    def check_can(self, action: str) -> None:
        self.check_open()
        if self.frame.is_under_raw_transform:
            raise RuntimeError(
                f"A layer cannot {action} under a raw JAX transform, which would lose or repeat "
                "it. Use its namesake (nn.scan, nn.cond, nn.switch, nn.fori_loop, nn.while_loop, "
                "nn.vmap, nn.jit, nn.remat, nn.grad), and the scope that it hands your function."
            )

    def check_open(self) -> None:
        if not self.is_open:
            raise RuntimeError(
                f"The scope of {self.path or 'the root'!r} was used after its call had ended. "
                "Use the scope that `forward` or an nn transform (nn.scan, nn.jit...) hands you."
            )
