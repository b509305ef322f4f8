"""Checking the arguments of `fit`, and sorting its members into cohorts."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from abreast.mapping import Members, Options
from abreast.support import checked_count, collector_paused
from abreast.training.data import Dataset, GivenRows, Stream, checked_rows, opened_dataset
from abreast.training.driver import Cohort, Driver, Goal, Ledger, Roles, Roster, Seeds, find_roles
from abreast.training.learning import _pitfalls
from abreast.training.learning._course import FitCourse
from abreast.training.learning._examiner import Examiner, Predict
from abreast.training.learning._hyper import Hyper, check_hyper_size, checked_hyper
from abreast.training.learning._learner import Learner, batch_type
from abreast.training.learning._loss import Loss, LossFunction, checked_loss
from abreast.training.learning._optimizer import OptimizerLike, checked_optimizer
from abreast.training.learning._validation import Metric, Validation, checked_metrics
from abreast.trees import (
    PathPredicate,
    PyTree,
    check_predicate,
    kinds_of,
    noting_modes,
    positions_of_equals,
)

_PREDICTED_AT_ONCE = 1024  # where no batch size is given


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `fit` that say what is trained and how, as the caller gave them."""

    members: Members
    loss: LossFunction
    optimizer: OptimizerLike
    data: PyTree
    epochs: int
    batch_size: int | Sequence[int] | None
    steps_per_epoch: int | None
    rng: Seeds
    hyper: Hyper | None
    rows: GivenRows | None
    trainable: PathPredicate | None
    validation: PyTree
    validation_loss: LossFunction | None
    validation_rows: GivenRows | None
    validation_batch_size: int | None
    predict: Predict | None
    metrics: Mapping[str, Metric] | None
    goal: Goal


