"""Changing one member in the middle of a run. It happens on the host, so nothing compiles."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from abreast.training.driver._cohort import Cohort
from abreast.training.driver._driver import Driver
from abreast.training.driver._roles import member_types
from abreast.training.driver._seat import Seat
from abreast.training.driver._state import Constants, State
from abreast.trees import PyTree, check_shared_equal, describe, flatten, signature, to_host


def replace_member(
    driver: Driver, index: int, member: PyTree, source: int | None, hyper: Mapping[str, ArrayLike]
) -> None:
    ledger, seat = driver.ledger, driver.seat_of("index", index)
    cohort, origin = seat.cohort, seat if source is None else driver.seat_of("source", source)
    is_alike = origin.cohort.roles is cohort.roles and origin.cohort.start == cohort.start
    if not is_alike or (member is not None and source is not None):
        raise ValueError(f"Replace member {index} by `member` or by a `source` of its own kind.")
    if source is not None and ledger.failed[source]:
        raise ValueError(
            f"`source` {source} has failed, so its optimizer state is gone. Pass "
            f"epoch.members[{source}] as `member` instead."
        )
    values = _checked_hyper(cohort, hyper)
    arrays = None if member is None else _checked_arrays(cohort, index, member)
    _make_room(driver, values)

    old_state, old_constants = seat.read()
    state, copied = origin.read()
    constants = old_constants._replace(arrays=copied.arrays, hyper=copied.hyper | values)
    if arrays is not None:
        constants = constants._replace(arrays=cohort.roles.pick(arrays, "frozen"))
        state = seat.first_state(cohort.roles.pick(arrays, "weight", "state"), constants)
    elif source is None and ledger.failed[index]:  # the step that failed spoiled its optimizer
        state = seat.first_state(state.arrays, constants)
    elif values:
        state = _with_new_settings(seat, state, constants._replace(hyper=copied.hyper), constants)
    seat.write(state._replace(best=old_state.best, is_halted=np.False_), constants)

    ledger.failed[index] = ledger.stopped[index] = ledger.paused[index] = False
    ledger.waited[index] = 0
    if not all(np.array_equal(constants.hyper[n], old) for n, old in old_constants.hyper.items()):
        ledger.note_hyper(index, {name: to_host(x) for name, x in old_constants.hyper.items()})
    if member is not None or source not in (None, index):
        ledger.scored[index], ledger.is_best[index] = -1, True
        ledger.since[index] = ledger.epoch
        cohort.has_new_frozen_arrays = True


def _checked_hyper(cohort: Cohort, hyper: Mapping[str, ArrayLike]) -> dict[str, Any]:
    types = cohort.types[1].hyper
    if unknown := set(hyper) - set(types):
        raise ValueError(f"`hyper` has {sorted(unknown)}, but the fit has {list(types)}.")
    values = {name: np.asarray(value) for name, value in hyper.items()}
    for name, value in values.items():
        is_number = jnp.issubdtype(value.dtype, np.number) or value.dtype == bool
        if not is_number or value.size not in (1, types[name].size):
            raise ValueError(
                f"hyper[{name!r}] is {describe(value)}, but a member's is {describe(types[name])}."
            )
    return values


def _checked_arrays(cohort: Cohort, index: int, member: PyTree) -> list[Any]:
    kind, (structure, arrays) = cohort.roles.kind, flatten(member)
    expected = [signature(like)[:2] for like in member_types(kind)]
    if structure != kind.structure or [signature(x)[:2] for x in arrays] != expected:
        raise ValueError(
            f"`member` differs from member {index} in structure, shapes or dtypes; a fit cannot "
            "change a member's kind."
        )
    for i in np.flatnonzero(kind.shared):
        check_shared_equal(structure.paths[i], kind.arrays[i], arrays[i], "`member` and the rest")
    return [x if shared else to_host(x) for x, shared in zip(arrays, kind.shared, strict=True)]


def _make_room(driver: Driver, values: Mapping[str, np.ndarray]) -> None:
    """Turns hyperparameters that were whole numbers into floats, if a new value is a fraction."""
    for name, value in values.items():
        dtype = driver.cohorts[0].types[1].hyper[name].dtype
        if not jnp.issubdtype(dtype, np.inexact) and (value.astype(dtype) != value).any():
            wholes = driver.wholes()
            for whole in wholes:
                hyper = whole.constants.hyper
                hyper[name] = hyper[name].astype(jnp.result_type(float))
            driver.load(wholes)


def _with_new_settings(seat: Seat, state: State, old: Constants, new: Constants) -> State:
    """Some optimizers, as `inject_hyperparams` does, copy their settings into their state."""
    before, after = (seat.first_state(state.arrays, each).optimizer for each in (old, new))
    optimizer = {
        name: after[name] if np.array_equal(leaf, before[name]) else leaf
        for name, leaf in state.optimizer.items()
    }
    return state._replace(optimizer=optimizer)
