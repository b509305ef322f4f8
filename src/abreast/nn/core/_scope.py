"""`Scope`: everything that varies while a layer runs."""

import dataclasses
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from abreast.nn.core._paths import InlineNames, Paths, join
from abreast.nn.core._settings import Description, check_name
from abreast.trees import PyTree, describe, note_mode

Initializer = Callable[[jax.Array, tuple[int, ...], Any], Any]
Arrays = dict[str, Any]
Collection = Literal["weights", "state"]

# Draws count up from zero, so keys derived under these never meet one that a layer was handed.
_STEP_TAG, _MEMBER_TAG = np.uint32(2**32 - 1), np.uint32(2**32 - 2)


class Request(NamedTuple):
    """A layer's wish for an array. `stack` gives the member axes that come before its shape."""

    collection: Collection
    path: str
    shape: tuple[int, ...]
    dtype: Any
    init: Initializer
    stack: tuple[int, ...]
    mesh: Any = None  # over which the first member axis is spread


class MemberTrace(NamedTuple):
    """One kind of member, as the layer at the path `owner` ran it."""

    owner: str
    path: str
    layer: Description
    members: tuple[int, ...]
    inputs: PyTree
    requests: list[Request]


@dataclasses.dataclass
class Call:
    """What is common to one whole call of a model.

    Attributes:
        shapes_only: values do not matter, so draws and equal layers may be skipped.
        declared: while initializing, the requests so far; None when the arrays exist.
        requests: when only shapes matter, every request in order.
        traced: when only shapes matter, what each layer gave for each input.
        oldest_inline: the lowest serial among inline layers; -1 once a `Shared` has run.
        blank: a traced zero to make placeholders from, where constants are being folded.
        member_traces: where to note each kind of member, if one is to be taken out.
    """

    training: bool
    shapes_only: bool = False
    declared: dict[tuple[Collection, str], Request] | None = None
    requests: list[Request] = dataclasses.field(default_factory=list)
    traced: dict[Any, Any] = dataclasses.field(default_factory=dict)
    oldest_inline: float = math.inf
    blank: Any = None
    member_traces: list[MemberTrace] | None = None

    def placeholder(self, shape: Sequence[int], dtype: Any, weak: bool = False) -> Any:
        zeros = jnp.zeros_like(jax.ShapeDtypeStruct((), dtype, weak_type=weak))
        if self.blank is not None:
            zeros = jax.lax.select(self.blank, zeros, zeros)
        return jax.lax.broadcast(zeros, shape)


@dataclasses.dataclass
class Frame:
    """The arrays as one level of JAX transforms sees them.

    Attributes:
        read_only: why state cannot be written here, if it cannot.
        is_foreign: a raw JAX transform lies between this frame and the model's call.
    """

    weights: Mapping[str, Any]
    state: Mapping[str, Any]
    key: Any
    draws: int = 0
    read_only: str | None = None
    is_foreign: bool = False
    written: Arrays = dataclasses.field(default_factory=dict)
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)

    @property
    def is_under_raw_transform(self) -> bool:
        return self.is_foreign or self.trace != get_opaque_trace_state()


class Level(NamedTuple):
    """One enclosing layer of many members.

    Attributes:
        index: which member this is.
        axes: the member axes of weights and of state.
        path: the enclosing layer's.
        outer_paths: the paths outside it, where `Shared` layers live.
    """

    index: Any
    axes: Mapping[Collection, tuple[int, ...]]
    path: str
    outer_paths: Paths
    mesh: Any = None


