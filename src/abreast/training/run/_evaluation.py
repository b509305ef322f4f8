"""Scoring members where the host is needed: a stream's batches, predictions and Python metrics."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from abreast import checks
from abreast.mapping import BlockCall
from abreast.training.data import HeldArrays, RowTable, count_of
from abreast.training.pack import Block
from abreast.training.run._cross_fitting import halves
from abreast.training.run._trainer import Started, Trainer
from abreast.training.state import Inputs
from abreast.training.trace import Metric
from abreast.trees import PyTree, describe, is_array, is_number, to_host

BATCHES_IN_FLIGHT = 2


class Predictions(NamedTuple):
    """The outputs of `predict` for some held-out examples, and those examples, on the host."""

    outputs: PyTree
    data: PyTree


def start_evaluation(
    trainer: Trainer,
    is_chosen: np.ndarray,
    at_best: np.ndarray | None = None,
    half: int | None = None,
) -> tuple[list[Started], list[PyTree]]:
    """Starts to score the chosen members on each held-out batch, and gives those of a stream too.

    Args:
        at_best: the members to score with their best weights.
        half: scores that half of each member's examples, repeated to the length of the whole.
    """
    job, dataset, table = trainer.job, trainer.validation, trainer.tables[1]
    assert dataset is not None
    if half is not None and job.validation_rows is not None:
        table = job.placement.whole(_halved(job.validation_rows, half))
    masks = [is_chosen] if at_best is None else [is_chosen & ~at_best, is_chosen & at_best]

    def work(call: BlockCall, block: Block, is_past: bool, inputs: Inputs) -> PyTree:
        state = block.state._replace(arrays=block.state.best) if is_past else block.state
        as_they_are = trainer.history.failed[block.members] | is_past
        return call(state, block.constants, as_they_are, inputs)

    calls: list[Started] = []
    batches, ends = [], [0]
    with dataset.one_pass() as parts:
        for number, (_, batch) in enumerate(parts):
            if number:
                job.check_stream()
            streamed = None if isinstance(dataset, HeldArrays) else batch
            batches += [batch] if streamed is not None and job.predict else []
            for is_past, mask in enumerate(masks):
                for pack, block, rows, done in trainer.blocks_of(mask):
                    call = pack.evaluate(streamed)
                    inputs = pack.inputs(batch, table, (done, number))
                    own = functools.partial(work, call, block, bool(is_past), inputs)
                    calls.append((block.members[rows], rows, trainer.start(call, block, own)))
            ends.append(len(calls))
            if number >= BATCHES_IN_FLIGHT:  # so that a long stream does not pile up on the device
                wait_for(calls[ends[-BATCHES_IN_FLIGHT - 2] : ends[-BATCHES_IN_FLIGHT - 1]])
    return calls, batches


def wait_for(calls: Sequence[Started]) -> None:
    jax.block_until_ready([outcome.result() for *_, outcome in calls])


def mean_losses(members: int, calls: Sequence[Started], found: Sequence[PyTree]) -> np.ndarray:
    """The validation loss of each member, from what those calls gave for its batches."""
    totals, counts = np.zeros((2, members))
    for (own, *_), results in zip(calls, found, strict=True):
        values, weights = results["validate"].T.astype(float)
        totals[own] += weights * values
        counts[own] += weights
    return np.asarray(totals / np.where(counts, counts, 1))


def each_members_predictions(
    trainer: Trainer, calls: Sequence[Started], found: Sequence[PyTree], batches: Sequence[PyTree]
) -> Iterator[tuple[int, Predictions]]:
    """The members of a fold come together, and share one copy of its examples."""
    dataset, rows = trainer.validation, trainer.job.validation_rows
    outputs: dict[int, list[PyTree]] = collections.defaultdict(list)
    for (members, *_), results in zip(calls, found, strict=True):
        for row, member in enumerate(members.tolist() if "predict" in results else ()):
            padded, shapes = results["predict"]
            outputs[member].append(_own_outputs(padded, shapes, row))
    if not outputs:
        return
    data = dataset.on_host if isinstance(dataset, HeldArrays) else _joined("validation", batches)
    fold, start = data, None
    for member in sorted(outputs, key=lambda i: (rows.starts[i] if rows else 0, i)):
        if rows is not None and rows.starts[member] != start:
            fold, start = _taken(data, rows.of_member(member)), rows.starts[member]
        yield member, Predictions(_joined("predict", outputs.pop(member)), fold)


def checked_score(name: str, metric: Metric, given: Predictions, member: int) -> float:
    """A member's score, or a refusal if gaps in the data keep it from being finite."""

    def scored(*arrays: PyTree) -> float:
        return score(name, metric, Predictions(*arrays), f"member {member}")

    if not np.isfinite(value := scored(*given)):
        checks.check_metric_masks_gaps(name, scored, *given)
    return value


def scores_on_halves(name: str, metric: Metric, given: Predictions) -> np.ndarray:
    """NaN for a half that the metric cannot score, such as one with a single class."""
    found = np.full(2, np.nan)
    for half, rows in enumerate(halves(count_of(given))):
        refusals = ValueError, IndexError, ZeroDivisionError
        with contextlib.suppress(*refusals), warnings.catch_warnings(action="ignore"):
            found[half] = score(name, metric, _taken(given, rows), "half a fold")
    return found


def score(name: str, metric: Metric, predictions: Predictions, whose: str) -> float:
    """NaN if the metric refuses outputs that have overflowed, so that other members go on."""
    try:
        value = metric(*jax.tree.map(_read_only, predictions))
    except Exception as error:
        outputs = jax.tree.leaves(predictions.outputs)
        if isinstance(error, ValueError) and not all(np.isfinite(x).all() for x in outputs):
            return np.nan
        error.add_note(f"This was raised for {whose} by metrics[{name!r}](outputs, data).")
        raise
    is_scalar = is_number(value) or (hasattr(value, "__array__") and np.ndim(value) == 0)
    if not is_scalar or not is_array(np.asarray(value)) or np.iscomplexobj(value):
        raise TypeError(
            f"metrics[{name!r}] must return one real number, but for {whose} it gives "
            f"{describe(value)}. Take the mean, or give each part a name of its own."
        )
    return float(value)


def _read_only(array: np.ndarray) -> np.ndarray:
    """So that one metric cannot change what the next one sees."""
    view = array.view()
    view.flags.writeable = False
    return view


def _halved(table: RowTable, half: int) -> np.ndarray:
    indices = table.indices.copy()
    for member in np.unique(table.starts, return_index=True)[1]:
        own = table.of_member(member)
        repeated = np.resize(own[halves(len(own))[half]], len(own))
        indices[table.starts[member] :][: len(own)] = repeated
    return indices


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
