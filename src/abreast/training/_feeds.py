"""The two forms of data: arrays held whole, and batches read as they are needed."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from abreast.training._data import count_examples
from abreast.trees import PyTree, from_host, is_array, to_host

_PREFETCHED = 2


class Feed:
    """Hands out an epoch in parts: all arrays at once, or one batch at a time.

    Attributes:
        sample: the first part, on the host.
    """

    def __init__(
        self, argument: str, data: Any, epochs: int, prefers_arrays: bool, sharding: Any
    ) -> None:
        self.argument, self._data, self._sharding = argument, data, sharding
        self.is_stream = _is_stream(argument, data, prefers_arrays)
        self._started: Iterator[PyTree] | None = None
        if not self.is_stream:
            self.sample, self._whole = data, (count_examples(argument, data), self._placed(data))
            return
        if isinstance(data, Iterator) and epochs > 1:
            raise ValueError(
                f"`{argument}` is a one-shot iterator, which would be empty in the second epoch. "
                "Give a list, or an object whose __iter__ starts again."
            )
        batches = iter(data)
        if not (first := list(itertools.islice(batches, 1))):
            raise ValueError(f"`{argument}` has no batches.")
        self.sample = _copied(first[0])
        self._started = itertools.chain([self.sample], batches)
        count_examples(f"{argument}[0]", self.sample)

    @contextlib.contextmanager
    def parts(self, skip: int = 0) -> Iterator[Iterable[tuple[int, PyTree]]]:
        """Each part with its number of examples. A thread reads ahead until the block ends."""
        if not self.is_stream:
            yield [self._whole][skip:]
            return
        batches, self._started = self._started or iter(self._data), None
        ready: queue.Queue[Any] = queue.Queue(_PREFETCHED)
        is_closed = threading.Event()

        def read() -> None:
            try:
                for part in self._checked(batches, skip):
                    ready.put(part)
                    if is_closed.is_set():
                        return
                ready.put(None)
            except BaseException as error:
                ready.put(error)

        def received() -> Iterator[tuple[int, PyTree]]:
            while (part := ready.get()) is not None:
                if isinstance(part, BaseException):
                    raise part
                yield part

        threading.Thread(target=read, daemon=True).start()
        try:
            yield received()
        finally:
            is_closed.set()
            while not ready.empty():  # frees a reader that waits for room
                ready.get()

    def _checked(self, batches: Iterator[PyTree], skip: int) -> Iterator[tuple[int, PyTree]]:
        number = -1
        for number, batch in enumerate(batches):
            if number >= skip:
                batch = _copied(batch)
                yield count_examples(f"{self.argument}[{number}]", batch), self._placed(batch)
        if number < 0:
            raise ValueError(f"`{self.argument}` gave no batches when read again; it must restart.")

    def _placed(self, tree: PyTree) -> PyTree:
        if self._sharding is None:
            return jax.device_put(tree)
        return jax.tree.map(lambda x: from_host(to_host(x), x, self._sharding), tree)


def _copied(batch: PyTree) -> PyTree:
    """As arrays of our own, since a loader may refill its buffers while we read ahead."""

    def copy(x: Any) -> Any:
        is_mutable = hasattr(x, "__array__") and not isinstance(x, jax.Array)
        return np.asarray(x).copy() if is_mutable else x

    return jax.tree.map(copy, batch)


def _is_stream(argument: str, data: Any, prefers_arrays: bool) -> bool:
    if type(data) is list:
        # `[x, y]` is one pytree if it cannot be batches, or if it is to be cut into batches.
        if data and all(map(is_array, data)):
            if prefers_arrays or len({(x.shape[1:], x.dtype) for x in data}) > 1:
                return False
            if len(data) in (2, 3) and len({x.shape for x in data}) == 1:
                raise ValueError(
                    f"`{argument}` is a list of {len(data)} like arrays, which could be inputs and "
                    "targets, or batches. Give (x, y) for the first, or [(a,), (b,)] for batches."
                )
        return True
    is_leaf = not jax.tree_util.is_tree_node(type(data)) and not hasattr(data, "__array__")
    return is_leaf and isinstance(data, Iterable) and not isinstance(data, str | bytes)
