"""Scoring members after an epoch: the validation loss, and the predictions that metrics take."""

import collections
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from abreast.mapping import BlockMap, OverBudget
from abreast.training import checks
from abreast.training.data import Dataset, HeldArrays, Stream
from abreast.training.driver import Driver, Named, Pack, Started
from abreast.training.learning._cross_fitting import halves, keep_outputs, kept_outputs
from abreast.training.learning._examiner import Examiner
from abreast.training.learning._metrics import Metric, Predictions, score
from abreast.training.learning._trials import Trials
from abreast.trees import PyTree, to_host

_BATCHES_IN_FLIGHT = 2


@dataclasses.dataclass
class Validation:
    """The held-out data, each member's rows of it, and each cohort's examiner.

    Attributes:
        cross_fits: whether `predictions` must not come from epochs that their own examples chose.
        first_scores: each metric for the first member of each cohort, before any training.
    """

    dataset: Dataset
    rows: Sequence[np.ndarray] | None
    examiners: list[Examiner]
    metrics: Mapping[str, Metric]
    trials: Trials
    cross_fits: bool
    first_scores: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    _adds_up: bool = False

    @property
    def names(self) -> list[str]:
        """The entries of the history that it fills."""
        return [*(["validation"] if self.examiners[0].loss else []), *self.metrics]

    def prepare(self, driver: Driver, pack: Pack, batch_size: int) -> None:
        """Starts to compile. A set that does not fit whole is cut, first by `batch_size`."""
        if not pack.is_merged:
            driver.warm(self._map(driver, pack, batch_size))
            return
        program = pack.measure_map(self.examiners, pack.common(*self.first_call))
        if program.plan.bytes > driver.lanes.budget:  # alone, a member may fit the set whole
            raise OverBudget("The padded members do not fit.")
        driver.warm(program)

    @property
    def first_call(self) -> tuple[PyTree, np.ndarray]:
        """Its data and position."""
        return self.dataset.sample, np.zeros(2, np.uint32)

    def check_metrics(self, driver: Driver) -> None:
        """Tries them on a member of each cohort, so that a bad one costs no training."""
        if not self.metrics:
            return
        firsts = [int(cohort.members[0]) for cohort in driver.cohorts]
        scores: dict[str, dict[int, float]] = {name: {} for name in self.metrics}
        # One member at a time, since each has a copy of its own fold.
        for member, given in self._examine(driver, driver.mask("members", firsts), None, True)[1]:
            for name, metric in self.metrics.items():
                if member == firsts[0]:
                    checks.check_metric_pairs_examples(name, metric, *given)
                scores[name][member] = self._score(name, given, member)
        self.first_scores = {name: [each[i] for i in firsts] for name, each in scores.items()}

    def measure(self, driver: Driver, is_chosen: np.ndarray) -> dict[str, np.ndarray]:
        halved = self.cross_fits and isinstance(self.dataset, HeldArrays)
        losses, predictions = self._examine(driver, is_chosen, None, bool(self.metrics) or halved)
        scores = {name: np.zeros(len(is_chosen)) for name in self.metrics}
        monitor, sign = str(driver.goal.monitor), driver.goal.sign
        if halved and monitor == "validation":
            half_losses = np.stack([self._losses_on(half, driver, is_chosen) for half in (0, 1)], 1)
        for member, given in predictions:
            for name in self.metrics:
                scores[name][member] = self._score(name, given, member)
            if halved:
                each = (
                    half_losses[member]
                    if monitor == "validation"
                    else self._on_halves(monitor, given)
                )
                keep_outputs(driver.ledger, member, given.outputs, sign * each)
        return scores | ({"validation": losses} if self.examiners[0].loss else {})

    def predictions(self, driver: Driver) -> list[Predictions]:
        """Those of each member as the run ends: at its best, if that is kept, and cross-fitted."""
        everyone = np.ones(len(driver.roster), bool)
        found: dict[int, Predictions] = {}
        by_rows: dict[bytes, PyTree] = {}  # so that the members of a fold share one copy of it
        # A stream may reorder its examples, and so has no halves. Its last epoch was not chosen.
        is_last = self.cross_fits and isinstance(self.dataset, Stream)
        _, predictions = self._examine(driver, everyone, driver.is_past_best & (not is_last), True)
        for member, (outputs, data) in predictions:
            rows = b"" if self.rows is None else self.rows[member].tobytes()
            outputs = kept_outputs(driver.ledger, member, outputs)
            found[member] = Predictions(outputs, by_rows.setdefault(rows, data))
        return [found[member] for member in range(len(everyone))]

    def check_stream_adds_up(self) -> None:
        """For a stream of several batches, of which each function sees one at a time."""
        for examiner in dict.fromkeys(self.examiners) if isinstance(self.dataset, Stream) else ():
            needs_all = functools.partial(
                self.trials.needs_whole_set,
                examiner,
                dataset=self.dataset,
                size=self.dataset.examples,
            )
            if examiner.loss and needs_all("loss"):
                raise ValueError(
                    f"`{examiner.loss.argument}` is no mean over examples, so its values on the "
                    "batches of `validation` do not give that of the whole set. Return a mean, "
                    "compute it in `metrics`, or give `validation` as arrays."
                )
            if examiner.predict and needs_all("predict"):
                raise ValueError(
                    "`predict` gives an example an output that depends on the others in its batch, "
                    "so the batches of `validation` would decide the scores. Run the model in "
                    "inference mode, or give `validation` as arrays."
                )
        self._adds_up = True

    def _score(self, name: str, given: Predictions, member: int) -> float:
        def scored(*arrays: PyTree) -> float:
            return score(name, self.metrics[name], Predictions(*arrays), f"member {member}")

        if not np.isfinite(value := scored(*given)):
            checks.check_metric_masks_gaps(name, scored, *given)
        return value

    def _on_halves(self, name: str, given: Predictions) -> np.ndarray:
        """NaN for a half that the metric cannot score, such as one with a single class."""
        found = np.full(2, np.nan)
        for half, rows in enumerate(halves(len(jax.tree.leaves(given)[0]))):
            with (
                contextlib.suppress(ValueError, IndexError, ZeroDivisionError),
                warnings.catch_warnings(action="ignore"),
            ):
                found[half] = score(name, self.metrics[name], _taken(given, rows), "half a fold")
        return found

    def _losses_on(self, half: int, driver: Driver, is_chosen: np.ndarray) -> np.ndarray:
        """A half is repeated to the length of the whole, so that the same program scores it."""

        def repeated(count: int) -> np.ndarray:
            return np.resize(halves(count)[half], count)

        def own_rows(member: int) -> np.ndarray:
            assert self.rows is not None
            return np.asarray(self.rows[member][repeated(len(self.rows[member]))])

        assert isinstance(self.dataset, HeldArrays)
        data, losses = self.dataset.placed, np.zeros(len(is_chosen))
        if self.rows is None:
            on_host = jax.tree.map(to_host, self.dataset.sample)
            data = driver.placement.whole(_taken(on_host, repeated(self.dataset.examples)))
        for started in driver.start_measures(self.examiners, data, 0, is_chosen, None, own_rows):
            losses[started.members] = started.result()[0][:, 0]
        return losses

    def _check_gaps(self, driver: Driver, member: int, number: int, batch: PyTree) -> None:
        """For a member whose loss on that batch, or on the whole set, is not finite."""
        examiner = next(
            e for e, c in zip(self.examiners, driver.cohorts, strict=True) if member in c.members
        )
        rows = None if self.rows is None else self.rows[member]
        examples = len(jax.tree.leaves(batch)[0] if rows is None else rows)
        argument = f"validation[{number}]" if examiner.is_streamed else "validation"

        def loss(arrays: Named, *others: PyTree) -> jax.Array:
            return examiner.score(examiner.roles.ordered(arrays), *others)

        size = min(examples, examiner.loss_batch or examples)
        self.trials.check_gaps(argument, batch, rows, size, examiner.roles, loss)

    def _examine(
        self, driver: Driver, is_chosen: np.ndarray, at_best: np.ndarray | None, predicts: bool
    ) -> tuple[np.ndarray, Iterator[tuple[int, Predictions]]]:
        """The mean loss of each member; and, if it `predicts`, the predictions of the chosen."""
        totals, counts = np.zeros((2, len(is_chosen)))
        outputs: dict[int, list[PyTree]] = collections.defaultdict(list)
        flying: collections.deque[tuple[int, PyTree, list[Started]]] = collections.deque()
        batches = []

        def settle() -> None:
            number, batch, calls = flying.popleft()
            for started in calls:
                losses, predicted, shapes = started.result()
                if losses is not None:
                    values, weights = losses.T.astype(float)
                    totals[started.members] += weights * values
                    counts[started.members] += weights
                    is_lost = ~np.isfinite(values) & ~driver.ledger.failed[started.members]
                    for member in started.members[is_lost][:1]:
                        self._check_gaps(driver, int(member), number, batch)
                for row, member in enumerate(started.members if predicts else ()):
                    outputs[member].append(_own_outputs(predicted, shapes, row))

        with self.dataset.one_pass() as parts:
            for number, (_, batch) in enumerate(parts):
                if number and not self._adds_up:
                    self.check_stream_adds_up()
                calls = driver.start_measures(self.examiners, batch, number, is_chosen, at_best)
                flying.append((number, batch, calls))
                if predicts:
                    batches.append(
                        self.dataset.sample if isinstance(self.dataset, HeldArrays) else batch
                    )
                if len(flying) > _BATCHES_IN_FLIGHT:
                    settle()
        while flying:
            settle()
        data = _joined("validation", batches) if outputs else None

        def predictions(member: int) -> Predictions:
            own = data if self.rows is None else _taken(data, self.rows[member])
            return Predictions(_joined("predict", outputs[member]), own)

        return totals / np.where(counts, counts, 1), (
            (member, predictions(member)) for member in outputs
        )

    def _map(self, driver: Driver, pack: Pack, batch_size: int) -> BlockMap:
        """That of a pack of one cohort, with its examiner's batches made small enough to fit."""
        (cohort,), (number,) = pack.cohorts, pack.numbers
        first, common = self.examiners[number], pack.common(*self.first_call)
        examples = (
            self.dataset.examples if self.rows is None else len(self.rows[int(cohort.members[0])])
        )
        size, over = examples, None
        while True:
            try:
                program = pack.measure_map(self.examiners, common)
                if program.plan.bytes <= driver.lanes.budget:
                    return program
                over = None
            except OverBudget as error:
                over = error
            size = min(batch_size, size // 2)
            if not size or (smaller := self._in_batches(first, size)) is None:
                break
            self.examiners[number] = smaller
        if over is None:  # it was only the device's memory that looked too small
            return program
        over.add_note(
            "A `validation` set is cut to fit only for a mean over examples, "
            "and a `predict` that takes each by itself."
        )
        raise over

    def _in_batches(self, examiner: Examiner, size: int) -> Examiner | None:
        """One that takes at most `size` examples at once, where that changes no result."""
        if isinstance(self.dataset, Stream) or examiner.loss_batch:
            return None
        smaller = examiner
        if examiner.loss and not self.trials.needs_whole_set(examiner, "loss", self.dataset, size):
            smaller = dataclasses.replace(smaller, loss_batch=size)
        if examiner.predict and not self.trials.needs_whole_set(
            examiner, "predict", self.dataset, size
        ):
            size = min(size, examiner.predict_batch or size)
            smaller = dataclasses.replace(smaller, predict_batch=size)
        return None if smaller is examiner else smaller


def _own_outputs(outputs: PyTree, shapes: Sequence[Sequence[np.ndarray]], row: int) -> PyTree:
    """That row of a block's, without the padding of a pack."""
    arrays, tree = jax.tree.flatten(outputs)
    corners = [tuple(slice(sizes[row]) for sizes in shape) for shape in shapes]
    return jax.tree.unflatten(tree, [x[row][at] for x, at in zip(arrays, corners, strict=True)])


def _taken(tree: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)


def _joined(argument: str, parts: Sequence[PyTree]) -> PyTree:
    def join(*arrays: jax.Array) -> np.ndarray:
        if len({array.shape[1:] for array in arrays}) > 1:
            raise ValueError(
                f"`metrics` need the whole validation set as one array, but `{argument}` gives "
                "batches that differ in shape beyond axis 0. Pad them to one length."
            )
        on_host = list(map(to_host, arrays))
        return on_host[0] if len(on_host) == 1 else np.concatenate(on_host)

    return jax.tree.map(join, *parts)
