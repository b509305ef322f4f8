"""Putting members together again from the blocks of a run."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from abreast.mapping import Members
from abreast.training.driver._arrays import with_keys
from abreast.training.driver._block import PADDING
from abreast.training.driver._cohort import Cohort
from abreast.training.driver._placement import aligned_empty, copied
from abreast.trees import PyTree, as_weak, kinds_of, to_host, with_arrays


def gathered_members(
    initial: Members, cohorts: Sequence[Cohort], is_current: np.ndarray, is_final: bool
) -> Members:
    """The members in arrays that no step will use up: as they are, or else at their best.

    With `is_final`, the blocks will take no further step, and so need no copy of their own.
    """
    arrays = []
    for kind in kinds_of(initial):
        own = [cohort for cohort in cohorts if cohort.members[0] in kind.members]
        roles, is_replaced = own[0].roles, any(cohort.has_new_frozen_arrays for cohort in own)
        frozen = roles.named("frozen") if is_replaced else []
        named = dict(zip(roles.names, kind.arrays, strict=True))
        for name in roles.named("weight", "state") + frozen:
            named[name] = _gathered(name, named[name], own, is_current, is_final)
        arrays.append(list(named.values()))
    return with_arrays(initial, arrays)


def _gathered(
    name: str, like: jax.Array, cohorts: Sequence[Cohort], is_current: np.ndarray, is_final: bool
) -> jax.Array:
    members = np.sort(np.concatenate([cohort.members for cohort in cohorts]))
    blocks, placement = [b for cohort in cohorts for b in cohort.blocks], cohorts[0].placement
    is_changing = name in blocks[0].state.arrays
    holders: list[dict[str, Any]] = [
        b.state.arrays if is_changing else b.constants.arrays for b in blocks
    ]
    first = holders[0][name]
    is_whole = np.array_equal(blocks[0].members, members) and is_current[members].all()
    if is_whole and not placement.spans_hosts:
        array = first if is_final else copied(first)
    else:
        whole = aligned_empty((len(members), *first.shape[1:]), first.dtype)
        del first
        for block, holder in zip(blocks, holders, strict=True):
            is_real = block.members != PADDING
            rows = np.searchsorted(members, block.members[is_real])
            whole[rows] = to_host(holder[name])[is_real]
            is_past = block.among(~is_current)
            if is_changing and is_past.any():
                whole[rows[is_past[is_real]]] = to_host(block.state.best[name])[is_past]
            elif is_final and placement.has_lanes and is_real.all() and (np.diff(rows) == 1).all():
                holder[name] = whole[rows[0] : rows[-1] + 1]  # frees the block's own
        array = placement.for_caller(whole)
    is_weak = not is_changing and jax.typeof(like).weak_type
    typed: jax.Array = as_weak(array) if is_weak else with_keys(array, like)
    return typed


def optimizer_state_of(cohort: Cohort, member: int) -> PyTree:
    block, row = cohort.locate(member)
    rows = {name: to_host(array)[row].copy() for name, array in block.state.optimizer.items()}
    leaves = with_keys(jax.device_put(rows), cohort.types[0].optimizer)
    return cohort.optimizer_tree.unflatten([leaves[name] for name in cohort.optimizer_names])
