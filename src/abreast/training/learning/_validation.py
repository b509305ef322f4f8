"""Scoring members after an epoch: the validation loss, and the predictions that metrics take."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from abreast.mapping import BlockMap, OverBudget
from abreast.support import warn
from abreast.training.data import Dataset, HeldArrays
from abreast.training.driver import Driver, Pack, Started
from abreast.training.learning._examiner import Examiner
from abreast.training.learning._metrics import Metric, Predictions, score
from abreast.training.learning._pitfalls import warn_of_broadcasting
from abreast.trees import PyTree, to_host

_BATCHES_IN_FLIGHT = 2


@dataclasses.dataclass
class Validation:
    """The held-out data, each member's rows of it, and each cohort's examiner.

    Attributes:
        first_scores: each metric for the first member of each cohort, before any training.
    """

    dataset: Dataset
    rows: Sequence[np.ndarray] | None
    examiners: list[Examiner]
    metrics: Mapping[str, Metric]
    first_scores: dict[str, list[float]] = dataclasses.field(default_factory=dict)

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
                scores[name][member] = score(name, metric, given, f"member {member}")
                if member == firsts[0]:
                    warn_of_broadcasting(name, metric, given, scores[name][member])
        self.first_scores = {name: [each[i] for i in firsts] for name, each in scores.items()}

    def measure(self, driver: Driver, is_chosen: np.ndarray) -> dict[str, np.ndarray]:
        losses, predictions = self._examine(driver, is_chosen, None, bool(self.metrics))
        scores = {name: np.zeros(len(is_chosen)) for name in self.metrics}
        for member, given in predictions:
            for name, metric in self.metrics.items():
                scores[name][member] = score(name, metric, given, f"member {member}")
        return scores | ({"validation": losses} if self.examiners[0].loss else {})

    def predictions(self, driver: Driver) -> list[Predictions]:
        """Those of each member as the run ends: at its best, if that is kept."""
        everyone = np.ones(len(driver.roster), bool)
        found: dict[int, Predictions] = {}
        by_rows: dict[bytes, PyTree] = {}  # so that the members of a fold share one copy of it
        _, predictions = self._examine(driver, everyone, driver.is_past_best, True)
        for member, (outputs, data) in predictions:
            rows = b"" if self.rows is None else self.rows[member].tobytes()
            found[member] = Predictions(outputs, by_rows.setdefault(rows, data))
        return [found[member] for member in range(len(everyone))]

    def _examine(
        self, driver: Driver, is_chosen: np.ndarray, at_best: np.ndarray | None, predicts: bool
    ) -> tuple[np.ndarray, Iterator[tuple[int, Predictions]]]:
        """The mean loss of each member; and, if it `predicts`, the predictions of the chosen."""
        totals = np.zeros(len(is_chosen))
        outputs: dict[int, list[PyTree]] = collections.defaultdict(list)
        flying: collections.deque[tuple[int, list[Started]]] = collections.deque()
        seen, batches = 0, []

        def settle() -> None:
            examples, calls = flying.popleft()
            for started in calls:
                losses, predicted, shapes = started.result()
                if losses is not None:
                    totals[started.members] += examples * losses.astype(float)
                for row, member in enumerate(started.members if predicts else ()):
                    outputs[member].append(_own_outputs(predicted, shapes, row))

        with self.dataset.one_pass() as parts:
            for number, (examples, batch) in enumerate(parts):
                calls = driver.start_measures(self.examiners, batch, number, is_chosen, at_best)
                flying.append((examples, calls))
                seen += examples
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

        return totals / seen, ((member, predictions(member)) for member in outputs)

    def _map(self, driver: Driver, pack: Pack, batch_size: int) -> BlockMap:
        """That of a pack of one cohort, with its examiner's batches made small enough to fit."""
        (cohort,), (number,) = pack.cohorts, pack.numbers
        first, common = self.examiners[number], pack.common(*self.first_call)
        examples = (
            self.dataset.examples if self.rows is None else len(self.rows[int(cohort.members[0])])
        )
        size, may_cut = examples, isinstance(self.dataset, HeldArrays) and not first.loss_batch
        while True:
            try:
                program = pack.measure_map(self.examiners, common)
                if program.plan.bytes <= driver.lanes.budget or not may_cut or size == 1:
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
        return program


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
