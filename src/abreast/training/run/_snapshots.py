"""Copies of the members and their held-out outputs from earlier epochs, for a blend to pick from.

They are held as bytes in the history, so that a checkpoint saves them as two arrays each.
"""

from collections.abc import Sequence

import jax
import numpy as np

from abreast.mapping import Members
from abreast.training.run._cross_fitting import views_of
from abreast.training.run._evaluation import Predictions
from abreast.training.run._members import members_of
from abreast.training.run._scores import current_predictions
from abreast.training.run._trainer import Trainer
from abreast.trees import as_weak, from_host, is_key, kinds_of, to_host, with_arrays

# By the number of epochs done: all members then, and the predictions of each.
Snapshots = dict[int, tuple[Members, list[Predictions]]]
_MEMBERS, _OUTPUTS = "snapshot_members_{}", "snapshot_outputs_{}"


def keep_snapshot(trainer: Trainer) -> None:
    outputs = jax.tree.leaves([each.outputs for each in current_predictions(trainer)])
    for name, arrays in (_MEMBERS, _own_arrays(members_of(trainer))), (_OUTPUTS, outputs):
        content = np.frombuffer(b"".join(x.tobytes() for x in arrays), np.uint8)
        trainer.history.kept[name.format(trainer.history.epoch)] = content


def snapshots_of(
    trainer: Trainer, epochs: Sequence[int], members: Members, last: Sequence[Predictions]
) -> Snapshots:
    """Those of the epochs that the run reached. Its last members and outputs give the shapes."""
    kept, found = trainer.history.kept, Snapshots()
    outputs, tree = jax.tree.flatten([each.outputs for each in last])
    for epoch in (epoch for epoch in epochs if _MEMBERS.format(epoch) in kept):
        earlier = jax.tree.unflatten(tree, views_of(kept[_OUTPUTS.format(epoch)], outputs))
        predictions = [Predictions(own, each.data) for own, each in zip(earlier, last, strict=True)]
        found[epoch] = _with_content(members, kept[_MEMBERS.format(epoch)]), predictions
    return found


def _own_arrays(members: Members) -> list[np.ndarray]:
    """All but the shared ones, which never change."""
    pairs = (zip(kind.arrays, kind.stacked, strict=True) for kind in kinds_of(members))
    return [to_host(array) for each in pairs for array, is_own in each if is_own]


def _with_content(members: Members, content: np.ndarray) -> Members:
    """The arrays stay on the host, since a blend takes only a few of them."""
    views = iter(views_of(content, _own_arrays(members)))

    def earlier(like: jax.Array) -> jax.Array | np.ndarray:
        if is_key(like):
            return from_host(next(views), like)
        return as_weak(next(views)) if like.weak_type else next(views)

    return with_arrays(members, [kind.map_stacked(earlier) for kind in kinds_of(members)])
