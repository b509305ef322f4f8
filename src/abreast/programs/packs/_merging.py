"""Running the programs of several kinds as one, on padded arrays."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, primitives

from abreast.programs._jaxprs import MOST_BYTES_HELD, Atom, shape_of, type_of
from abreast.programs._tracing import Staged, evaluate
from abreast.programs.packs._outline import Node, Outline, Step, spread_axes
from abreast.programs.packs._padding import (
    Padding,
    Shape,
    resized,
    resized_on_host,
    row_of,
    sizes_of,
)
from abreast.programs.packs._rule import UNPADDED, Arrays, Site, Trace, as_it_is, bind, exactly
from abreast.trees import as_weak, is_key, positions_of_equals, static_key

# Some kinds of a pack, and for each its atom of one value.
_Kinds = tuple[int, ...]
_Atoms = Sequence[Atom]


def result_shapes(outlines: Sequence[Outline], padding: Padding) -> list[Shape]:
    outputs = zip(*(outline.program.outvars for outline in outlines), strict=True)
    return [padding.shape(sizes_of(atoms)) for atoms in outputs]


def run_traced(
    programs: Sequence[Staged],
    outlines: Sequence[Outline],
    padding: Padding,
    arrays: Arrays,
    shapes: Sequence[Shape] | None,
) -> list[jax.Array]:
    """The running member's results, in those shapes. Kinds that prove unlike take branches."""
    wanted = result_shapes(outlines, padding) if shapes is None else shapes

    def branch(kinds: _Kinds, *arrays: jax.Array) -> list[jax.Array]:
        own, outline = padding.among(kinds), outlines[kinds[0]]
        columns = zip(*(programs[kind].closed_over for kind in kinds), strict=True)
        given = [*arrays, *(_own_array(column, own) for column in columns)]
        if len(kinds) > 1:
            return _Merger([outlines[kind] for kind in kinds], own).run(given, wanted)
        inputs = map(resized, given, map(shape_of, outline.program.invars))
        return list(map(resized, evaluate(outline.program, *inputs), wanted))

    groups = positions_of_equals(map(packing_key, programs, outlines))
    branches = [functools.partial(branch, kinds) for kinds in groups]
    return list(lax.switch(padding.own(_numbered(groups)), branches, *arrays))


def packing_key(staged: Staged, outline: Outline) -> Hashable:
    """Kinds may each close over small arrays of their own. Any others they must share.

    Keys are padded only inside a program.
    """

    def identity(array: jax.Array) -> Hashable:
        if isinstance(array, jax.core.Tracer) or is_key(array):
            return static_key(array)
        is_small = array.size * array.dtype.itemsize <= MOST_BYTES_HELD
        return None if is_small else static_key(array)

    ends = (*staged.program.invars, *staged.program.outvars)
    keys = tuple(shape_of(atom) for atom in ends if is_key(atom.aval))
    return outline.key, keys, *map(identity, staged.closed_over)


def _numbered(groups: Sequence[Sequence[int]]) -> list[int]:
    """For each position, the number of its group."""
    numbers = {position: number for number, group in enumerate(groups) for position in group}
    return [numbers[position] for position in range(len(numbers))]


def _own_array(arrays: Arrays, padding: Padding) -> jax.Array:
    if all(array is arrays[0] for array in arrays) or len(set(map(static_key, arrays))) == 1:
        return arrays[0]
    shape = padding.shape(zip(*(array.shape for array in arrays), strict=True))
    table = np.stack([resized_on_host(np.asarray(array), shape) for array in arrays])
    return row_of(table, padding.own(range(len(arrays))))


