"""Making one task of kinds that differ only in sizes, numbers and elementwise work."""

from collections.abc import Sequence

import numpy as np
from jax.core import ShapedArray

from abreast.mapping._job import AnyFeed, Job, Joined, Piece, Result, Table, Task
from abreast.programs import Hardware, Staged, shape_of, size_in_bytes, trace, type_of
from abreast.programs.packs import (
    Bounds,
    Candidate,
    SizeClass,
    Sketch,
    padded_shape,
    run_sketches,
    sort_into_packs,
)

_CALLS = 300  # a map cannot know how often it will be called
_MOST_BYTES_REPEATED = 256 << 10  # of an array that only one kind's members share


def pack_job(job: Job, is_differentiable: bool, hardware: Hardware) -> tuple[Job, str]:
    """The job with a task for each pack, and what keeps its tasks apart."""
    if any(any(job.split_of(task)) for task in job.tasks):
        return job, "their arrays split the members over devices"
    if any(task.program.effects for task in job.tasks):  # whose order must stay the loop's
        return job, "the function has effects, such as printing"
    candidates = [_candidate(job, number, is_differentiable) for number in range(len(job.tasks))]
    packs, apart = sort_into_packs(candidates, hardware, is_tight=True, copies=2 * _CALLS)
    tasks = [
        _packed([job.tasks[k] for k in kinds], [candidates[k].sketches[0] for k in kinds], bounds)
        for kinds, bounds in packs
    ]
    results = tuple(_from_packs(result, job, packs) for result in job.results)
    return job._replace(tasks=tuple(tasks), results=results), apart


def _candidate(job: Job, number: int, is_differentiable: bool) -> Candidate:
    def use(feed: AnyFeed, size: int) -> object:
        return feed if feed.axes == (None,) and size > _MOST_BYTES_REPEATED else None

    task = job.tasks[number]
    sketch = Sketch.of(Staged(task.program, [], list(task.program.outvars)), is_differentiable)
    joined = tuple(result.pieces[number].output for result in job.results if len(result.pieces) > 1)
    uses = tuple(map(use, task.feeds, map(size_in_bytes, task.program.invars)))
    key = task.reductions, joined, uses
    return Candidate([sketch], [_CALLS], task.members, task.first_member, key)


def _packed(kinds: Sequence[Task], sketches: Sequence[Sketch], bounds: Bounds) -> Task:
    if len(kinds) == 1:
        return kinds[0]
    counts = tuple(kind.members for kind in kinds)
    feeds: list[AnyFeed] = [Table(np.repeat(np.arange(len(kinds), dtype=np.int32), counts), (0,))]
    types = [ShapedArray((), np.dtype(np.int32))]
    inputs = zip(*(kind.program.invars for kind in kinds), strict=True)
    for parts, atoms in zip(zip(*(kind.feeds for kind in kinds), strict=True), inputs, strict=True):
        shape = padded_shape(map(shape_of, atoms), bounds)
        is_shared = parts[0].axes == (None,) and len(set(parts)) == 1
        feeds.append(parts[0] if is_shared else Joined(parts, counts, shape))
        types.append(type_of(atoms[0]).update(shape=shape, weak_type=False))
    derivatives = np.inf if sketches[0].outline.is_differentiated else 0
    program, tables = trace(
        lambda kind, *arrays: run_sketches(sketches, kind, bounds, derivatives, *arrays), types
    )
    feeds += [Table(np.asarray(table), (None,)) for table in tables]
    return Task(program, (sum(counts),), tuple(feeds), kinds[0].reductions, kinds[0].first_member)


def _from_packs(result: Result, job: Job, classes: Sequence[SizeClass]) -> Result:
    pieces, by_kind = [], {piece.task: piece for piece in result.pieces}
    for number, (kinds, _) in enumerate(classes):
        own = [by_kind[kind] for kind in kinds if kind in by_kind]
        if len(own) == len(kinds):
            members = own[0].members and tuple(m for piece in own for m in piece.members or ())
            pieces.append(Piece(number, own[0].output, members))
        elif own:  # an array of the modules that one kind returns
            (piece,) = own
            start = sum(job.tasks[kind].members for kind in kinds[: kinds.index(piece.task)])
            task = job.tasks[piece.task]
            shape = task.members, *shape_of(task.program.outvars[piece.output])
            pieces.append(Piece(number, piece.output, corner=(start, shape)))
    return result._replace(pieces=tuple(pieces))
