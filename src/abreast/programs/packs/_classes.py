"""Sorting kinds that could be packed into size classes, by predicted cost.

Padding wastes work at every call, and each class costs a compile. Bounds come from a fixed ladder,
so that a later run over the same space finds the same programs.
"""

import collections
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from abreast.programs._costs import STORED_SHARE, VIEWS, profile, size_in_bytes
from abreast.programs._hardware import Hardware
from abreast.programs._jaxprs import shape_of, type_of
from abreast.programs.packs._apart import why_apart
from abreast.programs.packs._moves import needs_gather
from abreast.programs.packs._outline import Outline, Step
from abreast.programs.packs._padding import Bounds, Sizes, bounds_among, is_ragged
from abreast.programs.packs._sketch import Sketch
from abreast.trees import positions_of_equals

_COMPILE_SECONDS, _COMPILE_SECONDS_AN_EQUATION = 0.1, 0.006
_MASKS = 0.35  # the share that masks and moves add to a padded program
_UNCOUNTED = 1.5  # a training step takes this much longer than its counted work
_GATHER = 6  # a reshape that looks up each entry, beside the gathering of a convolution's patches
_MANY_KINDS = 24  # more of them bring no more classes, so that compile time stays flat
# The rungs in each doubling of a size, and the compiles that a class costs: one with finer bounds
# is less likely to serve a later run.
_LADDERS = {1: 1.0, 2: 1.1, 4: 1.2}
_ALONE = 1.0  # likewise for a kind that is not packed, which has no masks to compile

_Kinds = tuple[int, ...]


class Candidate(NamedTuple):
    """A kind that might be packed.

    Attributes:
        sketches: all that a member runs.
        repeats: how often it runs each.
        members: how many it has.
        first: the index of the first of those.
        key: whatever else the kinds of a pack must have in common.
    """

    sketches: Sequence[Sketch]
    repeats: Sequence[float]
    members: int
    first: int
    key: Hashable = None

    @property
    def outlines(self) -> list[Outline]:
        return [sketch.outline for sketch in self.sketches]


class SizeClass(NamedTuple):
    """The positions of some candidates, and the padded length of each of their axes."""

    kinds: _Kinds
    bounds: Bounds


def sort_into_packs(
    candidates: Sequence[Candidate], hardware: Hardware, is_tight: bool, copies: float = 0
) -> tuple[list[SizeClass], str]:
    """The cheapest packs found, in order, and what keeps them apart if there are several.

    Args:
        candidates: the kinds.
        hardware: where they run.
        is_tight: whether to pad only to the largest member, which no later run would share.
        copies: how often their inputs are copied into padded arrays.
    """
    keys = ((each.key, *(sketch.key for sketch in each.sketches)) for each in candidates)
    families, packs = positions_of_equals(keys), []
    # A CPU's cores compile side by side too, so the count of them changes nothing.
    core = hardware.for_one_core()
    for family in families:
        classes = [SizeClass((0,), {})]
        if len(family) > 1:
            costs = _Costs([candidates[kind] for kind in family], core, is_tight, copies)
            classes = list(costs.classes(tuple(range(len(family)))))
        packs += [SizeClass(tuple(family[i] for i in kinds), bounds) for kinds, bounds in classes]
    apart = "padding would cost more than compiling" if len(packs) > 1 else ""
    if len(families) > 1:
        one, other = candidates[families[1][0]], candidates[0]
        causes = filter(None, map(why_apart, one.outlines, other.outlines))
        cause = next(causes, "it reads or returns other arrays")
        apart = f"member {one.first} is unlike member {other.first}, since {cause}"
    return sorted(packs, key=lambda pack: pack.kinds), apart


