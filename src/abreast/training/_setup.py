"""Checking the arguments of `fit`, and building what trains."""

from typing import Any

import jax

from abreast.mapping import Options, checked_count
from abreast.training._cohort import Cohort, everywhere
from abreast.training._data import checked_rows, count_examples, member_keys
from abreast.training._feeds import Feed
from abreast.training._hyper import Optimizers
from abreast.training._learner import Given, Learner
from abreast.training._roles import Loss, find_roles
from abreast.training._training import Ledger, Training
from abreast.trees import Members, check_predicate, kinds_of, signature, take_rows


def set_up(
    members: Members,
    loss: Loss,
    optimizers: Optimizers,
    data: Any,
    options: Options,
    *,
    epochs: int,
    batch_size: int | None = None,
    rng: Any = 0,
    rows: Any = None,
    trainable: Any = None,
    validation: Any = None,
    validation_loss: Loss | None = None,
    validation_rows: Any = None,
    patience: int | None = None,
) -> Training:
    epochs = checked_count("epochs", epochs, least=0)
    batch_size = None if batch_size is None else checked_count("batch_size", batch_size)
    patience = None if patience is None else checked_count("patience", patience)
    check_predicate("trainable", trainable)
    optimizers.check_size(len(members))
    keys = member_keys(rng, len(members))
    given = {
        "patience": patience,
        "validation_loss": validation_loss,
        "validation_rows": validation_rows,
    }
    for name, value in given.items():
        if value is not None and validation is None:
            raise ValueError(f"`{name}` needs `validation`: the data to judge members on.")

    def feed_and_rows(argument: str, source: Any, name: str, rows: Any) -> tuple[Feed, Any]:
        is_cut = batch_size is not None or rows is not None
        feed = Feed(argument, source, epochs, is_cut, everywhere(options.mesh))
        if feed.is_stream and (rows is not None or (batch_size and argument == "data")):
            raise ValueError(
                f"`{argument}` is already in batches, so leave out `batch_size` and `{name}`; or "
                "give arrays, in a tuple or a dict."
            )
        examples = count_examples(argument, feed.sample)
        return feed, None if rows is None else checked_rows(name, rows, len(members), examples)

    feed, rows = feed_and_rows("data", data, "rows", rows)
    if validation is not None:
        validation, validation_rows = feed_and_rows(
            "validation", validation, "validation_rows", validation_rows
        )
    examples = count_examples("data", feed.sample) if rows is None else rows.shape[1]
    size = min(batch_size or examples, examples)
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), signature(x)[1]), feed.sample
    )
    key = jax.ShapeDtypeStruct((), keys.dtype)
    example_axis = next(iter(options.mesh.axis_names[1:]), None) if options.mesh else None
    settings = loss, optimizers, batch_size, validation_loss or loss, example_axis
    learners = [
        Learner(kind, find_roles(loss, kind, batch, key, trainable), *settings)
        for kind in kinds_of(members)
    ]
    if not any("weight" in learner.roles for learner in learners):
        raise ValueError(
            "Nothing would train: no floating weight that is not shared"
            f"{' passes `trainable`' if trainable else ' was found'}. The paths are "
            f"{', '.join(learners[0].kind.structure.paths) or 'none'}."
        )

    cohorts = []
    for learner in learners:
        kind = learner.kind
        own_rows = (
            r if r is None else jax.device_put(take_rows(r, kind.members))
            for r in (rows, validation_rows)
        )
        frozen, hyper = learner.pick("frozen", kind.arrays), optimizers.rows(kind.members)
        own = Given(frozen, take_rows(keys, kind.members), hyper, *own_rows)
        cohorts.append(Cohort(learner, own, patience is not None, options))
    return Training(
        members, cohorts, feed, validation, patience, Ledger.empty(epochs, len(members))
    )