class Setup:
    """A checked request. Lists have an entry for each member."""

    def __init__(self, request: Request, options: Options) -> None:
        self.request, count = request, len(request.members)
        self.hyper = checked_hyper(request.hyper)
        check_hyper_size(self.hyper, count)
        check_predicate("trainable", request.trainable)
        self.metrics = checked_metrics(request.metrics, request.predict)
        self.loss = checked_loss("loss", request.loss, self.hyper)
        self.validation_loss = self._checked_validation_loss()
        taken = self.loss.names + (self.validation_loss.names if self.validation_loss else ())
        names = None if request.hyper is None else self.hyper
        self.optimizer = checked_optimizer(request.optimizer, names, taken)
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

    @collector_paused()
    def driver(self) -> Driver:
        cohorts, learners, examiners = [], [], []
        for roles in self._roles():
            for places in positions_of_equals(map(self._sizes, roles.kind.members)):
                first = roles.kind.members[places[0]]
                learners.append(self._learner(roles, first))
                examiners.append(self._examiner(roles, first))
                cohorts.append(self._cohort(learners[-1], places))
            _pitfalls.warn_of_roles(roles, self.request.trainable)
            _pitfalls.warn_of_complex_ascent(learners[-1], self.hyper)
        validation = None
        if self.validation is not None:
            validation = Validation(self.validation, self.validation_rows, examiners, self.metrics)
        course = FitCourse(learners, self.data, validation, self.steps_per_epoch)
        ledger = Ledger.empty(len(self.roster), ["loss"], validation.names if validation else [])
        return Driver(self.roster, cohorts, course, ledger, self.goal)

    def _checked_validation_loss(self) -> Loss | None:
        request = self.request
        if request.validation is None:
            for name in ("validation_loss", "validation_rows", "validation_batch_size", "metrics"):
                if getattr(request, name) is not None:
                    raise ValueError(f"`{name}` needs `validation`: the data to judge members on.")
            return None
        if request.validation_loss is None and self.metrics:
            return None
        return checked_loss("validation_loss", request.validation_loss or request.loss, self.hyper)

    def _checked_goal(self) -> Goal:
        goal, default = self.request.goal, "validation" if self.validation_loss else "loss"
        names = [*dict.fromkeys(["loss", default]), *self.metrics]
        patience = _count_or_none("patience", goal.patience)
        if patience is not None and goal.monitor is None and default == "loss":
            raise ValueError(
                f"`patience` needs `monitor`: one of {names}."
                if self.metrics
                else "`patience` needs `validation`: the data to judge members on."
            )
        goal.check(names)
        return Goal(goal.monitor or default, goal.mode, patience)

    def _opened(
        self, argument: str, data: PyTree, rows_argument: str, rows: GivenRows | None
    ) -> tuple[Dataset, list[np.ndarray] | None]:
        request, is_training = self.request, argument == "data"
        size_argument = "batch_size" if is_training else "validation_batch_size"
        is_cut = getattr(request, size_argument) is not None or rows is not None
        passes = request.epochs + (not is_training and bool(self.metrics))
        is_read_again = passes > 1 and not (is_training and self.steps_per_epoch)
        prefers_arrays = is_cut or request.batch_size is not None
        dataset = opened_dataset(
            argument, data, is_read_again, prefers_arrays, self.roster.placement
        )
        if isinstance(dataset, Stream) and is_cut:
            raise ValueError(
                f"`{argument}` is already in batches, so leave out `{size_argument}` and "
                f"`{rows_argument}`; or give arrays, in a tuple or a dict."
            )
        if rows is None:
            return dataset, None
        return dataset, checked_rows(rows_argument, rows, len(request.members), dataset.examples)

    def _examples(self, member: int) -> int:
        return self.data.examples if self.rows is None else len(self.rows[member])

    def _batch_size(self, member: int) -> int:
        return min(self.batch_sizes[member] or self._examples(member), self._examples(member))

    def _roles(self) -> list[Roles]:
        (key, hyper), trainable = self.roster.types(), self.request.trainable
        found = []
        with noting_modes() as modes:
            for kind in kinds_of(self.request.members):
                batch = batch_type(self.data.sample, self._batch_size(kind.members[0]))
                call = functools.partial(self.loss.arrays_and_value, kind)
                found.append(find_roles("loss", call, kind, (batch, key, hyper), trainable))
        if not any("weight" in roles.each for roles in found):
            raise ValueError(
                "Nothing would train: no floating weight that is not shared"
                f"{' passes `trainable`' if trainable else ' was found'}. The paths are "
                f"{', '.join(found[0].kind.structure.paths) or 'none'}."
            )
        _pitfalls.warn_of_inference_mode(modes)
        return found

    def _sizes(self, member: int) -> tuple[int, int, int | None]:
        """The numbers of examples, which the members of a cohort have in common."""
        held_out = None if self.validation_rows is None else len(self.validation_rows[member])
        return self._batch_size(member), self._examples(member), held_out

    def _learner(self, roles: Roles, member: int) -> Learner:
        sizes = self._examples(member), self._batch_size(member), self.steps_per_epoch
        return Learner(roles, self.loss, self.optimizer, *sizes, self.example_axis)

    def _examiner(self, roles: Roles, member: int) -> Examiner:
        at_once: int | None = None
        if not isinstance(self.validation, Stream):
            trained_at_once = self.batch_sizes[member] and self._batch_size(member)
            at_once = self.validation_batch or trained_at_once or _PREDICTED_AT_ONCE
        functions = self.validation_loss, self.request.predict
        return Examiner(roles, *functions, self.validation_batch, at_once, self.example_axis)

    def _cohort(self, learner: Learner, places: Sequence[int]) -> Cohort:
        members = [learner.roles.kind.members[place] for place in places]
        rows = [
            None if each is None else np.stack([each[member] for member in members])
            for each in (self.rows, self.validation_rows)
        ]
        keeps_best = self.goal.patience is not None
        return Cohort(self.roster, learner.roles, places, learner.start, keeps_best, rows)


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
