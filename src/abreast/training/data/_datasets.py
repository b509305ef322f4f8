"""The two forms of data: arrays held whole, and batches read as they are needed."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import jax
import numpy as np

from abreast.training.data._conversion import Columns, as_numeric, columns_of
from abreast.training.data._examples import count_examples
from abreast.training.driver import Placement, in_callers_settings
from abreast.trees import PyTree, is_array

_PREFETCHED = 2
# How many examples there are, and their arrays on the devices.
Batch = tuple[int, PyTree]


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
        self.placed = placement.whole(self.sample)

    def one_pass(self) -> AbstractContextManager[Iterable[Batch]]:
        return contextlib.nullcontext([(self.examples, self.placed)])


class Stream:
    """Batches, which a thread reads ahead. `sample` is the first, and `examples` its length.

    `columns` names the columns of its tables: those that are given, or else those that come first.
    """

    def __init__(
        self,
        argument: str,
        data: Iterable[PyTree],
        placement: Placement,
        columns: Columns | None = None,
    ) -> None:
        self.columns: Columns = columns or {}
        self._argument, self._data, self._placement = argument, data, placement
        batches = iter(data)
        if not (first := list(itertools.islice(batches, 1))):
            raise ValueError(f"`{argument}` has no batches.")
        self.sample = self._copied(0, first[0])
        self.examples = count_examples(f"{argument}[0]", self.sample)
        self._started: Iterator[PyTree] | None = itertools.chain([self.sample], batches)
        self._cursor: tuple[int, Iterator[tuple[int, PyTree]]] | None = None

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

    def _numbered(self) -> Iterator[tuple[int, PyTree]]:
        batches, self._started = self._started or iter(self._data), None
        number = -1
        for number, batch in enumerate(batches):
            yield number, batch
        if number < 0:
            raise ValueError(
                f"`{self._argument}` gave no batches when read again; it must restart, or be "
                "long enough."
            )

    def _checked(self, batches: Iterable[tuple[int, PyTree]]) -> Iterator[Batch]:
        for number, given in batches:
            batch = self._copied(number, given)
            yield count_examples(f"{self._argument}[{number}]", batch), self._placement.whole(batch)

    def _copied(self, number: int, batch: PyTree) -> PyTree:
        """As arrays of our own, since a loader may refill its buffers while we read ahead."""
        self.columns = {**columns_of(batch), **self.columns}
        batch = as_numeric(f"{self._argument}[{number}]", batch, self.columns)
        return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)


Dataset = HeldArrays | Stream


def opened_dataset(
    argument: str,
    data: PyTree,
    is_read_again: bool,
    is_cut: bool,
    placement: Placement,
    columns: Columns | None = None,
) -> Dataset:
    """`is_cut` says whether the caller asked for batches or rows of it.

    The columns of its tables are matched by name to `columns`.
    """
    if not is_stream(argument, data, is_cut):
        return HeldArrays(argument, data, placement, columns)
    if isinstance(data, Iterator) and is_read_again:
        raise ValueError(
            f"`{argument}` is a one-shot iterator, which would be empty in the second epoch. "
            "Give a list, or an object whose __iter__ starts again."
        )
    return Stream(argument, data, placement, columns)


def is_stream(argument: str, data: PyTree, is_cut: bool) -> bool:
    if type(data) is not list:
        is_leaf = not jax.tree_util.is_tree_node(type(data)) and not hasattr(data, "__array__")
        return is_leaf and isinstance(data, Iterable) and not isinstance(data, str | bytes)
    if not data or not all(hasattr(item, "__array__") for item in data):
        return True
    # `[x, y]` is one pytree if it cannot be batches, or if it is to be cut into batches.
    if not all(map(is_array, data)):
        return len(set(map(np.ndim, data))) == 1 and not (is_cut and argument == "data")
    if is_cut or len({(x.shape[1:], x.dtype) for x in data}) > 1:
        return False
    if len(data) in (2, 3) and len({x.shape for x in data}) == 1:
        raise ValueError(
            f"`{argument}` is a list of {len(data)} like arrays, which could be inputs and "
            "targets, or batches. Give (x, y) for the first, or [(a,), (b,)] for batches."
        )
    return True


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

    threading.Thread(target=in_callers_settings(), args=[read], daemon=True).start()
    try:
        yield received()
    finally:
        is_closed.set()
        while not ready.empty():  # frees a reader that waits for room
            ready.get()
