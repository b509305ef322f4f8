"""The one place where a `Job` is built."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from abreast.mapping._job import Feed, Job, Piece, Reduction, Result, Task
from abreast.trees import take_rows


class Input(NamedTuple):
    """An array that a program reads. `axes` and `rows` are as for a `Feed`."""

    array: jax.Array
    axes: tuple[int | None, ...] = (None,)
    rows: tuple[int, ...] | None = None

    @property
    def axis(self) -> int | None:
        return self.axes[0]

    def only_row(self) -> jax.Array:
        """What the one member that reads it sees."""
        if self.axis is None:
            return self.array
        row: jax.Array = take_rows(self.array, self.rows or (0,), self.axis)
        return jnp.squeeze(row, self.axis)


class Work(NamedTuple):
    """A `Task` that still holds its arrays."""

    program: Jaxpr
    sizes: tuple[int, ...]
    inputs: Sequence[Input]
    reductions: Sequence[tuple[Reduction, ...]]
    first_member: int = 0


def build_job(
    works: Sequence[Work], results: Sequence[Result] | None = None, axis_name: Hashable = None
) -> tuple[Job, list[jax.Array]]:
    """The job, and its sources: the arrays of the inputs in order, each once.

    With no `results`, there is one for each output of the only program.
    """
    sources = {id(item.array): item.array for work in works for item in work.inputs}
    numbers = {identity: i for i, identity in enumerate(sources)}
    tasks = []
    for program, sizes, inputs, reductions, first_member in works:
        feeds = tuple(Feed(numbers[id(array)], axes, rows) for array, axes, rows in inputs)
        tasks.append(Task(program, sizes, feeds, tuple(reductions), first_member))
    if results is None:
        outputs = enumerate(works[0].reductions)
        results = [Result((Piece(0, i),), "sum" if "sum" in how else 0) for i, how in outputs]
    types = tuple(map(jax.typeof, sources.values()))
    return Job(tuple(tasks), tuple(results), types, axis_name), list(sources.values())
