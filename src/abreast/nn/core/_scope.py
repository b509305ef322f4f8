"""`Scope`: all that a layer, built in or not, can ask of the model around it."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from abreast.nn.core._context import Context, Level, MemberTrace
from abreast.nn.core._frames import Collection, DeclaringFrame, Initializer, Request
from abreast.nn.core._paths import Paths, join
from abreast.nn.core._settings import LayerSettings, check_name
from abreast.trees import PyTree, describe, is_inexact, note_mode, note_weight


class Scope:
    """Hands a layer its weights, state and random keys, and runs its sublayers.

    `Layer.forward` and the functions given to `nn` transforms receive one. It is valid only during
    that call.

    >>> from abreast import nn
    >>> def count(scope, x):
    ...     calls = scope.state("calls", (), jax.nn.initializers.zeros)
    ...     scope.set_state("calls", calls + 1)
    ...     return x * scope.weight("w", x.shape, jax.nn.initializers.ones)
    >>> _, model = nn.transform(count).init(jnp.ones(2)).apply(jnp.ones(2))
    >>> model.state["calls"].item()
    1.0
    """

    def __init__(self, context: Context) -> None:
        self._context = context

    @property
    def training(self) -> bool:
        """Whether the model was called in training mode."""
        return self._context.training

    @property
    def initializing(self) -> bool:
        """Whether weights are being declared. Their values mean nothing then."""
        return isinstance(self._context.frame, DeclaringFrame)

    @property
    def shapes_only(self) -> bool:
        """Whether only shapes and dtypes matter, as in `init` and `fast_eval_shape`.

        A layer may then skip what is slow to trace, if it still asks for the same arrays.
        """
        return self._context.shapes is not None

    @property
    def path(self) -> str:
        """This layer's path, with which those of its arrays begin. The root's is empty."""
        return self._context.path

    def is_training_for(self, purpose: str) -> bool:
        """Returns `training`, and tells `fit` to refuse a loss that never trains this layer.

        Args:
            purpose: what needs it, such as "Dropout". `fit` names this when it refuses a loss
                that leaves out `training=True`.

        Returns:
            Whether the model was called in training mode.
        """
        if not self.shapes_only:
            note_mode(purpose, self.path)
        return self.training

    def weight(
        self, name: str, shape: Sequence[int], init: Initializer, dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        """The weight `name` of this layer.

        Args:
            name: the last part of its path.
            shape: for one member; it may follow the shape of the input.
            init: `init(key, shape, dtype)` makes it. It runs after the trace, so it can depend on
                shapes and settings but not on values.
            dtype: in which it is stored.

        Returns:
            An array of that shape, which is a placeholder while `initializing`.
        """
        array = self._array("weights", name, shape, init, dtype)
        note_weight(join(self.path, name))
        return array

    def state(
        self, name: str, shape: Sequence[int], init: Initializer, dtype: DTypeLike = jnp.float32
    ) -> jax.Array:
        """The current value of the state `name` of this layer.

        Args:
            name: the last part of its path.
            shape: for one member.
            init: as for `weight`.
            dtype: in which it is stored.

        Returns:
            An array of that shape, with any change that `set_state` has made in this call.
        """
        return self._array("state", name, shape, init, dtype)

    def set_state(self, name: str, value: ArrayLike) -> None:
        """Replaces the state `name`, which `state` must have declared.

        Args:
            name: as given to `state`.
            value: of the declared shape. It is cast to the declared dtype.
        """
        frame, path = self._context.frame, join(self.path, name)
        self._context.check_can("write state")
        if frame.read_only:
            raise RuntimeError(f"State is read-only {frame.read_only}, so {name!r} is too.")
        if (old := frame.state_like(path)) is None:
            raise KeyError(f"There is no state {path!r}. Declare it first, with scope.state.")
        new = jnp.asarray(value)
        would_truncate = is_inexact(new) and not jnp.issubdtype(old.dtype, np.inexact)
        if new.shape != old.shape or would_truncate:
            raise ValueError(
                f"The state {path!r} is {np.dtype(old.dtype)}{list(old.shape)}, so it cannot be "
                f"set to {describe(new)}. Declare it as it will be."
            )
        is_same = new.dtype == old.dtype and not new.weak_type
        frame.write(path, new if is_same else new.astype(old.dtype))

    def rng(self) -> jax.Array:
        """A fresh random key."""
        return self._context.draw()

    def run(self, layer: LayerSettings, x: PyTree = ()) -> PyTree:
        """Runs a sublayer on its packed input.

        Args:
            layer: one from this layer's fields, or one built inline.
            x: `()` for no input, the bare value for one, a tuple for more.

        Returns:
            Its output, packed likewise.
        """
        context = self._context_to_run(layer)
        path = context.paths.get(layer) if id(layer) in context.layer._child_ids else None
        if path is None:
            name = context.inline.name(layer, context.layer)
            path = context.paths.place(layer, join(self.path, name))
            if context.shapes is not None:
                oldest = min(held._serial for held in layer._family)
                context.shapes.oldest_inline = min(context.shapes.oldest_inline, oldest)
        return context.enter(layer, path, x)

    def run_member(
        self,
        layer: LayerSettings,
        x: PyTree,
        *,
        name: str,
        index: ArrayLike,
        members: Sequence[int],
        state_axes: Sequence[int] = (),
        mesh: Mesh | None = None,
    ) -> PyTree:
        """Runs one of several copies of `layer`, whose arrays are stacked on a first axis.

        Call it in a function from `nn.lift` that is given one row of each such array, and set
        `has_members` on the calling layer.

        Args:
            layer: what each of them runs.
            x: this member's packed input.
            name: the path of the stacked arrays, under this layer's own.
            index: this member's number, which may be traced. It gives the member its own draws.
            members: the numbers of all that are stacked there, in the order of the rows.
            state_axes: the sizes of any axes that state has before the member axis.
            mesh: over whose first axis `init` spreads the rows.

        Returns:
            This member's packed output.
        """
        context, path = self._context_to_run(layer), join(self.path, name)
        axis, shapes = (len(members),), context.shapes
        level = Level(
            {"weights": axis, "state": (*state_axes, *axis)}, self.path, context.paths, mesh
        )
        levels, indices = (*context.levels, level), (*context.indices, index)
        inside = dataclasses.replace(context, paths=Paths(), levels=levels, indices=indices)
        first = 0 if shapes is None else len(shapes.requests)
        y = inside.enter(layer, inside.paths.place(layer, path), x)
        if shapes is not None and shapes.members is not None and not context.levels:
            shapes.oldest_inline = -1  # so that an equal layer elsewhere is traced, and noted, too
            inputs, asked = jax.eval_shape(lambda: x), shapes.requests[first:]
            shapes.members.append(MemberTrace(self.path, path, layer, (*members,), inputs, asked))
        return y

    def run_shared(self, layer: LayerSettings, x: PyTree = ()) -> PyTree:
        """Runs a sublayer of which all members of `run_member` share one copy and its draws.

        Args:
            layer: whose arrays go under `shared` in the innermost layer of many members.
            x: its packed input.

        Returns:
            Its packed output.
        """
        context = self._context_to_run(layer)
        if not context.levels:
            return context.enter(layer, context.paths.place(layer, join(self.path, "layer")), x)
        level, levels, indices = context.levels[-1], context.levels[:-1], context.indices[:-1]
        inside = self.path[len(level.path) :].lstrip("/")
        path = level.outer_paths.place(layer, join(level.path, f"shared/{inside}"))
        if context.shapes is not None:
            context.shapes.oldest_inline = -1  # a tie to the outside, which an equal layer may lack
        outer = dataclasses.replace(
            context, paths=level.outer_paths, levels=levels, indices=indices
        )
        return outer.enter(layer, path, x)

    def _context_to_run(self, layer: object) -> Context:
        self._context.check_open()
        if not isinstance(layer, LayerSettings):
            raise TypeError(f"scope.run needs a layer, not {describe(layer)}. Wrap it in nn.Fn.")
        return self._context

    def _array(
        self,
        collection: Collection,
        name: str,
        shape: Sequence[int],
        init: Initializer,
        dtype: DTypeLike,
    ) -> jax.Array:
        context = self._context
        context.check_open()
        check_name("name", name)
        if not callable(init):
            raise TypeError(
                f"`init` of {name!r} must be a function (key, shape, dtype), such as "
                f"jax.nn.initializers.zeros, not {describe(init)}."
            )
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        stored = cast(np.dtype, jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True))
        stack, mesh = context.stack(collection), context.levels[0].mesh if context.levels else None
        request = Request(collection, join(self.path, name), sizes, stored, init, stack, mesh)
        if (array := context.grant(request)) is not None:
            return jnp.asarray(array)
        assert context.shapes is not None  # only shapes are ever declared
        return context.shapes.placeholder(sizes, stored)


def context_of(scope: Scope) -> Context:
    """The one way behind a scope, for the transforms in `core`."""
    if not isinstance(scope, Scope):
        raise TypeError(f"An nn transform takes the scope first, not a {type(scope).__name__}.")
    return scope._context
