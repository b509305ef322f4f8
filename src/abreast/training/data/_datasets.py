"""The two forms of data: arrays held whole, and batches read as they are needed."""

import contextlib
import dataclasses
import functools
import itertools
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import jax
import numpy as np

from abreast.checks import rows_with_gaps
from abreast.training.data._conversion import Columns, as_numeric, columns_of
from abreast.training.data._examples import count_examples
from abreast.training.data._lists import is_stream
from abreast.training.state import Placement, in_callers_settings
from abreast.trees import PyTree, to_host

_PREFETCHED = 2
_KEPT_WITH_GAPS = 16  # batches of a pass
# How many examples there are, and their arrays on the devices.
Batch = tuple[int, PyTree]
# What some data is called, that data, and those of its examples that have a NaN or an infinity.
Gaps = tuple[str, PyTree, np.ndarray]


class HeldArrays:
    """All examples at once. `sample` is the arrays as given, and `placed` is on the devices.

    `columns` names the columns of its tables. Those that are given decide their order.
    """

    def __init__(
        self, argument: str, data: PyTree, placement: Placement, columns: Columns | None = None
    ) -> None:
        self.columns: Columns = {**columns_of(data), **(columns or {})}
        self.sample = as_numeric(argument, data, columns)
        self.examples = count_examples(argument, self.sample)
        self._argument, self.placed = argument, placement.examples(self.sample)

    @functools.cached_property
    def on_host(self) -> PyTree:
        return jax.tree.map(to_host, self.sample)

    @functools.cached_property
    def gaps(self) -> list[Gaps]:
        return [(self._argument, self.sample, rows_with_gaps(self.sample))]

    def one_pass(self) -> AbstractContextManager[Iterable[Batch]]:
        return contextlib.nullcontext([(self.examples, self.placed)])


@dataclasses.dataclass
class _Pass:
    """One reading of a stream. It is spoiled once another may have moved its iterator."""

    iterator: Iterator[PyTree]
    has_gone_on: bool = False  # past the first batch
    is_spoiled: bool = False


