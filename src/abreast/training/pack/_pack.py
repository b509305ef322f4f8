"""Packs: the groups that run one program, with their arrays padded to one shape."""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from abreast.programs import Staged
from abreast.programs.packs import (
    Bounds,
    Candidate,
    SizeClass,
    Sketch,
    in_turns,
    padded_shape,
    run_sketches,
    sort_into_packs,
    without_padding,
)
from abreast.training.data import Stream, count_of
from abreast.training.state import Constants, Named, State
from abreast.training.trace import Batches, Group, Job
from abreast.trees import PyTree, positions_of_equals

# The outline of each trace, which is found only once.
_Sketches = dict[Staged, Sketch]


@dataclasses.dataclass(frozen=True, eq=False)
class Pack:
    """Groups whose programs run as one. A group that stays apart is a pack of one.

    Attributes:
        bounds: the padded length of the axes that differ between the groups.
        pads_batches: whether batches of every size, short ones too, run one padded program.
    """

    groups: Sequence[Group]
    bounds: Bounds
    pads_batches: bool
    sketches: _Sketches

    @property
    def is_merged(self) -> bool:
        return len(self.groups) > 1

    @functools.cached_property
    def members(self) -> np.ndarray:
        return np.concatenate([group.members for group in self.groups])

    @functools.cached_property
    def types(self) -> tuple[State, Constants]:
        """Those of one padded member."""
        if not self.is_merged:
            return self.groups[0].types

        def padded(*types: jax.ShapeDtypeStruct) -> PyTree:
            return types[0].update(shape=self.padded_shape(t.shape for t in types))

        state, constants = jax.tree.map(padded, *(group.types for group in self.groups))
        return state, constants._replace(place=jax.ShapeDtypeStruct((), np.int32))

    def padded_shape(self, shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
        """That of a value which has one of these shapes in each group."""
        return padded_shape(shapes, self.bounds)

    def call(
        self, name: str, place: jax.Array | None, *args: PyTree, is_last: bool | jax.Array = False
    ) -> PyTree:
        """Runs a program of the group at `place` on padded arguments, inside a trace.

        `is_last` picks its variant for a short last batch. It may be traced if `pads_batches`.
        """
        programs = [group.programs[name] for group in self.groups]
        if place is None:
            return programs[0].variants[-1 if is_last else 0](*args)
        is_differentiated, bounds = programs[0].is_differentiated, self.bounds

        def sketches(variant: int) -> list[Sketch]:
            traces = (program.variants[variant] for program in programs)
            return [_sketch(self.sketches, each, is_differentiated) for each in traces]

        if isinstance(is_last, bool):
            chosen = sketches(-1 if is_last else 0)
        else:
            chosen, bounds = in_turns(sketches(0), sketches(-1), bounds)
            place = 2 * place + is_last.astype(place.dtype)
        return run_sketches(chosen, place, bounds, int(is_differentiated), *args)

    def are_finite(self, place: jax.Array | None, arrays: Named) -> jax.Array:
        """Whether the weights among the padded arrays of the group at `place` are."""
        # Arrays of one shape share a reduction, since each would be two more kernels to compile.
        by_shapes: dict[tuple[tuple[int, ...], ...], jax.Array] = {}
        for name in self.groups[0].roles.named("weight"):
            shapes = tuple(group.types[0].arrays[name].shape for group in self.groups)
            bad = ~jnp.isfinite(arrays[name])
            by_shapes[shapes] = by_shapes[shapes] | bad if shapes in by_shapes else bad
        flags = [
            (bad if place is None else without_padding(bad, shapes, place)).any()
            for shapes, bad in by_shapes.items()
        ]
        return ~jnp.array(flags, bool).any()

    def for_batch(self, argument: str, batch: PyTree) -> "Pack":
        """The same pack, with programs for that batch of the stream of that name."""

        def retraced(group: Group) -> Group:
            assert group.for_batch is not None
            programs = {**group.programs, **group.for_batch(argument, batch)}
            batches = Batches.of(count_of(batch)) if argument == "data" else group.batches
            return dataclasses.replace(group, programs=programs, batches=batches)

        return dataclasses.replace(self, groups=list(map(retraced, self.groups)))


def pack_groups(job: Job, total: float, may_pack: bool) -> tuple[list[Pack], str]:
    """The cheapest packs for a run of `total` units, and what keeps them apart if several are."""
    groups, sketches = job.groups, _Sketches()
    may_pad = not (isinstance(job.data, Stream) or job.steps_per_epoch or job.example_axis)
    keys = [(_likeness(group), None if may_pad else group.batches) for group in groups]
    families = positions_of_equals(keys if may_pack else range(len(groups)))
    packs, apart = [], ""
    if len(families) > 1:
        unlike = f"member {groups[families[1][0]].members[0]} is unlike member 0"
        cause = "it has other arrays, or other numbers of examples"
        apart = f"{unlike}, since {cause}" if may_pack else "packing is off"
    for family in ([groups[i] for i in each] for each in families):
        classes = [SizeClass((0,), {})]
        if len(family) > 1:  # only groups that look alike are outlined, to see whether they are
            candidates = [_candidate(group, total, may_pad, sketches) for group in family]
            is_tight = job.options.memory is not None
            classes, cause = sort_into_packs(candidates, job.placement.hardware, is_tight)
            apart = apart or cause
        for kinds, bounds in classes:
            own = [family[kind] for kind in kinds]
            first = own[0].batches
            differ = first and (first.last != first.size or any(g.batches != first for g in own))
            pads = len(own) > 1 and bool(differ) and may_pad and _has_one_outline(own[0], sketches)
            packs.append(Pack(own, bounds, pads, sketches))
    return packs, apart


def _likeness(group: Group) -> Hashable:
    """Equal for groups whose arrays a block could hold together."""
    state, constants = group.types
    leaves = jax.tree.leaves((state, constants.arrays))
    ranks = tuple((x.dtype, x.ndim, x.weak_type) for x in leaves)
    arrays = jax.tree.structure(group.types), group.roles.names, group.roles.each, ranks
    return arrays, tuple(group.programs), tuple(group.averages.items()), group.needs_loss


def _candidate(group: Group, total: float, may_pad: bool, sketches: _Sketches) -> Candidate:
    pads = may_pad and _has_one_outline(group, sketches)
    work: list[tuple[Sketch, float]] = []
    for program in group.programs.values():
        runs = (sum(program.runs),) if pads else program.runs
        for staged, count in zip(program.variants, runs, strict=False):
            work.append((_sketch(sketches, staged, program.is_differentiated), count * total))
    found, repeats = zip(*work, strict=True)
    key = None if pads else group.batches
    return Candidate(found, repeats, len(group.members), int(group.members[0]), key)


def _has_one_outline(group: Group, sketches: _Sketches) -> bool:
    """Whether its full and its last batches could run one padded program."""
    for program in group.programs.values():
        found = (_sketch(sketches, each, program.is_differentiated) for each in program.variants)
        if len(set(program.variants)) > 1 and len({sketch.key for sketch in found}) > 1:
            return False
    return True


def _sketch(sketches: _Sketches, staged: Staged, is_differentiated: bool) -> Sketch:
    if staged not in sketches:
        sketches[staged] = Sketch.of(staged, is_differentiated)
    return sketches[staged]
