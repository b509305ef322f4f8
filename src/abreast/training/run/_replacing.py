"""Changing one member in the middle of a run. Only its rows move."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from abreast.training.run._trainer import Trainer
from abreast.training.state import ROW_OF, Constants, Named, State, stored_types
from abreast.training.trace import Group
from abreast.trees import (
    PyTree,
    check_shared_equal,
    describe,
    flatten,
    member_types,
    signature,
    to_host,
)


def replace_member(
    trainer: Trainer, index: int, member: PyTree, source: int | None, hyper: Mapping[str, ArrayLike]
) -> None:
    history, group = trainer.history, trainer.group_of("index", index)
    origin = group if source is None else trainer.group_of("source", source)
    is_alike = origin.roles is group.roles and origin.optimizer is group.optimizer
    rows = (to_host(x) for name, x in trainer.job.hyper.items() if name.startswith(ROW_OF))
    is_alike &= source is None or all(row[source] == row[index] for row in rows)
    if not is_alike or (member is not None and source is not None):
        raise ValueError(f"Replace member {index} by `member` or by a `source` of its own kind.")
    if source is not None and history.failed[source]:
        raise ValueError(
            f"`source` {source} has failed, so its optimizer state is gone. Pass "
            f"epoch.members[{source}] as `member` instead."
        )
    values, types = _checked_hyper(group, hyper), group.types[1].hyper
    arrays = None if member is None else _checked_arrays(group, index, member)
    whole = (name for name in values if not jnp.issubdtype(types[name].dtype, np.inexact))
    if fractions := [n for n in whole if (values[n].astype(types[n].dtype) != values[n]).any()]:
        trainer.widen(fractions)

    old_state, old = trainer.member_state(index)
    state, copied = (old_state, old) if source is None else trainer.member_state(source)
    values = {name: np.broadcast_to(x, types[name].shape) for name, x in values.items()}
    state = state._replace(best=old_state.best)
    constants = old._replace(arrays=copied.arrays, hyper=copied.hyper | values)
    if arrays is not None:
        constants = constants._replace(arrays=group.roles.pick(arrays, "frozen"))
        state = state._replace(arrays=group.roles.pick(arrays, "weight", "state"))
    # The step that fails spoils the optimizer's state.
    if arrays is not None or (source is None and history.failed[index]):
        state = state._replace(optimizer=_first_optimizer_state(trainer, index, state, constants))
    elif values:  # some optimizers, such as `inject_hyperparams`, copy settings into their state
        settings = constants._replace(hyper=copied.hyper), constants
        before, after = (_first_optimizer_state(trainer, index, state, each) for each in settings)
        kept = {n: x for n, x in state.optimizer.items() if not np.array_equal(x, before[n])}
        state = state._replace(optimizer=after | kept)
    _put(trainer, index, state, constants)

    history.failed[index] = history.stopped[index] = history.paused[index] = False
    history.waited[index] = 0
    if not all(np.array_equal(constants.hyper[name], x) for name, x in old.hyper.items()):
        history.note_hyper(index, {name: np.asarray(x) for name, x in old.hyper.items()})
    if member is not None or source not in (None, index):
        history.scored[index], history.is_best[index] = -1, True
        history.since[index] = history.epoch
        trainer.replaced |= {int(group.members[0])}


def _put(trainer: Trainer, index: int, state: State, constants: Constants) -> None:
    rows = jax.tree.map(lambda x: np.asarray(x)[None], (state, constants))
    trainer.store.put([(np.array([index]), rows)])


def _first_optimizer_state(
    trainer: Trainer, index: int, state: State, constants: Constants
) -> Named:
    """That which a member with those arrays would begin with."""
    number, group = trainer.store.home_of(index)
    if (init := trainer.packs[number].init()) is None:
        types = stored_types(group.types[0].optimizer)
        return dict(jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), types))
    _put(trainer, index, state, constants)
    block = next(each for each in trainer.store.blocks[number] if index in each.members)
    now = block.state
    block.state = now._replace(optimizer=init(now.arrays, block.constants))
    first: Named = trainer.member_state(index)[0].optimizer
    block.state = now
    return first


def _checked_hyper(group: Group, hyper: Mapping[str, ArrayLike]) -> dict[str, Any]:
    types = {n: t for n, t in group.types[1].hyper.items() if not n.startswith(ROW_OF)}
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


def _checked_arrays(group: Group, index: int, member: PyTree) -> list[Any]:
    kind, (structure, arrays) = group.roles.kind, flatten(member)
    expected = [signature(like)[:2] for like in member_types(kind)]
    if structure != kind.structure or [signature(x)[:2] for x in arrays] != expected:
        raise ValueError(
            f"`member` differs from member {index} in structure, shapes or dtypes; a fit cannot "
            "change a member's kind."
        )
    for i in np.flatnonzero(kind.shared):
        check_shared_equal(structure.paths[i], kind.arrays[i], arrays[i], "`member` and the rest")
    return [x if shared else to_host(x) for x, shared in zip(arrays, kind.shared, strict=True)]