class Stream:
    """Batches, which a thread reads ahead. `sample` is the first, and `examples` its length.

    `columns` names the columns of its tables: those that are given, or else those that come first.
    Held-out batches are told of the `training` stream, since the two may share an iterator, as
    those of a PyTorch loader with persistent workers do.

    Attributes:
        drops_last: whether a last batch that is shorter than the first is left out.
        gaps: those in the first few batches of the latest pass that have any.
    """

    def __init__(
        self,
        argument: str,
        data: Iterable[PyTree],
        placement: Placement,
        columns: Columns | None = None,
        training: "Stream | None" = None,
    ) -> None:
        self._given_columns: Columns = columns or {}
        self.columns, self.drops_last, self.gaps = self._given_columns, False, list[Gaps]()
        self._argument, self._data, self._placement = argument, data, placement
        # The latest pass of this stream and of its partner, by argument.
        self._passes: dict[str, _Pass] = {} if training is None else training._passes
        self._cursor: tuple[int, Iterator[tuple[int, PyTree]]] | None = None
        self._started: _Pass | None = None  # a pass that has given only `sample`
        self._has_same_source = training is not None and training._data is data
        if training is not None and self._has_same_source:
            if isinstance(data, Iterator):
                raise ValueError(
                    f"`{training._argument}` and `{argument}` are one iterator, so each would take "
                    "the other's batches. Give a list of the batches, or an iterator for each."
                )
            self.sample: PyTree = training.sample
            self.columns = training.columns
        else:
            self._started = self._new_pass()
            if not (first := list(itertools.islice(self._started.iterator, 1))):
                raise ValueError(f"`{argument}` has no batches.")
            self.sample = self._copied(0, first[0])
        self.examples = count_examples(f"{argument}[0]", self.sample)

    def one_pass(self, skip: int = 0) -> AbstractContextManager[Iterable[Batch]]:
        return _read_ahead(self._checked(itertools.islice(self._numbered(), skip, None)))

    def stretch(self, start: int, stop: int) -> AbstractContextManager[Iterable[Batch]]:
        """Those batches of the stream, which starts again whenever it ends."""
        cursor, self._cursor = self._cursor, None
        if cursor is None or cursor[0] > start:
            if self._started is None and isinstance(self._data, Iterator):
                raise ValueError(
                    f"`{self._argument}` is a one-shot iterator that is past batch {start}, so the "
                    "run cannot go on from there. Give an object whose __iter__ starts again."
                )
            cursor = 0, itertools.chain.from_iterable(self._numbered() for _ in itertools.count())
        position, batches = cursor

        def read() -> Iterator[Batch]:
            yield from self._checked(itertools.islice(batches, start - position, stop - position))
            self._cursor = stop, batches

        return _read_ahead(read())

    def _new_pass(self) -> _Pass:
        new = _Pass(iter(self._data))
        for argument, other in list(self._passes.items()):
            # A generator may hide a shared iterator, and a pass that just began is cheap to redo.
            may_share = self._has_same_source and not other.has_gone_on
            if argument != self._argument and (other.iterator is new.iterator or may_share):
                other.is_spoiled = True
        self._passes[self._argument] = new
        return new

    def _numbered(self) -> Iterator[tuple[int, PyTree]]:
        """The batches of one pass. A short one may have to wait, to see whether it is the last."""
        waiting: list[tuple[int, PyTree]] = []
        for number, batch in self._all_numbered():
            yield from waiting
            waiting = []
            if self.drops_last:
                batch = self._copied(number, batch)
                if count_examples(f"{self._argument}[{number}]", batch) < self.examples:
                    waiting = [(number, batch)]
                    continue
            yield number, batch

    def _all_numbered(self) -> Iterator[tuple[int, PyTree]]:
        current, self._started, count = self._started, None, 0
        if current is None or current.is_spoiled:
            current = self._new_pass()
        else:
            yield 0, self.sample
            count = 1
        batches = current.iterator
        while True:
            if current.is_spoiled:
                current = self._new_pass()
                batches = itertools.islice(current.iterator, count, None)
            current.has_gone_on = True
            if not (found := list(itertools.islice(batches, 1))):
                break
            yield count, found[0]
            count += 1
        if not count:
            raise ValueError(
                f"`{self._argument}` gave no batches when read again; it must restart, or be "
                "long enough."
            )

    def _checked(self, batches: Iterable[tuple[int, PyTree]]) -> Iterator[Batch]:
        self.gaps.clear()
        for number, given in batches:
            where, batch = f"{self._argument}[{number}]", self._copied(number, given)
            examples, leaves = count_examples(where, batch), jax.tree.leaves(batch)
            is_near = self._placement.has_threads or isinstance(leaves[0], np.ndarray)
            if is_near and len(self.gaps) < _KEPT_WITH_GAPS and len(rows := rows_with_gaps(batch)):
                self.gaps.append((where, batch, rows))
            yield examples, self._placement.whole(batch)

    def _copied(self, number: int, batch: PyTree) -> PyTree:
        """As arrays of our own, since a loader may refill its buffers while we read ahead."""
        where, own = f"{self._argument}[{number}]", columns_of(batch)
        self.columns = {**own, **self.columns}
        batch = as_numeric(where, batch, self.columns)
        for path in own.keys() - self._given_columns.keys():
            if len(own[path]) > len(self.columns[path]):
                added = [name for name in own[path] if name not in self.columns[path]]
                raise ValueError(
                    f"{where}{path} has the columns {added}, which the first batch lacks. Give all "
                    "batches the same columns."
                )
        return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)


Dataset = HeldArrays | Stream


def opened_dataset(
    argument: str,
    data: PyTree,
    is_read_again: bool,
    is_cut: bool,
    placement: Placement,
    columns: Columns | None = None,
    training: Dataset | None = None,
) -> Dataset:
    """`is_cut` says whether the caller asked for batches or rows of it.

    The columns of its tables are matched by name to `columns`. Held-out data is given the
    `training` data, which it may share a loader with.
    """
    if not is_stream(argument, data, is_cut, None if training is None else training.sample):
        return HeldArrays(argument, data, placement, columns)
    if isinstance(data, Iterator) and is_read_again:
        raise ValueError(
            f"`{argument}` is a one-shot iterator, which would be empty in the second epoch. "
            "Give a list, or an object whose __iter__ starts again."
        )
    partner = training if isinstance(training, Stream) else None
    return Stream(argument, data, placement, columns, partner)


@contextlib.contextmanager
def _read_ahead(batches: Iterator[Batch]) -> Iterator[Iterable[Batch]]:
    ready: queue.Queue[Batch | BaseException | None] = queue.Queue(_PREFETCHED)
    is_closed = threading.Event()

    def read() -> None:
        try:
            for batch in batches:
                ready.put(batch)
                if is_closed.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    def received() -> Iterator[Batch]:
        while (batch := ready.get()) is not None:
            if isinstance(batch, BaseException):
                raise batch
            yield batch

    reader = threading.Thread(target=in_callers_settings(), args=[read], daemon=True)
    reader.start()
    try:
        yield received()
    finally:
        is_closed.set()
        while not ready.empty():  # frees a reader that waits for room
            ready.get()
    reader.join()  # or it could take a batch from the next pass over the same iterator
