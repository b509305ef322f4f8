"""Warnings for fits that would run, but very likely not do what was meant."""

import collections
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey

from abreast.support import format_bytes, warn
from abreast.training.driver import Named, Roles
from abreast.training.learning._metrics import Metric, Predictions, score
from abreast.training.learning._update import Update, offers
from abreast.trees import PathPredicate, is_inexact, take_row

_WORTH_SHARING = 256 << 20


def warn_of_broadcasting(name: str, metric: Metric, given: Predictions, value: float) -> None:
    """NumPy would compare every output of shape (n, 1) with every target of shape (n,)."""
    shapes = {np.shape(array)[1:] for array in jax.tree.leaves(given.data)}
    is_column = isinstance(given.outputs, np.ndarray) and given.outputs.shape[1:] == (1,)
    if not is_column or () not in shapes or (1,) in shapes:
        return
    try:
        flat = score(name, metric, given._replace(outputs=given.outputs[:, 0]), "a trial")
    except Exception:  # so it was written for a column
        return
    if not np.isclose(flat, value, rtol=1e-4, equal_nan=True):
        warn(
            f"`predict` gives shape {given.outputs.shape}, and metrics[{name!r}] gives another "
            "value without that last axis, so it likely broadcasts against the targets. Return "
            "`outputs[:, 0]`, and look for the same in `loss`."
        )


def warn_of_roles(roles: Roles, trainable: PathPredicate | None) -> None:
    kind, structure = roles.kind, roles.kind.structure
    if trainable is None:
        if path := _other_linen_collection(roles):
            warn(
                f"{path} will train, although it is in a collection beside 'params'. Say what "
                """should with `trainable`, such as `lambda path: "'params'" in path`."""
            )
        return
    for i, path in enumerate(structure.paths):
        is_weight = is_inexact(kind.arrays[i]) and not structure.is_state[i]
        if kind.shared[i] and is_weight and trainable(path):
            warn(
                f"`trainable` selects {path}, but it is shared, and shared weights never train in "
                "a fit. Leave it out of `trainable`, or give each member its own."
            )
            return


def warn_of_copies(all_roles: Sequence[Roles]) -> None:
    """Of a backbone that `trainable` has frozen, but that is not shared."""
    by_path: dict[str, list[jax.Array]] = collections.defaultdict(list)
    for roles in all_roles:
        pairs = list(zip(roles.kind.structure.paths, roles.kind.arrays, strict=True))
        for path, array in roles.pick(pairs, "frozen").values():
            by_path[path].append(array)
    sizes = {path: sum(array.nbytes for array in arrays) for path, arrays in by_path.items()}
    if sum(sizes.values()) < _WORTH_SHARING:
        return
    largest = max(sizes, key=sizes.__getitem__)
    arrays = by_path[largest]
    if sum(map(len, arrays)) > 1 and jnp.array_equal(arrays[0][0], arrays[-1][-1]):
        warn(
            f"The members hold {format_bytes(sum(sizes.values()))} that never trains, and have "
            f"equal copies of {largest}. Store such weights once, with `shared=` on `Members` or "
            "`search`."
        )


def warn_of_complex_ascent(update: Update, hyper: Named) -> None:
    """JAX's gradient for a complex weight is the conjugate of the way up."""
    roles, objective = update.roles, update.objective
    stacked = roles.pick(roles.kind.arrays, "weight")
    paths = roles.pick(roles.kind.structure.paths, "weight")
    names = [name for name, array in stacked.items() if jnp.iscomplexobj(array)]
    if not names:
        return
    zeros = {name: jnp.zeros(array.shape[1:], array.dtype) for name, array in stacked.items()}
    weights = objective.weights(zeros)
    gradient = objective.weights({n: x + 1j if n in names else x for n, x in zeros.items()})
    own = {name: take_row(values, 0) for name, values in hyper.items()}
    state, extra = update.start(zeros, own), offers(jnp.ones(()), gradient, lambda _: jnp.ones(()))
    for _ in range(2):  # a schedule may begin at zero
        updates, state = update.optimizer.update(gradient, state, weights, own, extra)
    if any(change.imag.sum() < 0 for change in jax.tree.leaves(updates)):
        warn(
            f"{paths[names[0]]} is complex, and `optimizer` does not conjugate its gradient, so "
            "the loss may climb. Begin its optax.chain with "
            "`optax.stateless(lambda grads, _: jax.tree.map(jnp.conj, grads))`."
        )


def _other_linen_collection(roles: Roles) -> str | None:
    """The path of a weight in a dict that stands beside 'params'."""
    if "flax.linen" not in sys.modules:
        return None
    structure, params = roles.kind.structure, DictKey("params")
    paths = [structure.key_paths[slot] for slot in structure.slots]
    holders = {path[: path.index(params)] for path in paths if params in path[:-1]}
    for path, text, role in zip(paths, structure.paths, roles.each, strict=True):
        for holder in holders if role == "weight" and params not in path else ():
            inside = path[len(holder) :]
            if path[: len(holder)] == holder and len(inside) > 1 and type(inside[1]) is DictKey:
                return text
    return None
