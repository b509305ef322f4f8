"""Many Haiku modules as one computation, inside `hk.transform`."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from abreast.interop import _haiku_hooks  # noqa: F401
from abreast.interop._haiku_ensemble import ensemble, stack_params, unstack_params
from abreast.interop._haiku_map import Next, map
from abreast.nn.core import shapes_only
from abreast.support import needs_extra
from abreast.trees import PyTree

with needs_extra("haiku", "abreast.interop.haiku"):
    import haiku as hk

__all__ = ["ensemble", "fast_eval_shape", "map", "stack_params", "unstack_params"]


def fast_eval_shape(fn: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """Gives the shapes of a Haiku function's result, without running any initializer.

    It leaves parameters, state and keys untouched.

    Args:
        fn: a function, which may use Haiku modules.
        *args: its arguments, as pytrees of arrays or `jax.ShapeDtypeStruct`s.
        **kwargs: its keyword arguments, likewise.

    Returns:
        What `fn` returns, with a `jax.ShapeDtypeStruct` for each array.
    """

    def zeros(next_creator: Next, shape: Sequence[int], dtype: DTypeLike, *_: object) -> PyTree:
        return next_creator(shape, dtype, jnp.zeros)

    shapes = []

    def find_shapes() -> None:
        with hk.custom_creator(zeros, params=True, state=True), shapes_only(True):
            shapes.append(hk.eval_shape(lambda a, k: fn(*a, **k), args, kwargs))

    try:
        hk.running_init()
    except ValueError:  # Haiku takes a creator only inside a transform
        hk.transform_with_state(find_shapes).init(None)
    else:
        find_shapes()
    return shapes[0]
