"""Haiku layers inside the maps of `abreast` itself. Loaded once Haiku has been imported."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

import jax
from jax.extend.core import set_current_trace, take_current_trace
from jax.typing import DTypeLike

from abreast.support import needs_extra
from abreast.trees import (
    AROUND_TRACES,
    NAMES_LAYERS_IN_TURN,
    STATE_WATCHERS,
    NodeRules,
    register_node,
)

with needs_extra("haiku", "abreast.interop.haiku"):
    import haiku as hk

# Gives the latest key of the transform for which an enclosing map already creates parameters.
_served: contextvars.ContextVar[Callable[[], object]] = contextvars.ContextVar(
    "served", default=lambda: None
)


def _is_in_a_transform() -> bool:
    try:
        hk.running_init()
    except ValueError:
        return False
    return True


def _is_at_init() -> bool:
    return _is_in_a_transform() and bool(hk.running_init())


def _key_at_init() -> jax.Array | None:
    """Tells the innermost transform from one around it, and moves on at each draw."""
    sequence = hk.maybe_get_rng_sequence_state() if _is_at_init() else None
    return None if sequence is None else sequence[0]


@contextlib.contextmanager
def _creating_outside() -> Iterator[None]:
    """A layer makes its parameters outside the map's trace, so all members share them."""
    key = _key_at_init()
    if key is None or _served.get()() is key:
        yield
        return
    with take_current_trace() as outside:
        pass

    def create(
        next_creator: Callable[..., jax.Array],
        shape: Sequence[int],
        dtype: DTypeLike,
        initializer: hk.initializers.Initializer,
        context: hk.GetterContext,
    ) -> jax.Array:
        nonlocal key
        if _key_at_init() is not key:  # a transform inside the map keeps its own parameters
            return next_creator(shape, dtype, initializer)
        with set_current_trace(outside):
            created = next_creator(shape, dtype, initializer)
        key = _key_at_init()
        return created

    token = _served.set(lambda: key)
    try:
        with hk.custom_creator(create, params=True, state=True):
            yield
    finally:
        _served.reset(token)


def _watching_state(found: dict[str, str | None]) -> contextlib.AbstractContextManager[object]:
    """Notes what `hk.get_state` reads, since Haiku's state looks just like its parameters."""

    def note(
        getter: Callable[[jax.Array], jax.Array], value: jax.Array, at: hk.GetterContext
    ) -> jax.Array:
        found[f"[{at.module_name!r}][{at.name!r}]"] = None
        return getter(value)

    # A getter must be made inside a transform, but holds for all transforms until it is closed.
    made = []
    hk.transform(lambda: made.append(hk.custom_getter(note, params=False, state=True))).init(None)
    return made[0]


def _refusal() -> str | None:
    if not _is_at_init():  # the parameters are there already, and can be read
        return None
    return (
        "a Haiku module, which holds no parameters itself. Use `map` or `ensemble` from "
        "abreast.interop.haiku."
    )


NAMES_LAYERS_IN_TURN.append(_is_in_a_transform)
STATE_WATCHERS.append(_watching_state)
AROUND_TRACES.append(_creating_outside)
register_node(hk.Module, NodeRules(is_module=False, refusal=_refusal))
