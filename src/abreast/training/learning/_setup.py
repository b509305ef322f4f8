"""Checking the arguments of `fit`, and sorting its members into cohorts."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from abreast.mapping import Members, Options
from abreast.support import checked_count, collector_paused
from abreast.training import checks
from abreast.training.data import (
    Dataset,
    GivenRows,
    HeldArrays,
    Stream,
    checked_rows,
    opened_dataset,
)
from abreast.training.driver import (
    Call,
    Cohort,
    Driver,
    Goal,
    Ledger,
    Mode,
    Named,
    Roster,
    Seeds,
)
from abreast.training.learning._course import FitCourse
from abreast.training.learning._examiner import Examiner, Predict
from abreast.training.learning._hyper import Hyper, check_hyper_size, checked_hyper
from abreast.training.learning._learner import Batches, batch_type
from abreast.training.learning._loss import Loss, LossFunction, scoring_loss, training_loss
from abreast.training.learning._metrics import Metric, checked_metrics
from abreast.training.learning._optimizer import Optimizer, OptimizerLike, checked_optimizer
from abreast.training.learning._trials import Trials
from abreast.training.learning._update import Objective, Update
from abreast.training.learning._validation import Validation
from abreast.trees import (
    PathPredicate,
    PyTree,
    check_predicate,
    kinds_of,
    positions_of_equals,
)

T = TypeVar("T")
U = TypeVar("U")
_PREDICTED_AT_ONCE = 1024  # where no batch size is given


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `fit` that say what is trained and how, as the caller gave them.

    It has a loss, an optimizer and any validation loss for each member. Members that have the same
    object there share its traces.
    """

    members: Members
    losses: Sequence[LossFunction]
    optimizers: Sequence[OptimizerLike]
    data: PyTree
    epochs: int
    batch_size: int | Sequence[int | None] | None
    steps_per_epoch: int | None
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
    keeps_predictions: bool = False


