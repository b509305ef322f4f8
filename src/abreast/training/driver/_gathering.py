"""Putting members together again from the blocks of a run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from abreast.mapping import Members
from abreast.training.driver._arrays import stored_types, with_keys
from abreast.training.driver._block import Block
from abreast.training.driver._pack import Pack
from abreast.training.driver._placement import Placement, aligned_empty, copied
from abreast.training.driver._roles import whole_type
from abreast.trees import as_weak, kinds_of, to_host, with_arrays


def gathered_members(
    initial: Members, packs: Sequence[Pack], is_current: np.ndarray, is_final: bool
) -> Members:
    """The members in arrays that no step will use up: as they are, or else at their best.

    With `is_final`, the blocks will take no further step, and so need no copy of their own.
    """
    arrays = []
    for kind in kinds_of(initial):
        is_of_kind = np.isin(np.arange(len(initial)), kind.members)
        holding = [pack for pack in packs if is_of_kind[pack.members].any()]
        own = [c for pack in holding for c in pack.cohorts if is_of_kind[c.members[0]]]
        blocks = [
            p.for_evaluation(b) for p in holding for b in p.blocks if b.among(is_of_kind).any()
        ]
        rows = _Rows(is_of_kind, blocks, packs[0].placement)
        named = dict(zip(own[0].roles.names, kind.arrays, strict=True))
        # In one order, and so not as a set, since hosts gather each array together.
        for name in dict.fromkeys(name for cohort in own for name in cohort.changed_names):
            named[name] = _gathered(name, named[name], rows, is_current, is_final)
        arrays.append(list(named.values()))
    return with_arrays(initial, arrays)


class _Rows(NamedTuple):
    """Where the members of a kind are."""

    mask: np.ndarray
    blocks: Sequence[Block]
    placement: Placement


def _gathered(
    name: str, like: jax.Array, found: _Rows, is_current: np.ndarray, is_final: bool
) -> jax.Array:
    (is_of_kind, blocks, placement), members = found, np.flatnonzero(found.mask)
    shape = stored_types(whole_type(like)).shape
    corner = slice(None), *map(slice, shape[1:])
    # One loss may change an array that another leaves frozen.
    holders: list[dict[str, Any]] = [
        b.state.arrays if name in b.state.arrays else b.constants.arrays for b in blocks
    ]
    is_changing = any(name in block.state.arrays for block in blocks)
    first = holders[0][name]
    is_whole = np.array_equal(blocks[0].members, members) and is_current[members].all()
    if is_whole and first.shape == shape and not placement.spans_hosts:
        array = first if is_final else copied(first)
    else:
        whole = aligned_empty(shape, first.dtype)
        del first
        for block, holder in zip(blocks, holders, strict=True):
            is_real = block.among(is_of_kind)
            rows = np.searchsorted(members, block.members[is_real])
            whole[rows] = to_host(holder[name])[corner][is_real]
            is_past = block.among(is_of_kind & ~is_current)
            if name in block.state.arrays and is_past.any():
                whole[rows[is_past[is_real]]] = to_host(block.state.best[name])[corner][is_past]
                continue
            is_stretch = is_real.all() and (np.diff(rows) == 1).all()
            if (
                is_final
                and placement.has_lanes
                and is_stretch
                and holder[name].shape[1:] == shape[1:]
            ):
                holder[name] = whole[rows[0] : rows[-1] + 1]  # frees the block's own
        array = placement.for_caller(whole)
    is_weak = not is_changing and jax.typeof(like).weak_type
    typed: jax.Array = as_weak(array) if is_weak else with_keys(array, like)
    return typed