@dataclasses.dataclass(eq=False, repr=False)
class Scope:
    """Hands a layer its weights, state and random keys, and runs its sublayers.

    A scope is valid only during the call that received it.
    """

    _call: Call
    _frame: Frame
    _layer: Description
    _path: str
    _paths: Paths
    _levels: tuple[Level, ...] = ()
    _inline: InlineNames = dataclasses.field(default_factory=InlineNames)
    _is_open: bool = True

    @property
    def training(self) -> bool:
        """Whether the model was called in training mode."""
        return self._call.training

    def _runs_in_training(self, layer: str) -> bool:
        """`training`, for a layer that would do nothing useful in a fit without it."""
        if not self._call.shapes_only:
            note_mode(layer, self.training)
        return self.training

    @property
    def initializing(self) -> bool:
        """Whether weights are being declared. Their values mean nothing then."""
        return self._call.declared is not None

    def weight(
        self, name: str, shape: Sequence[int], init: Initializer, dtype: Any = jnp.float32
    ) -> jax.Array:
        """The weight `name` of this layer. `init(key, shape, dtype)` makes it, after the trace."""
        return self._fetch("weights", name, shape, init, dtype)

    def state(
        self, name: str, shape: Sequence[int], init: Initializer, dtype: Any = jnp.float32
    ) -> jax.Array:
        """The current value of the state `name` of this layer."""
        return self._fetch("state", name, shape, init, dtype)

    def set_state(self, name: str, value: Any) -> None:
        """Replaces the state `name`, which `state` must have declared."""
        self._check_can("write state")
        if self._frame.read_only:
            raise RuntimeError(f"State is read-only {self._frame.read_only}, so {name!r} is too.")
        path, declared = join(self._path, name), self._call.declared
        old = self._frame.state.get(path) if declared is None else declared.get(("state", path))
        if old is None:
            raise KeyError(f"There is no state {path!r}. Declare it first, with scope.state.")
        value = jnp.asarray(value)
        would_truncate = jnp.issubdtype(value.dtype, np.inexact) > jnp.issubdtype(
            old.dtype, np.inexact
        )
        if value.shape != old.shape or would_truncate:
            raise ValueError(
                f"The state {path!r} is {np.dtype(old.dtype)}{list(old.shape)}, so it cannot be "
                f"set to {describe(value)}. Declare it as it will be."
            )
        if declared is None:
            is_same = value.dtype == old.dtype and not value.weak_type
            self._frame.written[path] = value if is_same else value.astype(old.dtype)

    def rng(self) -> jax.Array:
        """A fresh random key."""
        self._check_can_draw()
        frame = self._frame
        if self._call.shapes_only:
            return self._call.placeholder((), _key_dtype()) if frame.key is None else frame.key  # type: ignore[no-any-return]
        key, frame.draws = frame.key, frame.draws + 1
        for level in self._levels:
            key = jax.random.fold_in(jax.random.fold_in(key, _MEMBER_TAG), level.index)
        return jax.random.fold_in(key, frame.draws - 1)

    def run(self, layer: Any, x: PyTree = ()) -> PyTree:
        """Runs a sublayer on its packed input."""
        self._check_open()
        if not isinstance(layer, Description):
            raise TypeError(f"scope.run needs a layer, not {describe(layer)}. Wrap it in nn.Fn.")
        path = self._paths.get(layer) if id(layer) in self._layer._child_ids else None
        if path is None:
            name = self._inline.name(layer, self._layer)
            path = self._paths.place(layer, join(self._path, name))
            if self._call.shapes_only:
                oldest = min(held._serial for held in layer._family)
                self._call.oldest_inline = min(self._call.oldest_inline, oldest)
        return self._run_at(layer, path, x, self._paths, self._levels)

    def _run_at(
        self, layer: Any, path: str, x: PyTree, paths: Paths, levels: tuple[Level, ...]
    ) -> PyTree:
        scope = Scope(self._call, self._frame, layer, path, paths, levels)
        try:
            return layer._run(scope, x)
        finally:
            scope._is_open = False

    def _stack(self, collection: Collection) -> tuple[int, ...]:
        return tuple(size for level in self._levels for size in level.axes[collection])

    def _fetch(
        self, collection: Collection, name: str, shape: Any, init: Initializer, dtype: Any
    ) -> jax.Array:
        self._check_open()
        check_name("name", name)
        if not callable(init):
            raise TypeError(
                f"`init` of {name!r} must be a function (key, shape, dtype), such as "
                f"jax.nn.initializers.zeros, not {describe(init)}."
            )
        shape = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
        dtype = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
        path = join(self._path, name)
        stack, mesh = self._stack(collection), self._levels[0].mesh if self._levels else None
        array = self._grant(Request(collection, path, shape, dtype, init, stack, mesh))
        return jnp.asarray(self._call.placeholder(shape, dtype) if array is None else array)

    def _grant(self, request: Request) -> Any:
        """The requested array, or None after declaring it."""
        call, frame, (collection, path, shape, *_) = self._call, self._frame, request
        if call.shapes_only:
            call.requests.append(request)
        if call.declared is not None:
            found = call.declared.setdefault((collection, path), request).shape
            array = None
        else:
            array = frame.weights.get(path)
            if collection == "state":
                array = frame.written.get(path, frame.state.get(path))
            if array is None:
                raise KeyError(
                    f"{path!r} is not among the {collection}. Get them from init, and call the "
                    "model that it returns."
                )
            shape = (*request.stack[len(self._stack(collection)) :], *shape)
            found = array.shape
        if found != shape:
            raise ValueError(
                f"{path!r} has shape {found}, but this input needs {shape}. A layer's "
                f"{collection} must suit every input that it is used on."
            )
        return array

    def _step_key(self, key: Any, step: Any) -> Any:
        if key is None or self._call.shapes_only:
            return key
        return jax.random.fold_in(jax.random.fold_in(key, _STEP_TAG), step)

    def _check_can_draw(self) -> None:
        self._check_can("draw a key")
        if self._frame.key is None and not self.initializing:
            raise ValueError("This layer draws random numbers, but no key was given. Pass `rng`.")

    def _check_can(self, action: str) -> None:
        self._check_open()
        if self._frame.is_under_raw_transform:
            raise RuntimeError(
                f"A layer cannot {action} under a raw JAX transform, which would lose or repeat "
                "it. Use its namesake (nn.scan, nn.cond, nn.switch, nn.fori_loop, nn.while_loop, "
                "nn.vmap, nn.jit, nn.remat, nn.grad), and the scope that it hands your function."
            )

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError(
                f"The scope of {self._path or 'the root'!r} was used after its call had ended. "
                "Use the scope that `forward` or an nn transform (nn.scan, nn.jit...) hands you."
            )


def _key_dtype() -> Any:
    return jax.eval_shape(jax.random.key, 0).dtype
