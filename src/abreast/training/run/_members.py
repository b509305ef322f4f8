"""From the store's arrays back to `Members`."""

import collections
from collections.abc import Sequence

import jax
import numpy as np

from abreast.mapping import Members
from abreast.training.run._trainer import Trainer
from abreast.training.state import (
    Constants,
    Named,
    State,
    joined,
    stored,
    taken,
    with_keys,
    with_rows,
)
from abreast.training.trace import Group
from abreast.trees import Kind, PyTree, as_weak, kinds_of, with_arrays


def members_of(trainer: Trainer, is_final: bool = False) -> Members:
    """A copy of the members as they are now; or at the end, each at its best if that is kept."""
    job, store, history = trainer.job, trainer.store, trainer.history
    is_past, is_left = trainer.is_past_best & is_final, trainer.mask("", None)
    parts: list[tuple[np.ndarray, Named]] = []
    for number, pack in enumerate(store.packs if is_final else ()):
        is_plain = not (is_past[pack.members].any() or pack.groups[0].averages)
        if is_plain and (arrays := store.join_in_place(number)) is not None:
            parts.append((pack.members, arrays))
            is_left[pack.members] = False

    def for_evaluation(group: Group, state: State, constants: Constants) -> State:
        names = [name for pair in group.averages.values() for name in pair]
        return State(state.arrays, {name: state.optimizer[name] for name in names}, {})

    for members, state in store.take(is_left & ~is_past, for_evaluation):
        averages = trainer.group_of("", members[0]).averages
        parts.append((members, state.for_evaluation(averages, history.failed[members])))
    parts += store.take(is_past, lambda group, state, constants: state.best)
    replaced = [i for g in job.groups if g.members[0] in trainer.replaced for i in g.members]
    is_new = trainer.mask("", replaced)
    parts += store.take(is_new, lambda group, state, constants: constants.arrays)

    kinds = kinds_of(job.members)
    numbers = {member: number for number, kind in enumerate(kinds) for member in kind.members}
    by_kind = collections.defaultdict(list)
    for members, arrays in parts:
        by_kind[numbers[members[0]]].append((members, arrays))
    new = [_with_parts(trainer, kind, by_kind[number]) for number, kind in enumerate(kinds)]
    return with_arrays(job.members, new)


def _with_parts(
    trainer: Trainer, kind: Kind, parts: Sequence[tuple[np.ndarray, Named]]
) -> list[jax.Array]:
    """The arrays of a kind, with the rows that those parts have in place of the first ones."""
    placement, roles = trainer.job.placement, trainer.group_of("", kind.members[0]).roles
    arrays = dict(zip(roles.names, kind.arrays, strict=True))

    def in_order(pieces: list[PyTree], rows: PyTree, first: PyTree) -> PyTree:
        whole = pieces[0] if len(pieces) == 1 else joined(*pieces)
        return taken(whole, rows) if first is None else with_rows(first, rows, whole)

    for name, like in arrays.items():  # in one order, since hosts gather each array together
        if not (own := [(members, part[name]) for members, part in parts if name in part]):
            continue
        rows = np.searchsorted(kind.members, np.concatenate([members for members, _ in own]))
        pieces, is_whole = [piece for _, piece in own], len(rows) == len(kind.members)
        # One loss may change an array that another leaves frozen.
        given = (np.argsort(rows), None) if is_whole else (rows, stored(like))
        is_ready = is_whole and len(own) == 1
        array = pieces[0] if is_ready else placement.compute(in_order, pieces, *given)
        array = placement.for_caller(array)
        is_weak = jax.typeof(like).weak_type and name in roles.named("frozen")
        arrays[name] = as_weak(array) if is_weak else with_keys(array, like)
    return list(arrays.values())
