"""From a trainer to the plain arrays of a save, and back."""

import collections
import copy
import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np

from abreast.training.checkpoint.formats import Arrays, Save
from abreast.training.pack import PADDING
from abreast.training.run import History, Trainer
from abreast.training.state import MASTER, Constants, Named, State, array_names
from abreast.trees import is_inexact

_FIELDS = [field.name for field in dataclasses.fields(History) if field.name != "values"]


def snapshot(trainer: Trainer, progress: Mapping[str, object]) -> Save:
    """The run, in arrays that no later step changes."""
    history, job, store = trainer.history, trainer.job, trainer.store
    fields = {name: copy.deepcopy(getattr(history, name)) for name in _FIELDS}
    fields |= {"epoch": np.array(history.epoch), "batch": np.array(history.batch)}
    fields["ends"] = fields["ends"][: history.epoch]
    names = zip(array_names(history.values), history.values.values(), strict=True)
    rows = {name: values[: history.epoch].copy() for name, values in names}

    def named(first: int, members: np.ndarray, state: State, constants: Constants) -> Arrays:
        constants = constants if first in trainer.replaced else constants._replace(arrays={})
        return named_arrays(state, constants) | {"is_frozen": history.failed[members]}

    blocks = collections.defaultdict(list)  # by the first member of their group
    if job.placement.spans_hosts and len(store.packs) == len(job.groups):  # each writes its rows
        for pack, own in zip(store.packs, store.blocks, strict=True):
            for block in own:
                arrays = named(pack.members[0], block.members, block.state, block.constants)
                blocks[pack.members[0]].append((block.members, job.placement.copied_rows(arrays)))
    else:
        for members, tree in store.take(trainer.mask("", None)):
            arrays = named(members[0], members, *job.placement.read(tree))
            blocks[members[0]].append((members, arrays))
    return Save(fields, rows, [blocks[group.members[0]] for group in job.groups], progress)


def restore(save: Save, trainer: Trainer) -> None:
    _restore_history(save, trainer.history)
    saved = dict(map(_joined, save.groups))
    has_frozen = (i for i, named in saved.items() if any(n.startswith("frozen.") for n in named))
    trainer.replaced = frozenset(has_frozen)
    hyper = trainer.job.hyper
    before = {n: saved[0].get(key, hyper[n]) for n, key in saved_names("hyper", hyper).items()}
    if widened := [name for name in hyper if is_inexact(before[name]) > is_inexact(hyper[name])]:
        trainer.widen(widened)  # a callback had made fractions of them

    parts = trainer.store.take(trainer.mask("", None))
    for members, (state, constants) in parts:
        named = saved[members[0]]
        for part, arrays in _parts(state, constants).items():
            for name, key in saved_names(part, arrays).items():
                if name.startswith(MASTER) and key not in named:  # release 0.2 kept no such copy
                    key = f"member.{name.removeprefix(MASTER)}"
                arrays[name] = named.get(key, arrays[name]).astype(arrays[name].dtype)
    trainer.store.put(parts)
    trainer.regroup(0)


def _restore_history(save: Save, history: History) -> None:
    for name in save.fields.keys() & _FIELDS:
        value = save.fields[name]
        setattr(history, name, int(value) if name in ("epoch", "batch") else value.copy())
    for plain, name in zip(array_names(history.values), list(history.values), strict=True):
        history.values[name] = save.history.get(plain, history.values[name])
    if "lengths" not in save.fields:
        history.count_lengths()


def _joined(blocks: Sequence[tuple[np.ndarray, Arrays]]) -> tuple[int, Arrays]:
    """The first member of a group, and its arrays with the rows in the order of its members."""
    members = np.concatenate([members for members, _ in blocks])
    rows = np.argsort(members)[np.count_nonzero(members == PADDING) :]
    trees = (named for _, named in blocks)
    return int(members[rows[0]]), jax.tree.map(lambda *xs: np.concatenate(xs)[rows], *trees)


def named_arrays(state: State, constants: Constants) -> Arrays:
    """All that a step or a callback may change, by its name in a save."""
    return {
        key: arrays[name]
        for part, arrays in _parts(state, constants).items()
        for name, key in saved_names(part, arrays).items()
    }


def saved_names(part: str, arrays: Iterable[str]) -> dict[str, str]:
    names = sorted(arrays)
    plain = array_names(names) if part == "hyper" else names  # the rest are plain already
    return {name: f"{part}.{each}" for name, each in zip(names, plain, strict=True)}


def _parts(state: State, constants: Constants) -> dict[str, Named]:
    return {
        "member": state.arrays,
        "optimizer": state.optimizer,
        "best": state.best,
        "frozen": constants.arrays,
        "hyper": constants.hyper,
    }
