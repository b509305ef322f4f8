"""Checking the arguments of `fit` and `search`, and opening their data."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from abreast import checks
from abreast.checks import Mode
from abreast.mapping import Members, Options
from abreast.support import checked_count
from abreast.training.data import Dataset, GivenRows, HeldArrays, RowTable, Stream, opened_dataset
from abreast.training.state import Goal, Named, checked_goal
from abreast.training.trace._evaluation import Metric, Predict
from abreast.training.trace._hyper import Hyper, check_hyper_size, checked_hyper
from abreast.training.trace._job import Batches, Job, Seeds
from abreast.training.trace._loss import Loss, LossFunction, scoring_loss, training_loss
from abreast.training.trace._optimizer import OptimizerLike, checked_optimizer
from abreast.trees import PathPredicate, PyTree, check_predicate, describe

T = TypeVar("T")
U = TypeVar("U")


@dataclasses.dataclass(kw_only=True)
class Setup:
    """The arguments of `fit` that say what is trained and how, as the caller gave them.

    It has a loss, an optimizer and any validation loss for each member. Members that have the same
    object there share its traces. Making one checks the arguments, and sets these too:

    Attributes:
        job: the data and the members, with no programs yet.
        functions: for each member, its checked loss, optimizer and validation loss.
        batch_sizes: for each member.
    """

    members: Members
    losses: Sequence[LossFunction]
    optimizers: Sequence[OptimizerLike]
    data: PyTree
    epochs: int
    batch_size: int | Sequence[int | None] | None
    drop_last: bool
    steps_per_epoch: int | None
    has_aux: bool
    rng: Seeds
    hyper: Hyper | None
    rows: GivenRows | None
    trainable: PathPredicate | None
    validation: PyTree
    validation_losses: Sequence[LossFunction] | None
    validation_rows: GivenRows | None
    validation_batch_size: int | None
    predict: Predict | None
    metrics: Mapping[str, Metric] | None
    monitor: str | None
    mode: Mode | None
    patience: int | None
    options: Options
    keeps_predictions: bool = False

    def __post_init__(self) -> None:
        check_predicate("trainable", self.trainable)
        for name in ("has_aux", "drop_last"):
            if not isinstance(flag := getattr(self, name), bool | np.bool_):
                raise TypeError(f"`{name}` must be True or False, not {describe(flag)}.")
        for name in ("steps_per_epoch", "validation_batch_size", "patience"):
            setattr(self, name, _count_or_none(name, getattr(self, name)))
        metrics = _checked_metrics(self.metrics, self.predict, self.keeps_predictions)
        hyper, counts_steps = self._check_functions()
        self.batch_sizes = _checked_batch_sizes(self.batch_size, len(self.members))
        self.goal()

        job = Job.of(self.members, self.rng, hyper, self.options, (self.data, self.validation))
        data, rows = self._opened(job, None)
        validation, held_out = (None, None) if self.validation is None else self._opened(job, data)
        if validation and held_out and isinstance(data, HeldArrays):
            _check_rows_are_held_out(data, rows, validation, held_out)
        self.job = dataclasses.replace(
            job,
            data=data,
            rows=rows,
            steps_per_epoch=self.steps_per_epoch,
            counts_steps=counts_steps,
            validation=validation,
            validation_rows=held_out,
            predict=self.predict,
            metrics=metrics,
        )

    def replace_functions(self, **arguments: object) -> None:
        """Takes other losses, optimizers or `hyper`. The data stays: a stream may not restart."""
        vars(self).update(arguments)
        self.job = dataclasses.replace(self.job, hyper=self._check_functions()[0])

    def goal(self, reported: Sequence[str] = ()) -> Goal:
        """`reported` names the loss and its auxiliary numbers, once a trace has shown them."""
        has_loss, metrics = self.functions[0][-1] is not None, list(self.metrics or ())
        names, default = [*(reported or ["loss"]), *["validation"] * has_loss, *metrics], "loss"
        if self.has_aux and self.monitor and not reported:
            names.append(self.monitor)
        for name in (name for name in reported[1:] if name in ("loss", "validation", *metrics)):
            raise ValueError(f"`loss` reports {name!r}, which the history has already. Rename it.")
        if self.monitor is None and self.validation is not None:
            default = checks.default_monitor(has_loss, metrics)
        elif self.monitor is None and self.patience is not None:
            raise ValueError("`patience` needs `validation`: the data to judge members on.")
        goal = checked_goal(self.monitor, default, self.mode, names)
        return goal._replace(patience=self.patience)

    def batches(self, member: int) -> Batches:
        data, rows = self.job.data, self.job.rows
        assert data is not None
        examples = data.examples if rows is None else int(rows.lengths[member])
        return Batches.of(examples, self.batch_sizes[member], self.drop_last)

    @functools.cached_property
    def least_batch_size(self) -> int | None:
        """Of all members that have one. As one number, it keeps none of them out of a pack."""
        given = (member for member, size in enumerate(self.batch_sizes) if size)
        return min((self.batches(member).size for member in given), default=None)

    def _check_functions(self) -> tuple[Named, bool]:
        """Sets `functions`. It gives the checked `hyper`, and whether a loss takes `step`."""
        hyper = checked_hyper(self.hyper)
        check_hyper_size(hyper, len(self.members))
        losses = _once_each(lambda loss: training_loss(loss, hyper, self.has_aux), self.losses)
        scorers = self._checked_validation_losses(hyper)
        taken = [name for loss in {*losses, *scorers} if loss is not None for name in loss.names]
        names = None if self.hyper is None else hyper
        optimizers = _once_each(lambda each: checked_optimizer(each, names, taken), self.optimizers)
        self.functions = list(zip(losses, optimizers, scorers, strict=True))
        return hyper, "step" in taken and "step" not in hyper

    def _checked_validation_losses(self, hyper: Mapping[str, object]) -> Sequence[Loss | None]:
        given = {
            "validation_loss": self.validation_losses,
            "validation_rows": self.validation_rows,
            "validation_batch_size": self.validation_batch_size,
            "metrics": self.metrics,
        }
        for name, value in given.items():
            if self.validation is None and value is not None:
                raise ValueError(f"`{name}` needs `validation`: the data to judge members on.")
        is_wanted = self.validation_losses or not self.metrics or self.monitor == "validation"
        if self.validation is None or not is_wanted:
            return [None] * len(self.members)
        losses = self.validation_losses or self.losses
        argument = "loss" if losses[0] is self.losses[0] else "validation_loss"
        return _once_each(lambda loss: scoring_loss(argument, loss, hyper, self.has_aux), losses)

    def _opened(self, job: Job, training: Dataset | None) -> tuple[Dataset, RowTable | None]:
        """The training data; or, given that, the held-out data."""
        argument, prefix = ("data", "") if training is None else ("validation", "validation_")
        rows = getattr(self, f"{prefix}rows")
        is_cut = getattr(self, f"{prefix}batch_size") is not None or rows is not None
        if training is None:
            is_read_again = self.epochs > 1 and not self.steps_per_epoch
        else:
            is_read_again = self.epochs + bool(self.metrics) + self.keeps_predictions > 1
        dataset = opened_dataset(
            argument,
            getattr(self, argument),
            is_read_again,
            is_cut or self.batch_size is not None,
            job.placement,
            None if training is None else training.columns,
            training,
        )
        if isinstance(dataset, Stream) and is_cut:
            raise ValueError(
                f"`{argument}` is already in batches, so leave out `{prefix}batch_size` and "
                f"`{prefix}rows`; or give arrays, in a tuple or a dict."
            )
        if isinstance(dataset, Stream) and training is None:
            dataset.drops_last = self.drop_last
        if rows is None:
            return dataset, None
        return dataset, RowTable.of(f"{prefix}rows", rows, len(self.members), dataset.examples)


def _check_rows_are_held_out(
    data: Dataset, rows: RowTable | None, validation: Dataset, held_out: RowTable
) -> None:
    starts = np.stack([held_out.starts, (rows or held_out).starts], axis=1)
    members = np.unique(starts, axis=0, return_index=True)[1]  # one for each pair of folds
    folds = {
        int(i): (None if rows is None else rows.of_member(i), held_out.of_member(i))
        for i in np.sort(members)
    }
    checks.check_rows_are_held_out(data.sample, validation.sample, folds)


def _checked_metrics(
    metrics: Mapping[str, Metric] | None, predict: Predict | None, keeps_predictions: bool
) -> dict[str, Metric]:
    are_functions = isinstance(metrics, Mapping) and all(map(callable, metrics.values()))
    if metrics is not None and not are_functions:
        raise TypeError(
            "`metrics` must be a dict of functions of (outputs, data), such as "
            f"{{'accuracy': accuracy}}, not {describe(metrics)}."
        )
    if bool(metrics or keeps_predictions) != callable(predict):
        raise ValueError(
            "`predict` and `metrics` go together: predict(member, batch) gives the outputs, and "
            "each metric scores them."
        )
    for name in metrics or ():
        if name in ("loss", "validation") or not isinstance(name, str):
            raise ValueError(f"`metrics` cannot have an entry {name!r}. Give it another name.")
    return dict(metrics or {})


def _once_each(check: Callable[[T], U], values: Sequence[T]) -> list[U]:
    """One result for all places that hold the same object."""
    distinct = {id(value): value for value in values}
    checked = {identity: check(value) for identity, value in distinct.items()}
    return [checked[id(value)] for value in values]


def _count_or_none(argument: str, value: int | None) -> int | None:
    return None if value is None else checked_count(argument, value)


def _checked_batch_sizes(batch_size: Any, members: int) -> list[int | None]:
    if not isinstance(batch_size, list | tuple) and np.ndim(batch_size) != 1:
        return [_count_or_none("batch_size", batch_size)] * members
    sizes = np.asarray(batch_size).tolist() if hasattr(batch_size, "__array__") else batch_size
    if len(sizes) != members:
        raise ValueError(
            f"`batch_size` has {len(sizes)} values, but there are {members} members. Give one "
            "number, or one for each member."
        )
    return [_count_or_none(f"batch_size[{i}]", size) for i, size in enumerate(sizes)]
