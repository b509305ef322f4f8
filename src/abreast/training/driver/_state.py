"""What the driver keeps on the devices for each member, and the shape of a step.

Arrays are stored flat and by name, with keys as their raw data, so that the host can cut, join and
save them without compiling anything.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.trees import PyTree, is_key

Array = PyTree  # traced, on a device or on the host; or only its shape and dtype
Named = dict[str, Array]
_LONGEST_NAME = 120  # a name is also a folder's, in a checkpoint


class State(NamedTuple):
    """What a step changes.

    Attributes:
        arrays: those of the member's own arrays that change.
        optimizer: the leaves of its optimizer's state.
        best: `arrays` at the best score so far; empty unless the best is kept.
        is_frozen: a step must leave such a member as it is, and sets this when one fails.
    """

    arrays: Named
    optimizer: Named
    best: Named
    is_frozen: Array


class Constants(NamedTuple):
    """What belongs to one member, and no step changes."""

    arrays: Named
    key: jax.Array
    hyper: Named
    rows: jax.Array | None = None
    validation_rows: jax.Array | None = None


class Common(NamedTuple):
    """What all members get in one call. `position` says which steps to take."""

    shared: Named
    data: PyTree
    position: np.ndarray | jax.Array


# Both are written for one member. A step also gives the mean of each number that it reports.
Step = Callable[[State, Constants, Common], tuple[State, list[jax.Array]]]
Measure = Callable[[State, Constants, Common], PyTree]


def array_names(paths: Iterable[str]) -> tuple[str, ...]:
    """A plain and distinct name for each path, such as `layers.0.bias`."""
    names: dict[str, str] = {}
    for path in paths:
        name = ".".join(re.findall(r"\w+", path, re.ASCII))[-_LONGEST_NAME:] or "value"
        if name.lower() in names:
            name = f"{name}-{len(names)}"
        names[name.lower()] = name
    return tuple(names.values())


def named_leaves(tree: PyTree) -> tuple[tuple[str, ...], jax.tree_util.PyTreeDef]:
    """A name for each leaf, in order, and the structure."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    return array_names(jax.tree_util.keystr(path) for path, _ in pairs), structure


def stored(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, tree)


def stored_types(types: PyTree) -> PyTree:
    return jax.tree.map(lambda t: jax.eval_shape(jax.random.key_data, t) if is_key(t) else t, types)


def with_keys(tree: PyTree, types: PyTree) -> PyTree:
    """The reverse of `stored`."""

    def wrapped(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.random.wrap_key_data(array, dtype=like.dtype) if is_key(like) else array

    return jax.tree.map(wrapped, tree, types)


def select(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jax.lax.select(condition, a, b), if_true, if_false)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    def cast(new: jax.Array, old: jax.Array) -> jax.Array:
        is_same = jax.typeof(new).dtype == old.dtype and not jax.typeof(new).weak_type
        return new if is_same else jax.lax.convert_element_type(new, old.dtype)

    return jax.tree.map(cast, tree, like)


def as_reported(value: jax.typing.ArrayLike) -> jax.Array:
    """In the widest float there is."""
    return jnp.asarray(value).astype(jnp.result_type(float))


def mean_over_steps(
    step: Callable[[PyTree, jax.Array], tuple[PyTree, jax.Array]],
    state: PyTree,
    start: int | jax.Array,
    stop: int | jax.Array,
    shape: tuple[int, ...] = (),
) -> tuple[PyTree, jax.Array]:
    """The state after `step(state, index)` for each index, and the mean of what it reports."""
    count = as_reported(stop - start)

    def body(index: jax.Array, carry: PyTree) -> PyTree:
        state, total, lost = carry
        state, value = step(state, jnp.asarray(index).astype(np.uint32))
        # Kahan's sum, since a plain one drifts over many steps.
        term = value / count - lost
        grown = total + term
        return state, grown, jnp.where(jnp.isfinite(grown), (grown - total) - term, 0)

    zero = as_reported(np.zeros(shape, np.float32))
    state, mean, _ = jax.lax.fori_loop(start, stop, body, (state, zero, zero))
    return state, mean


def under_flags(
    step: Step, state: State, constants: Constants, flags: jax.Array, common: Common
) -> tuple[State, jax.Array]:
    """A step as the driver calls it. The report ends with whether the member has failed.

    The flags say whether the member takes part, and whether its arrays are its best so far. They
    are inputs, so that a change of either compiles nothing.
    """
    is_active, is_best = flags
    best = select(is_best, state.arrays, state.best) if state.best else {}
    given = State(state.arrays, state.optimizer, {}, state.is_frozen | ~is_active)
    new, values = step(given, constants, common)
    has_failed = jnp.where(is_active, new.is_frozen, state.is_frozen)
    report = jnp.stack([as_reported(value) for value in (*values, has_failed)])
    return State(new.arrays, new.optimizer, best, has_failed), report
