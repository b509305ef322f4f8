"""`search`: one fit of every config, on every fold, from every seed."""

import dataclasses
import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from abreast.checks import Mode
from abreast.mapping import Strategy, checked_options
from abreast.searching._folds import Fold, GivenFolds, checked_folds
from abreast.searching._grid import Grid, may_share_traces, until_alike
from abreast.searching._halving import SuccessiveHalving
from abreast.searching._held_out import HeldOut
from abreast.searching._result import Blending, Search
from abreast.searching.configs import (
    BATCH_SIZE,
    LOSS_ARGUMENTS,
    Config,
    GivenConfigs,
    Taker,
    Variants,
    check_takes_no_entries,
    checked_configs,
    defaults_of,
    names_by_argument,
    optimizers,
    with_entries,
)
from abreast.storage import FilePath
from abreast.support import checked_count
from abreast.training import Epoch, Run, Watch, train
from abreast.training.data import as_numeric, columns_of, count_examples, is_stream
from abreast.training.run import Predictions, Snapshots
from abreast.training.trace import (
    LossFunction,
    Metric,
    OptimizerLike,
    Predict,
    Setup,
    is_transformation,
)
from abreast.trees import PathPredicate, PyTree, as_key, describe

_FOR_ALL_CONFIGS = "epochs", "patience", "folds", "seeds", "steps_per_epoch", "drop_last"