class Setup:
    """A checked request. Lists have an entry for each member."""

    def __init__(self, request: Request, options: Options) -> None:
        self.request, count = request, len(request.members)
        self.hyper = checked_hyper(request.hyper)
        check_hyper_size(self.hyper, count)
        check_predicate("trainable", request.trainable)
        self.metrics = checked_metrics(request.metrics, request.predict, request.keeps_predictions)
        self.losses = _once_each(lambda loss: training_loss(loss, self.hyper), request.losses)
        self.validation_losses = self._checked_validation_losses()
        losses = {*self.losses, *self.validation_losses}
        taken = [name for loss in losses if loss is not None for name in loss.names]
        names = None if request.hyper is None else self.hyper
        self.optimizers = _once_each(
            lambda optimizer: checked_optimizer(optimizer, names, taken), request.optimizers
        )
        self.goal = self._checked_goal()
        self.steps_per_epoch = _count_or_none("steps_per_epoch", request.steps_per_epoch)
        self.validation_batch = _count_or_none(
            "validation_batch_size", request.validation_batch_size
        )
        self.batch_sizes = _checked_batch_sizes(request.batch_size, count)

        mesh, examples = options.mesh, (request.data, request.validation)
        self.roster = Roster(request.members, request.rng, self.hyper, options, examples)
        self.example_axis = mesh.axis_names[1] if mesh and len(mesh.axis_names) > 1 else None
        self.data, self.rows = self._opened("data", request.data, "rows", request.rows)
        self.validation: Dataset | None = None
        self.validation_rows: list[np.ndarray] | None = None
        if request.validation is not None:
            self.validation, self.validation_rows = self._opened(
                "validation", request.validation, "validation_rows", request.validation_rows
            )
        if self.validation and self.validation_rows and isinstance(self.data, HeldArrays):
            held_out = self.validation.sample, self.validation_rows
            checks.check_rows_are_held_out(self.data.sample, self.rows, *held_out)
        self.trials = Trials(self.roster)

    @collector_paused()
    def driver(self) -> Driver:
        cohorts, updates, batches, examiners = [], [], [], []
        update_of, examiner_of = functools.cache(self._update), functools.cache(self._examiner)
        for objective, places in self._objectives():
            members = objective.roles.kind.members
            for alike in positions_of_equals(self._common(members[place]) for place in places):
                first = members[places[alike[0]]]
                updates.append(update_of(objective, self.optimizers[first]))
                batches.append(self._batches(first))
                examiners.append(examiner_of(objective, self.validation_losses[first]))
                cohorts.append(self._cohort(updates[-1], [places[i] for i in alike]))
        validation = None
        if self.validation is not None:
            is_chosen = self.goal.patience is not None and self.goal.monitor != "loss"
            cross_fits = is_chosen and self.request.keeps_predictions
            validation = Validation(
                self.validation,
                self.validation_rows,
                examiners,
                self.metrics,
                self.trials,
                cross_fits,
            )
            if (
                isinstance(self.validation, Stream)
                and operator.length_hint(self.request.validation) > 1
            ):
                validation.check_stream_adds_up()
        course = FitCourse(
            updates, batches, self.data, validation, self.steps_per_epoch, self.example_axis
        )
        ledger = Ledger.empty(len(self.roster), ["loss"], validation.names if validation else [])
        by_member = {
            i: update
            for c, update in zip(cohorts, updates, strict=True)
            for i in c.members.tolist()
        }
        on_failure = functools.partial(self._check_gaps, by_member)
        return Driver(self.roster, cohorts, course, ledger, self.goal, on_failure=on_failure)

    def _update(self, objective: Objective, optimizer: Optimizer) -> Update:
        return Update(objective, optimizer).with_conjugates(self.hyper)

    def _check_gaps(self, updates: Mapping[int, Update], member: int, call: Call) -> None:
        """Refuses the data if it is why that member has failed. A healthy run never scans it."""
        objective, is_stream = updates[member].objective, isinstance(self.data, Stream)

        def loss_and_gradient(arrays: Named, *others: PyTree) -> PyTree:
            both = jax.value_and_grad(objective, has_aux=True)
            (value, _), gradient = both(objective.weights(arrays), arrays, *others)
            return value, gradient

        argument = f"data[{call.position[1]}]" if is_stream else "data"
        rows = None if self.rows is None else self.rows[member]
        size = call.weight if is_stream else self._batches(member).size
        self.trials.check_gaps(argument, call.data, rows, size, objective.roles, loss_and_gradient)

    def _checked_validation_losses(self) -> Sequence[Loss | None]:
        request = self.request
        given = {
            "validation_loss": request.validation_losses,
            "validation_rows": request.validation_rows,
            "validation_batch_size": request.validation_batch_size,
            "metrics": request.metrics,
        }
        for name, value in given.items():
            if request.validation is None and value is not None:
                raise ValueError(f"`{name}` needs `validation`: the data to judge members on.")
        is_wanted = request.validation_losses or not self.metrics or request.monitor == "validation"
        if request.validation is None or not is_wanted:
            return [None] * len(request.members)
        losses = request.validation_losses or request.losses
        argument = "loss" if losses[0] is request.losses[0] else "validation_loss"
        return _once_each(lambda loss: scoring_loss(argument, loss, self.hyper), losses)

    def _checked_goal(self) -> Goal:
        request, has_loss = self.request, self.validation_losses[0] is not None
        names = ["loss", *["validation"] * has_loss, *self.metrics]
        patience, default = _count_or_none("patience", request.patience), "loss"
        if request.monitor is None and request.validation is not None:
            default = checks.default_monitor(has_loss, list(self.metrics))
        elif request.monitor is None and patience is not None:
            raise ValueError("`patience` needs `validation`: the data to judge members on.")
        goal = checks.checked_goal(request.monitor, default, request.mode, names)
        return goal._replace(patience=patience)

    def _opened(
        self, argument: str, data: PyTree, rows_argument: str, rows: GivenRows | None
    ) -> tuple[Dataset, list[np.ndarray] | None]:
        request, is_training = self.request, argument == "data"
        size_argument = "batch_size" if is_training else "validation_batch_size"
        is_cut = getattr(request, size_argument) is not None or rows is not None
        more = 0 if is_training else bool(self.metrics) + request.keeps_predictions
        passes = request.epochs + more
        is_read_again = passes > 1 and not (is_training and self.steps_per_epoch)
        prefers_arrays = is_cut or request.batch_size is not None
        columns = None if is_training else self.data.columns
        dataset = opened_dataset(
            argument,
            data,
            is_read_again,
            prefers_arrays,
            self.roster.placement,
            columns,
            None if is_training else self.data,
        )
        if isinstance(dataset, Stream) and is_cut:
            raise ValueError(
                f"`{argument}` is already in batches, so leave out `{size_argument}` and "
                f"`{rows_argument}`; or give arrays, in a tuple or a dict."
            )
        if rows is None:
            return dataset, None
        return dataset, checked_rows(rows_argument, rows, len(request.members), dataset.examples)

    def _batches(self, member: int) -> Batches:
        examples = self.data.examples if self.rows is None else len(self.rows[member])
        return Batches(examples, min(self.batch_sizes[member] or examples, examples))

    def _objectives(self) -> list[tuple[Objective, Sequence[int]]]:
        """One for each kind and loss, with the rows of the kind that have that loss."""
        trainable = self.request.trainable
        found: list[tuple[Objective, Sequence[int]]] = []
        for kind in kinds_of(self.request.members):
            for places in positions_of_equals(self.losses[member] for member in kind.members):
                first = kind.members[places[0]]
                batch = batch_type(self.data.sample, self._batches(first).size)
                functions = self.losses[first], self.optimizers[first]
                found.append((self.trials.objective(kind, *functions, batch, trainable), places))
        if not any("weight" in objective.roles.each for objective, _ in found):
            raise ValueError(
                "Nothing would train: no floating weight that is not shared"
                f"{' passes `trainable`' if trainable else ' was found'}. The paths are "
                f"{', '.join(found[0][0].roles.kind.structure.paths) or 'none'}."
            )
        by_kind = {objective.roles.kind.members: objective.roles for objective, _ in found}
        checks.warn_of_copies(list(by_kind.values()))
        return found

    def _common(self, member: int) -> Hashable:
        """What the members of a cohort have in common, besides their objective."""
        held_out = None if self.validation_rows is None else len(self.validation_rows[member])
        functions = self.optimizers[member], self.validation_losses[member]
        return functions, self._batches(member), held_out

    @functools.cached_property
    def _predicted_at_once(self) -> int | None:
        """One number for all members, so that their batch sizes do not keep them apart."""
        if isinstance(self.validation, Stream):
            return None
        sizes = [self._batches(i).size for i, size in enumerate(self.batch_sizes) if size]
        return self.validation_batch or min(sizes, default=_PREDICTED_AT_ONCE)

    def _examiner(self, objective: Objective, loss: Loss | None) -> Examiner:
        """A function that would give another result in batches sees the whole set."""
        roles, dataset, rows = objective.roles, self.validation, self.validation_rows
        sizes, is_stream = (
            (self.validation_batch, self._predicted_at_once),
            isinstance(dataset, Stream),
        )
        examiner = Examiner(roles, loss, self.request.predict, *sizes, self.example_axis, is_stream)
        if dataset is None:
            return examiner
        examples = dataset.examples if rows is None else max(map(len, rows))
        if loss is not None:
            size = min(examples, self.validation_batch or examples)
            self.trials.check_scoring(roles, loss, batch_type(dataset.sample, size))

        def cut(which: Literal["loss", "predict"], size: int | None) -> int | None:
            if size is None or size >= examples or getattr(examiner, which) is None:
                return size
            return None if self.trials.needs_whole_set(examiner, which, dataset, size) else size

        return dataclasses.replace(
            examiner, loss_batch=cut("loss", sizes[0]), predict_batch=cut("predict", sizes[1])
        )

    def _cohort(self, update: Update, places: Sequence[int]) -> Cohort:
        members = [update.roles.kind.members[place] for place in places]
        rows = [
            None if each is None else np.stack([each[member] for member in members])
            for each in (self.rows, self.validation_rows)
        ]
        keeps_best = self.goal.patience is not None
        cohort = Cohort(self.roster, update.roles, places, update.start, keeps_best, rows)
        beginning = cohort.beginning
        cohort.averages = update.averages(beginning.optimizer_names, beginning.optimizer_tree)
        return cohort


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
