"""Where a layer's arrays come from: a `Frame` hands them out, and a `DeclaringFrame` notes them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import Mesh
from jax.typing import ArrayLike

Initializer = Callable[[jax.Array, tuple[int, ...], np.dtype], ArrayLike]
Arrays = dict[str, jax.Array]  # by path
Collection = Literal["weights", "state"]


class Request(NamedTuple):
    """A layer's wish for an array. `stack` gives the member axes that come before its shape."""

    collection: Collection
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype
    init: Initializer
    stack: tuple[int, ...]
    mesh: Mesh | None = None  # over which the first member axis is spread


Declarations = dict[tuple[Collection, str], Request]


@dataclasses.dataclass
class Frame:
    """The arrays as one level of JAX transforms sees them.

    Attributes:
        draws: how many keys have been drawn from `key`.
        read_only: why state cannot be written here, if it cannot.
        is_foreign: a raw JAX transform lies between this frame and the model's call.
    """

    weights: Mapping[str, jax.Array]
    state: Mapping[str, jax.Array]
    key: jax.Array | None
    draws: int = 0
    read_only: str | None = None
    is_foreign: bool = False
    written: Arrays = dataclasses.field(default_factory=dict)
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)

    @property
    def is_under_raw_transform(self) -> bool:
        return self.is_foreign or self.trace != get_opaque_trace_state()

    def holding(self, weights: Arrays, state: Arrays, key: jax.Array | None) -> Self:
        """A like frame of other arrays, for the transform that is running now."""
        trace = get_opaque_trace_state()
        return dataclasses.replace(
            self, weights=weights, state=state, key=key, written={}, trace=trace
        )

    def grant(self, request: Request, mapped_axes: int) -> jax.Array | None:
        """The array, whose first `mapped_axes` member axes the layers around have taken off."""
        array = self.weights.get(request.path)
        if request.collection == "state":
            array = self.written.get(request.path, self.state.get(request.path))
        if array is None:
            raise KeyError(
                f"{request.path!r} is not among the {request.collection}. Get them from init, and "
                "call the model that it returns."
            )
        _check_shape(request, array.shape, (*request.stack[mapped_axes:], *request.shape))
        return array

    def state_like(self, path: str) -> jax.Array | Request | None:
        return self.state.get(path)

    def write(self, path: str, value: jax.Array) -> None:
        self.written[path] = value

    def declarations(self, layer_path: str) -> Declarations:
        """At least the state of the layer at that path, which it may write without asking again."""
        return {
            ("state", path): Request("state", path, array.shape, array.dtype, lambda *_: 0, ())
            for path, array in self.state.items()
            if path.rpartition("/")[0] == layer_path
        }


@dataclasses.dataclass
class DeclaringFrame(Frame):
    """Has no arrays, and collects the requests for them. Frames made from it share `declared`."""

    declared: Declarations = dataclasses.field(default_factory=dict)

    def grant(self, request: Request, mapped_axes: int) -> None:
        first = self.declared.setdefault((request.collection, request.path), request)
        _check_shape(request, first.shape, request.shape)

    def state_like(self, path: str) -> Request | None:
        return self.declared.get(("state", path))

    def write(self, path: str, value: jax.Array) -> None:
        """Initial state comes from initializers alone."""

    def declarations(self, layer_path: str) -> Declarations:
        return dict(self.declared)


def _check_shape(request: Request, found: tuple[int, ...], needed: tuple[int, ...]) -> None:
    if found != needed:
        raise ValueError(
            f"{request.path!r} has shape {found}, but this input needs {needed}. A layer's "
            f"{request.collection} must suit every input that it is used on."
        )