def search(
    make: Callable[..., PyTree],
    loss: LossFunction,
    optimizer: OptimizerLike,
    data: PyTree,
    configs: GivenConfigs,
    *,
    epochs: int,
    folds: GivenFolds | None = None,
    seeds: int = 1,
    halving: int | None = None,
    batch_size: int | None = None,
    drop_last: bool = False,
    steps_per_epoch: int | None = None,
    has_aux: bool = False,
    rng: int | jax.Array = 0,
    shared: PathPredicate | None = None,
    trainable: PathPredicate | None = None,
    validation: PyTree = None,
    validation_loss: LossFunction | None = None,
    validation_batch_size: int | None = None,
    predict: Predict | None = None,
    metrics: Mapping[str, Metric] | None = None,
    monitor: str | None = None,
    mode: Mode | None = None,
    patience: int | None = None,
    snapshots: Iterable[int] = (),
    checkpoint: FilePath | None = None,
    checkpoint_every: int | datetime.timedelta | None = None,
    callback: Callable[[Epoch], object] | None = None,
    progress: bool = True,
    chunk: int | None = None,
    memory: int | float | str | None = None,
    strategy: Strategy = "auto",
    mesh: jax.sharding.Mesh | None = None,
    pack: bool = True,
) -> Search:
    """Trains a model for every config, fold and seed at once, and ranks the configs.

    An entry of a config goes to each of `make`, `loss`, `validation_loss` and `optimizer` that has
    a parameter of its name, for any use that Python allows. The entry "batch_size" goes to the fit.

    Args:
        make: `make(key, **entries)` builds one member, as for `Members.create`.
        loss: `loss(member, batch, key, **entries)`, as for `fit`.
        optimizer: `optimizer(**entries)` gives an optax optimizer, as `optax.adam` does; or one
            optimizer for all.
        data: as for `fit`. With `folds`, it must be arrays.
        configs: an iterable of dicts, or a DataFrame with a row for each.
        epochs: the most passes over the data.
        folds: how many to cut the shuffled examples into; or pairs of training and held-out
            indices, as from scikit-learn's splitters. Otherwise give `validation`.
        seeds: the members of a config on each fold.
        halving: keeps the best `1 / halving` of the configs after `epochs / halving ** 2`, and
            again after `epochs / halving`.
        batch_size: for the configs that have none. None takes all examples.
        drop_last: as for `fit`.
        steps_per_epoch: as for `fit`.
        has_aux: as for `fit`.
        rng: a seed or a key. It decides the folds; and member `i` of every config is made and
            trained with `fold_in(key, i)`, so that no config's result depends on the others.
        shared: as for `Members.create`. It selects what all configs have one frozen copy of, such
            as the backbone under their adapters.
        trainable: as for `fit`.
        validation: as for `fit`, in place of `folds`.
        validation_loss: as for `fit`.
        validation_batch_size: as for `fit`.
        predict: `predict(member, batch)` gives one output an example, for `metrics`, for
            `out_of_fold` and for a blend.
        metrics: as for `fit`.
        monitor: what ranks configs and stops members: by default the validation loss, or else the
            only metric.
        mode: as for `fit`.
        patience: as for `fit`, for each member.
        snapshots: numbers of epochs after which to keep a copy of every member, so that a blend
            may take a config as it was then. It needs `predict`.
        checkpoint: a folder to save to. The same call resumes from it.
        checkpoint_every: as for `fit`.
        callback: as for `fit`. It sees members, by config, then by fold, then by seed.
        progress: whether to show a progress bar.
        chunk: as for `fit`.
        memory: as for `fit`.
        strategy: as for `map`.
        mesh: as for `fit`.
        pack: as for `map`.

    Returns:
        A `Search`, with the score of each config and the `Run` of all members.

    >>> import numpy as np
    >>> import optax
    >>> found = search(lambda key, *, start: {"w": np.float32(start)},
    ...                lambda member, x, key: ((member["w"] - x) ** 2).mean(), optax.sgd(0.25),
    ...                np.ones(6), [{"start": 5}, {"start": 3}], epochs=1, folds=3, progress=False)
    >>> found.scores.tolist(), found.ranking
    ([4.0, 1.0], [1, 0])
    """
    defaults = defaults_of(make, loss, validation_loss, optimizer)
    configs, key = checked_configs(configs, defaults), as_key("rng", rng)
    epochs, seeds = checked_count("epochs", epochs), checked_count("seeds", seeds)
    halving = None if halving is None else checked_count("halving", halving, least=2)
    options = checked_options(chunk, memory, strategy, mesh, pack, differentiable=False)
    watch = Watch(callback, progress, checkpoint, checkpoint_every)
    kept = _checked_snapshots(snapshots, epochs, predict, validation)
    watch = dataclasses.replace(watch, snapshots=kept)
    batch_sizes = _batch_sizes(configs, batch_size)
    if BATCH_SIZE in defaults and batch_size is not None:
        configs = [c | {BATCH_SIZE: size} for c, size in zip(configs, batch_sizes, strict=True)]
    columns = {} if folds is None else columns_of(data)  # which `_split` turns into arrays
    data, splits, examples = _split(data, folds, validation, key)
    grid = Grid(configs, key, (len(splits) if splits else 1) * seeds)
    # A stream's later batch may need a new trace, too late to part the configs that differ there.
    is_held = not any(is_stream("data", x, is_cut=True) for x in (data, validation))
    given = make, loss, validation_loss, optimizer
    made_from, variants = _variants(configs, *given, may_share_traces(checkpoint), is_held)
    check_takes_no_entries(predict, configs)

    def functions() -> dict[str, Any]:
        found = {name: grid.for_members(each.functions()) for name, each in variants.items()}
        scorers = None if validation_loss is None else found["losses"]
        return {"validation_losses": scorers, **found, "hyper": grid.hyper(variants.values())}

    each_fold = [fold for fold in splits or () for _ in range(seeds)] * len(configs)
    setup = Setup(
        members=grid.members(make, made_from, shared),
        data=data,
        epochs=epochs,
        batch_size=grid.for_members(batch_sizes) if any(batch_sizes) else None,
        drop_last=drop_last,
        steps_per_epoch=steps_per_epoch,
        has_aux=has_aux,
        rng=grid.keys,
        rows=[fold.training for fold in each_fold] or None,
        trainable=trainable,
        validation=data if splits else validation,
        validation_rows=[fold.held_out for fold in each_fold] or None,
        validation_batch_size=validation_batch_size,
        predict=predict,
        metrics=metrics,
        monitor=monitor,
        mode=mode,
        patience=patience,
        options=options,
        keeps_predictions=predict is not None,
        **functions(),
    )
    cuts = SuccessiveHalving(len(configs), epochs, halving, keeps_best=patience is not None)
    settings = grid.settings(halving and [halving, *cuts.rungs, *setup.goal()[:2]])
    settings |= {"snapshots": kept} if kept else {}

    def attempt() -> tuple[Run, list[Predictions], Snapshots]:
        setup.replace_functions(**functions())
        return train(setup, grid.watched(watch, cuts), "search", **settings)

    run, predictions, earlier = until_alike(variants.values(), attempt)
    blending = None
    if predict is not None:
        predictions += [each for _, own in earlier.values() for each in own]
        held_out = HeldOut.of(predictions, splits, seeds, examples)
        assert setup.job.validation is not None
        columns = columns or setup.job.validation.columns
        copies = tuple((epoch, members) for epoch, (members, _) in earlier.items())
        blending = Blending(held_out, predict, setup.job.metrics, made_from, columns, copies)
    return grid.result(run, cuts, splits, blending)