class _Merger:
    """Goes through the steps of like outlines together, and works out operands as they are needed.

    Where kinds differ in elementwise work, each form of it is done, and a member takes its own.
    """

    def __init__(self, outlines: Sequence[Outline], padding: Padding) -> None:
        self._outlines, self._padding = outlines, padding
        self._all = tuple(range(len(outlines)))
        self._leaves: list[jax.Array] = []
        self._found: dict[tuple[_Kinds, tuple[int, ...], Shape], jax.Array] = {}

    def run(self, arrays: Arrays, shapes: Sequence[Shape]) -> list[jax.Array]:
        self._leaves += map(jnp.asarray, arrays)
        for steps in zip(*(outline.steps for outline in self._outlines), strict=True):
            self._leaves += self._take(steps)
        outputs = zip(*(outline.program.outvars for outline in self._outlines), strict=True)
        return [
            _typed_like(self._read(self._all, atoms, shape), atoms[0])
            for atoms, shape in zip(outputs, shapes, strict=True)
        ]

    def _take(self, steps: Sequence[Step]) -> Arrays:
        eqns = [step.eqn for step in steps]
        operands = list(map(self._whole, zip(*(eqn.invars for eqn in eqns), strict=True)))
        results = zip(*(eqn.outvars for eqn in eqns), strict=True)
        shapes = [self._padding.shape(sizes_of(atoms)) for atoms in results]
        site = _site(steps, operands, shapes, self._padding)
        is_plain = steps[0].rule is UNPADDED or (shapes and not steps[0].inner and _are_alike(eqns))
        with eqns[0].ctx.manager:
            return as_it_is(site) if is_plain else steps[0].rule.run(site)

    def _whole(self, atoms: _Atoms) -> jax.Array:
        return self._read(self._all, atoms, self._padding.shape(sizes_of(atoms)))

    def _read(self, kinds: _Kinds, atoms: _Atoms, shape: Shape) -> jax.Array:
        key = kinds, tuple(map(id, atoms)), shape
        if key not in self._found:
            nodes = [self._outlines[k].node(atom) for k, atom in zip(kinds, atoms, strict=True)]
            self._found[key] = self._worked_out(kinds, atoms, nodes, shape)
        return self._found[key]

    def _worked_out(
        self, kinds: _Kinds, atoms: _Atoms, nodes: Sequence[Node], shape: Shape
    ) -> jax.Array:
        first = nodes[0]
        if any(node.signature != first.signature for node in nodes):
            forms = positions_of_equals(node.signature for node in nodes)
            values = [
                self._read(tuple(kinds[i] for i in form), [atoms[i] for i in form], shape)
                for form in forms
            ]
            return lax.select_n(self._padding.among(kinds).own(_numbered(forms)), *values)
        if isinstance(atoms[0], Literal):
            if shape or is_key(atoms[0].aval):
                return resized(jnp.asarray(atoms[0].val), shape)
            numbers = [atom.val for atom in atoms if isinstance(atom, Literal)]
            return self._padding.among(kinds).own(numbers, type_of(atoms[0]).dtype)
        if isinstance(first.signature, int):
            return self._only_for(kinds, resized(self._leaves[first.signature], shape), first)
        if kinds != self._all and (everyones := self._in_all_kinds(nodes)):
            return self._only_for(kinds, resized(self._whole(everyones), shape), first)
        steps = [node.step for node in nodes if node.step is not None]
        return self._elementwise(kinds, steps, shape)

    def _in_all_kinds(self, nodes: Sequence[Node]) -> _Atoms | None:
        """The atoms of a value that comes before the kinds part ways, so is worked out once."""
        name, signature = nodes[0].name, nodes[0].signature
        atoms = [outline.named[name] for outline in self._outlines if name in outline.named]
        if any(node.name != name for node in nodes) or len(atoms) < len(self._all):
            return None
        pairs = zip(self._outlines, atoms, strict=True)
        return atoms if all(o.nodes[atom].signature == signature for o, atom in pairs) else None

    def _only_for(self, kinds: _Kinds, array: jax.Array, node: Node) -> jax.Array:
        """A form that a member does not take may turn its zero cotangent into NaN."""
        if kinds == self._all or not node.moved_by:
            return array
        is_taken = self._padding.own([kind in kinds for kind in self._all], np.bool_)
        return lax.select(is_taken, array, lax.stop_gradient(array))

    def _elementwise(self, kinds: _Kinds, steps: Sequence[Step], shape: Shape) -> jax.Array:
        eqn, padding = steps[0].eqn, self._padding.among(kinds)
        is_repeat = eqn.primitive is primitives.broadcast_in_dim_p
        operands = []
        for atoms in zip(*(step.eqn.invars for step in steps), strict=True):
            spread, rank = spread_axes(atoms[0], eqn.outvars[0]), len(shape_of(atoms[0]))
            own_shape = tuple(1 if axis in spread else shape[axis] for axis in range(rank))
            operand = self._read(kinds, atoms, own_shape)
            is_summed = spread and self._outlines[kinds[0]].node(atoms[0]).moved_by
            if is_repeat or (is_summed and not steps[0].inner):
                operand = lax.broadcast_in_dim(operand, shape, range(rank))
                sizes = sizes_of([step.eqn.outvars[0] for step in steps])
                operand = padding.filled(operand, sizes, spread) if is_summed else operand
            operands.append(operand)
        with eqn.ctx.manager:
            if steps[0].inner:
                return steps[0].rule.run(_site(steps, operands, [shape], padding))[0]
            return operands[0] if is_repeat else bind(eqn, operands)[0]


def _site(
    steps: Sequence[Step], operands: Arrays, shapes: Sequence[Shape], padding: Padding
) -> Site:
    def run_inner(
        number: int, padding: Padding, arrays: Arrays, shapes: Sequence[Shape] | None
    ) -> list[jax.Array]:
        outlines = [step.inner[number] for step in steps]
        wanted = result_shapes(outlines, padding) if shapes is None else shapes
        return _Merger(outlines, padding).run(arrays, wanted)

    def run_each(
        trace: Trace, padding: Padding, arrays: Arrays, shapes: Sequence[Shape]
    ) -> list[jax.Array]:
        pairs: list[tuple[Staged, Outline]] = []
        traced: dict[Hashable, tuple[Staged, Outline]] = {}
        for step in steps:
            is_same = step.activation is not None and step.activation == steps[0].activation
            if pairs and is_same and pairs[0][1].fits_any_shape:  # so one trace serves them all
                pairs.append(pairs[0])
                continue
            if (key := exactly(step.eqn)) not in traced:
                staged = trace(step.eqn)
                traced[key] = staged, Outline(staged.program, padding.is_differentiated)
            pairs.append(traced[key])
        programs, outlines = zip(*pairs, strict=True)
        return run_traced(programs, outlines, padding, arrays, shapes)

    return Site([step.eqn for step in steps], operands, shapes, padding, run_inner, run_each)


def _are_alike(eqns: Sequence[JaxprEqn]) -> bool:
    def shapes(eqn: JaxprEqn) -> list[Shape]:
        return list(map(shape_of, (*eqn.invars, *eqn.outvars)))

    first, first_shapes = eqns[0], shapes(eqns[0])
    return all(shapes(eqn) == first_shapes and eqn.params == first.params for eqn in eqns[1:])


def _typed_like(array: jax.Array, atom: Atom) -> jax.Array:
    array, aval = jnp.asarray(array), type_of(atom)
    if jax.typeof(array).weak_type == aval.weak_type:
        return array
    return as_weak(array) if aval.weak_type else lax.convert_element_type(array, aval.dtype)
