"""Scoring members after an epoch: the validation loss, predictions, and metrics of those."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.mapping import OverBudget
from abreast.training.data import Arrays, Source
from abreast.training.driver import (
    Cohort,
    Common,
    Constants,
    Driver,
    Lanes,
    Roles,
    Started,
    State,
    as_reported,
    warn,
)
from abreast.training.learning._learner import batch_of
from abreast.training.learning._loss import Loss
from abreast.trees import PyTree, describe, is_array, is_number, to_host

Predict = Callable[[PyTree, PyTree], PyTree]
Metric = Callable[[PyTree, PyTree], float | np.number | np.ndarray | jax.Array]
_BATCHES_IN_FLIGHT = 2


@dataclasses.dataclass(frozen=True, eq=False)
class Examiner:
    """Measures one member. Changes to its state are dropped.

    Attributes:
        loss_batch: the examples that the loss sees at once; None for all that a call is given.
        predict_batch: likewise, for `predict`.
    """

    roles: Roles
    loss: Loss | None
    predict: Predict | None
    loss_batch: int | None
    predict_batch: int | None
    example_axis: str | None

    def __call__(self, state: State, constants: Constants, common: Common) -> PyTree:
        """The mean loss and the outputs, or None for either."""
        (epoch, first), rows = common.position, constants.validation_rows
        arrays = self.roles.ordered(common.shared, constants.arrays, state.arrays)
        key = jax.random.fold_in(constants.key, ~epoch)  # apart from every epoch's key

        def losses(batch: PyTree, index: jax.Array) -> jax.Array:
            value = self.score(
                arrays, batch, jax.random.fold_in(key, first + index), constants.hyper
            )
            return jnp.full(_count(batch), as_reported(value))

        mean = outputs = None
        if self.loss is not None:
            each = self._in_batches(losses, common.data, rows, self.loss_batch)
            mean = each[0] if self.loss_batch is None else each.mean()
        if self.predict is not None:
            outputs = self._in_batches(
                lambda batch, _: self.outputs(arrays, batch), common.data, rows, self.predict_batch
            )
        return mean, outputs

    def score(self, arrays: PyTree, batch: PyTree, key: jax.Array, hyper: PyTree) -> jax.Array:
        assert self.loss is not None
        return self.loss.value_and_member(self.roles.kind, arrays, batch, key, hyper)[0]

    def outputs(self, arrays: PyTree, batch: PyTree) -> PyTree:
        assert self.predict is not None
        outputs = self.predict(self.roles.kind.structure.build(arrays), batch)
        for leaf in jax.tree.leaves(outputs) or [outputs]:
            if not is_array(leaf) or leaf.shape[:1] != (_count(batch),):
                raise ValueError(
                    f"`predict` must give one output an example, on axis 0, but for member "
                    f"{self.roles.kind.members[0]} and {_count(batch)} examples it gives "
                    f"{describe(leaf)}. Reduce over examples in `metrics`."
                )
        return outputs

    def _in_batches(
        self,
        fn: Callable[[PyTree, PyTree], PyTree],
        data: PyTree,
        rows: jax.Array | None,
        size: int | None,
    ) -> PyTree:
        """Joins `fn(batch, index)`, which has a row for each example, over batches of `size`."""

        def call(rows: jax.Array | None, index: PyTree) -> PyTree:
            return fn(batch_of(data, rows, self.example_axis), index)

        examples = _count(data if rows is None else rows)
        if size is None or size >= examples:
            return call(rows, np.uint32(0))
        order = jnp.arange(examples) if rows is None else rows
        steps, rest = divmod(examples, size)
        batches = order[: steps * size].reshape(steps, size), np.arange(steps, dtype=np.uint32)
        full = jax.lax.map(lambda batch: call(*batch), batches)
        parts = [jax.tree.map(lambda x: x.reshape(steps * size, *x.shape[2:]), full)]
        if rest:
            parts.append(call(order[steps * size :], np.uint32(steps)))
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)


@dataclasses.dataclass
class Validation:
    """The held-out data, each member's rows of it, and each cohort's examiner.

    Attributes:
        first_scores: each metric for the first member of each cohort, before any training.
    """

    source: Source
    rows: Sequence[np.ndarray] | None
    examiners: list[Examiner]
    metrics: Mapping[str, Metric]
    first_scores: Mapping[str, list[float]] = dataclasses.field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The entries of the history that it fills."""
        return [*(["validation"] if self.examiners[0].loss else []), *self.metrics]

    def prepare(self, driver: Driver, lanes: Lanes, batch_sizes: Sequence[int]) -> None:
        """Starts to compile. A set that does not fit whole is cut, first by `batch_sizes`."""
        for number, cohort in enumerate(driver.cohorts):
            self._prepare(number, cohort, driver, lanes, batch_sizes[number])

    def check_metrics(self, driver: Driver, lanes: Lanes) -> None:
        """Tries them on a member of each cohort, so that a bad one costs no training."""
        if self.metrics:
            firsts = [cohort.members[0] for cohort in driver.cohorts]
            scores = self.measure(driver, lanes, driver.mask("members", firsts))
            self.first_scores = {name: scores[name][firsts].tolist() for name in self.metrics}

    def measure(self, driver: Driver, lanes: Lanes, is_chosen: np.ndarray) -> dict[str, np.ndarray]:
        scores = {name: np.zeros(len(is_chosen)) for name in self.names}
        outputs: dict[int, list[PyTree]] = collections.defaultdict(list)
        flying: collections.deque[tuple[int, list[Started]]] = collections.deque()
        seen, batches = 0, []

        def settle() -> None:
            examples, calls = flying.popleft()
            for started in calls:
                losses, predicted = started.result()
                if losses is not None:
                    scores["validation"][started.members] += examples * losses.astype(float)
                for row, member in enumerate(started.members if self.metrics else ()):
                    outputs[member].append(_taken(predicted, row))

        with self.source.one_pass() as parts:
            for number, (examples, batch) in enumerate(parts):
                calls = driver.start_measures(self.examiners, batch, number, is_chosen, lanes)
                flying.append((examples, calls))
                seen += examples
                if self.metrics:
                    batches.append(self.source.sample if isinstance(self.source, Arrays) else batch)
                if len(flying) > _BATCHES_IN_FLIGHT:
                    settle()
        while flying:
            settle()
        scores = {name: totals / seen for name, totals in scores.items()}

        data = _joined("validation", batches) if outputs else None
        for member, predicted in outputs.items():
            own = data if self.rows is None else _taken(data, self.rows[member])
            given = jax.tree.map(_read_only, (_joined("predict", predicted), own))
            for name, metric in self.metrics.items():
                scores[name][member] = _checked_score(name, member, metric(*given))
        return scores

    def _prepare(
        self, number: int, cohort: Cohort, driver: Driver, lanes: Lanes, batch_size: int
    ) -> None:
        common = cohort.common(self.source.sample, np.zeros(2, np.uint32))
        first = self.examiners[number]
        examples = self.source.examples if self.rows is None else len(self.rows[cohort.members[0]])
        size, may_cut = examples, isinstance(self.source, Arrays) and not first.loss_batch
        while True:
            examiner = self.examiners[number]
            try:
                program = cohort.measure_program(examiner, common)
                if program.plan.bytes <= lanes.budget or not may_cut or size == 1:
                    break
            except OverBudget:
                if not may_cut or size == 1:
                    raise
            size = min(batch_size, size // 2)
            self.examiners[number] = dataclasses.replace(
                first, loss_batch=size, predict_batch=min(size, first.predict_batch or size)
            )
        if size < examples and first.loss:  # predictions are the same in batches of any size
            warn(
                f"`validation` does not fit in memory at once, so member {cohort.members[0]} and "
                f"those like it are scored by the mean over batches of {size}, which is right only "
                "for a loss that is a mean. Give `validation_batch_size`, or use `metrics`."
            )
        driver.warm(program, lanes)


def checked_metrics(
    metrics: Mapping[str, Metric] | None, predict: Predict | None
) -> dict[str, Metric]:
    if metrics is not None and not (
        isinstance(metrics, Mapping) and all(map(callable, metrics.values()))
    ):
        raise TypeError(
            "`metrics` must be a dict of functions of (outputs, data), such as "
            f"{{'accuracy': accuracy}}, not {describe(metrics)}."
        )
    if bool(metrics) != callable(predict):
        raise ValueError(
            "`predict` and `metrics` go together: predict(member, batch) gives the outputs, and "
            "each metric scores them."
        )
    for name in metrics or ():
        if name in ("loss", "validation") or not isinstance(name, str):
            raise ValueError(f"`metrics` cannot have an entry {name!r}. Give it another name.")
    return dict(metrics or {})


def _checked_score(name: str, member: int, value: PyTree) -> float:
    is_scalar = is_number(value) or (hasattr(value, "__array__") and np.ndim(value) == 0)
    if not is_scalar or not is_array(np.asarray(value)) or np.iscomplexobj(value):
        raise TypeError(
            f"metrics[{name!r}] must return one real number, but for member {member} it gives "
            f"{describe(value)}. Take the mean, or give each part a name of its own."
        )
    return float(value)


def _count(batch: PyTree) -> int:
    return len(jax.tree.leaves(batch)[0])


def _taken(tree: PyTree, rows: int | np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)


def _joined(argument: str, parts: Sequence[PyTree]) -> PyTree:
    def join(*arrays: jax.Array) -> np.ndarray:
        if len({array.shape[1:] for array in arrays}) > 1:
            raise ValueError(
                f"`metrics` need the whole validation set as one array, but `{argument}` gives "
                "batches that differ in shape beyond axis 0. Pad them to one length."
            )
        return (
            to_host(arrays[0]) if len(arrays) == 1 else np.concatenate(list(map(to_host, arrays)))
        )

    return jax.tree.map(join, *parts)


def _read_only(array: np.ndarray) -> np.ndarray:
    """So that one metric cannot change what the next one sees."""
    view = array.view()
    view.flags.writeable = False
    return view
