"""Telling one stream of batches from another, by watching it as the run reads it.

Opening a loader once more would move on the counter or the generator by which it shuffles. So that
is done only when what has been seen already differs from the saved run.
"""

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

import jax
import numpy as np

from abreast.training.checkpoint._digests import digest
from abreast.training.data import Stream, as_numeric
from abreast.trees import PyTree, is_inexact, to_host

Batches = Iterable[tuple[int, PyTree]]
_OPENINGS = 12  # a shuffle of two batches begins alike that often in one run of 4,096


class Seen(NamedTuple):
    """What a run has seen of a stream. Its checksums do not depend on the order of examples.

    Attributes:
        first: the checksum of the first batch.
        whole: that of the first complete pass.
        passes: how many were complete.
        batches: how many the longest pass has had.
        is_shuffled: whether a pass has begun with another batch.
        is_varied: whether a pass has held other examples, as random crops do.
    """

    first: int
    whole: int = 0
    passes: int = 0
    batches: int = 0
    is_shuffled: bool = False
    is_varied: bool = False


class WatchedStream(Stream):
    """Stands in for a stream, and notes what it gives.

    Args:
        given: the user's object, which `stream` reads.
    """

    def __init__(self, argument: str, stream: Stream, given: Iterable[PyTree]) -> None:
        self.sample, self.examples, self.columns = stream.sample, stream.examples, stream.columns
        self._argument, self._stream, self._given = argument, stream, given
        self.gaps, self._first = stream.gaps, _checksum(stream.sample)
        self.seen = Seen(self._first)
        self._saved: Seen | None = None  # until a pass has been compared with it
        self._surprise: tuple[Seen, int] | None = None

    @property
    def is_computed(self) -> bool:
        """Whether it holds floats from JAX, which may round otherwise on another backend."""
        return any(isinstance(x, jax.Array) and is_inexact(x) for x in jax.tree.leaves(self.sample))

    def list_digest(self) -> str | None:
        """A hash of all batches, if they are host arrays in a plain list."""
        if type(self._given) is not list or self.is_computed:
            return None
        leaves = (x for batch in self._opened() for x in jax.tree.leaves(batch))
        return digest(leaves, is_by_value=True)

    def resumes(self, saved: Seen) -> bool:
        """Goes on from what the saved run saw, and says whether this can be the same stream."""
        self.seen = self._saved = saved
        if saved.first == self._first or isinstance(self._given, Iterator):
            return True
        if not saved.passes:
            return not self._always_begins_with(self._first)
        if saved.passes > 1 and not (saved.is_shuffled or saved.is_varied):
            return sum(map(_checksum, self._opened())) == saved.whole
        return True

    def has_changed(self) -> bool:
        """Whether the first whole pass since the resume has shown it to be another stream."""
        if self._surprise is None:
            return False
        (saved, first), self._surprise = self._surprise, None
        # One saved pass does not show whether every pass holds other examples.
        return saved.passes > 1 or self._always_gives(first)

    @contextlib.contextmanager
    def one_pass(self, skip: int = 0) -> Iterator[Batches]:
        with self._stream.one_pass(skip) as batches:
            yield self._noted(batches, skip)

    def stretch(self, start: int, stop: int) -> AbstractContextManager[Batches]:
        return self._stream.stretch(start, stop)

    def _noted(self, batches: Batches, skip: int) -> Iterator[tuple[int, PyTree]]:
        checksums = []
        for count, batch in enumerate(batches, skip + 1):
            self.seen = self.seen._replace(batches=max(count, self.seen.batches))
            yield batch
            if not skip and not self.seen.is_varied:
                checksums.append(_checksum(batch[1]))
        if checksums:
            self._note_pass(checksums[0], sum(checksums))

    def _note_pass(self, first: int, whole: int) -> None:
        seen, saved, self._saved = self.seen, self._saved, None
        if saved is not None and saved.passes and whole != saved.whole:
            self._surprise = saved, whole
        self.seen = seen._replace(
            whole=seen.whole if seen.passes else whole,
            passes=seen.passes + 1,
            is_shuffled=seen.is_shuffled or first != seen.first,
            is_varied=bool(seen.passes) and whole != seen.whole,
        )

    def _always_begins_with(self, first: int) -> bool:
        return all(_checksum(next(self._opened(), ())) == first for _ in range(_OPENINGS))

    def _always_gives(self, whole: int) -> bool:
        return sum(map(_checksum, self._opened())) == whole

    def _opened(self) -> Iterator[PyTree]:
        return (as_numeric(self._argument, batch, self._stream.columns) for batch in self._given)


def _checksum(batch: PyTree) -> int:
    """The sum of a CRC-32 of each example, as JAX sees it."""
    checksums: list[int] = []
    for leaf in map(to_host, jax.tree.leaves(batch)):
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
        rows = np.ascontiguousarray(leaf, dtype).reshape(len(leaf), -1).view(np.uint8)
        checksums = list(map(zlib.crc32, rows, checksums or [0] * len(rows)))
    return sum(checksums)