def _variants(
    configs: Sequence[Config],
    make: Callable[..., PyTree],
    loss: LossFunction,
    validation_loss: LossFunction | None,
    optimizer: OptimizerLike,
    may_share: bool,
    may_share_losses: bool,
) -> tuple[list[str], dict[str, Variants[Any]]]:
    """The entries that `make` takes, and the other functions by their names in a `Setup`."""
    takers = [Taker.of("make", make, ["key"]), Taker.of("loss", loss, LOSS_ARGUMENTS)]
    if validation_loss is not None:
        takers.append(Taker.of("validation_loss", validation_loss, LOSS_ARGUMENTS))
    if not is_transformation(optimizer):
        takers.append(Taker.of("optimizer", optimizer, []))
    names = names_by_argument(configs, takers, _FOR_ALL_CONFIGS, [BATCH_SIZE])
    factory = optimizer if "optimizer" in names else lambda: optimizer
    variants: dict[str, Variants[Any]] = {
        "optimizers": optimizers(factory, configs, names.get("optimizer", ()), may_share)
    }
    for argument, fn in ("loss", loss), ("validation_loss", validation_loss):
        if fn is not None and (argument == "loss" or fn is not loss):
            own = names[argument], may_share and may_share_losses
            variants[f"{argument}es"] = with_entries(argument, fn, configs, *own)
    return names["make"], variants


def _checked_snapshots(
    snapshots: Iterable[int], epochs: int, predict: Predict | None, validation: PyTree
) -> list[int]:
    """In order, and without the last epoch, whose members a search keeps anyway."""
    if not isinstance(snapshots, Iterable):
        raise TypeError(
            "`snapshots` must be numbers of epochs, such as [2, 5] or range(5, 50, 5), not "
            f"{describe(snapshots)}."
        )
    numbers = sorted({checked_count("snapshots", number) for number in snapshots})
    if numbers and numbers[-1] > epochs:
        raise ValueError(f"`snapshots` has {numbers[-1]}, but `epochs` is only {epochs}.")
    if numbers and predict is None:
        raise ValueError("`snapshots` are for a blend, which needs a `predict(member, batch)`.")
    if numbers and is_stream("validation", validation, is_cut=True):
        raise ValueError(
            "`snapshots` need the same held-out examples in the same order at every epoch, which "
            "batches do not promise. Give `validation` as arrays, in a tuple or a dict."
        )
    return [number for number in numbers if number < epochs]


def _batch_sizes(configs: Sequence[Config], default: int | None) -> list[int | None]:
    default = None if default is None else checked_count(BATCH_SIZE, default)
    sizes = [config.get(BATCH_SIZE, default) for config in configs]
    return [
        None if size is None else checked_count(f"configs[{index}][{BATCH_SIZE!r}]", size)
        for index, size in enumerate(sizes)
    ]


def _split(
    data: PyTree, folds: GivenFolds | None, validation: PyTree, key: jax.Array
) -> tuple[PyTree, list[Fold] | None, int]:
    """The data, and any folds with the number of examples that they cut."""
    if (folds is None) == (validation is None):
        raise ValueError(
            "Give either `folds` or `validation`, to say which examples score the configs"
            + (": `folds=5`, for example." if folds is None else ", and not both.")
        )
    if folds is None:
        return data, None, 0
    if is_stream("data", data, is_cut=True):
        raise ValueError(
            "`data` is in batches, which cannot be cut into `folds`. Give arrays, in a tuple or a "
            "dict; or give `validation`."
        )
    data = as_numeric("data", data)
    examples = count_examples("data", data)
    return data, checked_folds(folds, examples, key), examples
