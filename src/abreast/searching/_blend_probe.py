"""Telling whether a loaded blend computes what the saved one did, by its outputs for made-up data.

A file holds only arrays, so shapes alone cannot show another activation or another `predict`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import map as map_members
from abreast.programs import Staged, equations_under, type_of
from abreast.searching._form import made_up
from abreast.searching._predictor import Predictor, scratch_bytes
from abreast.trees import PyTree, is_inexact, to_host

_EXAMPLES, _MOST_VALUES = 8, 32
# A probe may take this much, and a few times the bytes of the members, whatever a file asks for.
_FREE_BYTES = 1 << 26
_NUDGE = 1e-6


class Probe(NamedTuple):
    """For each member, some of its outputs, and how far rounding elsewhere could move them."""

    values: list[list[float]]
    tolerances: list[float]


def probe_of(predictor: Predictor) -> Probe | None:
    """None if `predict` cannot run on made-up examples, as when it needs a class of the user's."""
    try:
        if (batch := _batch(predictor)) is None:
            return None
        values = _values(predictor, batch)
        nudged = jax.tree.map(lambda x: x + x * _NUDGE if is_inexact(x) else x, batch)
        moves = np.abs(_values(predictor, nudged) - values)
        rounding = max(_rounding(staged) for _, staged in predictor.traces(batch))
    except Exception:
        return None
    finite = np.ma.masked_invalid(values)
    scales = 10 * finite.ptp(1) + np.ma.abs(finite).max(1)
    tolerances = rounding * scales + 10 * np.ma.masked_invalid(moves).max(1)
    return Probe(values.tolist(), np.ma.filled(tolerances, 0).tolist())


def check_probe(path: object, predictor: Predictor, saved: Probe) -> None:
    advice = "Give the `make` and the `predict` that the search had."
    try:
        if (batch := _batch(predictor)) is None:
            return
        values = _values(predictor, batch)
    except Exception as error:
        raise ValueError(
            f"{path} holds a blend whose `predict` ran on a batch in the form of the search's "
            f"data, but with this `make` and `predict` that fails. {advice}"
        ) from error
    for member, (new, old, tolerance) in enumerate(zip(values, *saved, strict=True)):
        if len(new) != len(old) or not np.allclose(new, old, 0, tolerance, equal_nan=True):
            raise ValueError(
                f"With this `make` and `predict`, member {member} of {path} gives other outputs "
                f"than when it was saved, as it would with another activation. {advice}"
            )


def _batch(predictor: Predictor) -> PyTree | None:
    """None if its form is unknown, or if it would take too much memory."""
    if predictor.form is None:
        return None
    shapes = predictor.form.shapes(_EXAMPLES)
    inputs = sum(x.size * np.dtype(float).itemsize for x in jax.tree.leaves(shapes))
    scratch = max(scratch_bytes(staged, shapes) for _, staged in predictor.traces(shapes))
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(predictor.members))
    return made_up(shapes, _EXAMPLES) if inputs + scratch <= _FREE_BYTES + 4 * held else None


def _values(predictor: Predictor, batch: PyTree) -> np.ndarray:
    """A row for each member, of values that are spread over each of its outputs."""
    arrays = jax.device_put(batch)

    # An odd stride does not keep to one column of a table that has 2, 4 or 8.
    def some(member: PyTree) -> list[jax.Array]:
        outputs = [jnp.ravel(x) for x in jax.tree.leaves(predictor.of_member(member, arrays))]
        return [x[:: max(x.size // _MOST_VALUES, 1) | 1][:_MOST_VALUES] for x in outputs]

    # By default an accelerator multiplies with fewer digits than a CPU does.
    with jax.default_matmul_precision("highest"), jax.debug_nans(False):
        parts = [to_host(x) for x in map_members(some, predictor.members, chunk=1)]
    values = np.hstack([x.astype(complex) for x in parts])
    return np.asarray(values.real + values.imag)


def _rounding(staged: Staged) -> float:
    """The share of an output that the least precise floats in the program leave in doubt."""
    equations = (inner for eqn in staged.program.eqns for inner in equations_under(eqn))
    dtypes = {getattr(type_of(var), "dtype", bool) for eqn in equations for var in eqn.outvars}
    ones = (np.ones((), dtype) for dtype in dtypes if jnp.issubdtype(dtype, np.floating))
    return max([1e-4, *(2 * float(np.spacing(one)) for one in ones)])