class _Costs:
    """The predicted seconds, in compiles and in work, of the ways to pack one family of kinds."""

    def __init__(
        self, family: Sequence[Candidate], hardware: Hardware, is_tight: bool, copies: float
    ) -> None:
        self._family, self._hardware, self._copies = family, hardware, copies
        sizes = [[size for o in each.outlines for size in o.sizes()] for each in family]
        axes = dict.fromkeys(filter(is_ragged, zip(*sizes, strict=True)))
        # Sizes such as a width and four times that width keep their ratio when padded.
        self._factors = {axis: math.gcd(*axis) for axis in axes}
        self._bases = list(dict.fromkeys(self._base(axis) for axis in axes))
        self._ladders, self._alone = ({0: 1.0}, 1.0) if is_tight else (_LADDERS, _ALONE)
        # Sizes stand for axes in the kind that has the fewest that are equal by chance.
        self._model = max(range(len(family)), key=lambda kind: len(set(sizes[kind])))
        outlines = family[self._model].outlines
        equations = sum(_passes(outline) for outline in outlines for _ in _steps(outline))
        # That kind's work stands for every other's, with their sizes in place of its own.
        self._profiles = [profile(o.program, [True] * len(o.program.invars)) for o in outlines]
        own_sizes = ({axis[self._model]: axis[k] for axis in axes} for k in range(len(family)))
        self._works = [self._work(kind, by_size) for kind, by_size in enumerate(own_sizes)]
        elementwise = (self._price(0, each.elementwise_bytes) for each in self._profiles)
        self._elementwise = self._in_all(self._model, elementwise)
        self._operations = functools.cache(lambda kind: _operations(family[kind].outlines))
        self._compile = _COMPILE_SECONDS * len(family[0].outlines)
        self._compile += _COMPILE_SECONDS_AN_EQUATION * equations
        self._compile *= max(1, len(family) / _MANY_KINDS)
        self._packs: dict[_Kinds, tuple[float, Bounds]] = {}

    def classes(self, kinds: _Kinds) -> Iterator[SizeClass]:
        if len(kinds) == 1:
            yield SizeClass(kinds, {})
            return
        whole, bounds = self._packed(kinds)
        parts = min(self._partitions(kinds), key=lambda parts: sum(map(self._seconds, parts)))
        if sum(map(self._seconds, parts)) < whole:
            for part in parts:
                yield from self.classes(part)
        else:
            yield SizeClass(kinds, bounds_among(bounds, kinds))

    def _base(self, axis: Sizes) -> Sizes:
        return tuple(size // self._factors[axis] for size in axis)

    def _partitions(self, kinds: _Kinds) -> Iterator[list[_Kinds]]:
        yield [(kind,) for kind in kinds]
        for base in self._bases:
            rungs = {kind: _rung(base[kind], max(_LADDERS)) for kind in kinds}
            for limit in sorted(set(rungs.values()))[:-1]:
                small = tuple(kind for kind in kinds if rungs[kind] <= limit)
                yield [small, tuple(kind for kind in kinds if rungs[kind] > limit)]
        if len(forms := self._forms(kinds)) > 1:
            yield forms

    def _forms(self, kinds: _Kinds) -> list[_Kinds]:
        """Those that have the same elementwise work."""
        keys = (tuple(outline.form for outline in self._family[kind].outlines) for kind in kinds)
        return [tuple(kinds[i] for i in form) for form in positions_of_equals(keys)]

    def _seconds(self, kinds: _Kinds) -> float:
        if len(kinds) > 1:
            return self._packed(kinds)[0]
        work = self._works[kinds[0]] * self._family[kinds[0]].members
        return self._alone * self._compile + work

    def _packed(self, kinds: _Kinds) -> tuple[float, Bounds]:
        if kinds not in self._packs:
            self._packs[kinds] = self._cheapest_pack(kinds)
        return self._packs[kinds]

    def _cheapest_pack(self, kinds: _Kinds) -> tuple[float, Bounds]:
        options = []
        # With a smaller batch, a member runs the same padded program more often.
        repeats = sum(self._family[kind].members * self._family[kind].repeats[0] for kind in kinds)
        members = repeats / max(self._family[self._model].repeats[0], 1)
        other_forms = self._elementwise / max(self._works[self._model], 1e-30) * self._spare(kinds)
        gathering = self._gathering_seconds(kinds)
        for rungs, compiles in self._ladders.items():
            bounds = {axis: self._bound(axis, kinds, rungs) for axis in self._factors}
            by_size = {axis[self._model]: bound for axis, bound in bounds.items()}
            is_padded = any(is_ragged(tuple(axis[k] for k in kinds)) for axis in bounds)
            seconds = self._work(self._model, by_size) * (1 + _MASKS * is_padded + other_forms)
            seconds += gathering + self._price(0, self._copies * self._input_bytes(by_size))
            options.append((compiles * self._compile + members * seconds, bounds))
        return min(options, key=lambda option: option[0])

    def _gathering_seconds(self, kinds: _Kinds) -> float:
        """What one member spends on the reshapes that would be free if it ran alone."""
        sketches = zip(*(self._family[kind].outlines for kind in kinds), strict=True)
        rate = self._hardware.rates.gathering * self._hardware.cores / _GATHER
        return self._in_all(self._model, (_gathered_bytes(each) / rate for each in sketches))

    def _work(self, kind: int, by_size: dict[int, int]) -> float:
        """The seconds that one member takes in all, if it has the sizes given."""
        return self._in_all(kind, (self._price(*p.resized(by_size)) for p in self._profiles))

    def _in_all(self, kind: int, seconds: Iterable[float]) -> float:
        """The total for a member, from the seconds for one forward pass of each sketch."""
        candidate = self._family[kind]
        runs = zip(seconds, candidate.repeats, candidate.outlines, strict=True)
        return sum(once * repeats * _passes(outline) for once, repeats, outline in runs)

    def _price(self, flops: float, value_bytes: float) -> float:
        """Padding starts no more operations, so its values cost only where they are stored."""
        seconds = self._hardware.rates.seconds(flops, STORED_SHARE * value_bytes)
        return _UNCOUNTED * seconds / self._hardware.cores

    def _bound(self, axis: Sizes, kinds: _Kinds, rungs: int) -> int:
        sizes, factor = tuple(axis[kind] for kind in kinds), self._factors[axis]
        return factor * _rung(max(sizes) // factor, rungs) if is_ragged(sizes) else sizes[0]

    def _spare(self, kinds: _Kinds) -> float:
        """The elementwise work of others' that a member does too, as a share of its own."""
        counts = [self._operations(form[0]) for form in self._forms(kinds)]
        own = sum(count.total() for count in counts) / len(counts)
        together = functools.reduce(collections.Counter.__or__, counts).total()
        return max(together - own, len(counts) - 1) / max(own, 1)

    def _input_bytes(self, by_size: dict[int, int]) -> int:
        """Of the inputs that differ in size."""
        inputs = self._family[self._model].outlines[0].program.invars
        return sum(
            type_of(var).dtype.itemsize * math.prod(by_size.get(n, n) for n in shape_of(var))
            for var in inputs
            if not by_size.keys().isdisjoint(shape_of(var))
        )


def _gathered_bytes(outlines: Sequence[Outline]) -> int:
    """Of the largest kind, in one forward pass of a pack with those outlines."""
    total = 0
    for number, step in enumerate(outlines[0].steps):
        if step.inner or step.eqn.primitive.name == "reshape":
            steps = [outline.steps[number] for outline in outlines]
            inner = sum(map(_gathered_bytes, zip(*(each.inner for each in steps), strict=True)))
            total += inner * step.eqn.params.get("length", 1)
            if not step.inner and needs_gather([each.eqn for each in steps]):
                total += max(size_in_bytes(each.eqn.outvars[0]) for each in steps)
    return total


def _passes(outline: Outline) -> int:
    """A backward pass is twice the work of the forward one."""
    return 3 if outline.is_differentiated else 1


def _steps(outline: Outline) -> Iterator[Step]:
    """All its equations at any depth, the elementwise ones included."""
    for step in (*outline.steps, *(node.step for node in outline.nodes.values() if node.step)):
        yield step
        for inner in step.inner:
            yield from _steps(inner)


def _operations(outlines: Sequence[Outline]) -> collections.Counter[object]:
    """How many elementwise ones there are of each primitive, leaving out those on scalars."""
    steps = (step for outline in outlines for step in _steps(outline))
    equations = (step.eqn for step in steps if step.key is None and not step.inner)
    return collections.Counter(
        eqn.primitive
        for eqn in equations
        if eqn.primitive.name not in VIEWS and shape_of(eqn.outvars[0])
    )


def _rung(size: int, rungs: int) -> int:
    """The next size up on a ladder with that many rungs in each doubling; with none, itself."""
    step = max(1, 2 ** math.floor(math.log2(max(size, 1))) // rungs) if rungs else 1
    return -(-size // step) * step
