"""Packs as other folders use them: a traced function for each kind, run as one."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import primitives

from abreast.programs._jaxprs import inline_jits, must_stay
from abreast.programs._tracing import Staged
from abreast.programs.packs._merging import packing_key, run_traced
from abreast.programs.packs._outline import Outline
from abreast.programs.packs._padding import Bounds, Padding, bound_of
from abreast.trees import PyTree


class Sketch(NamedTuple):
    """A function as one kind runs it."""

    staged: Staged
    outline: Outline

    @classmethod
    def of(cls, staged: Staged, is_differentiated: bool = False) -> "Sketch":
        outline = Outline(staged.program, is_differentiated)
        calls = (step.eqn for step in outline.steps if step.eqn.primitive is primitives.jit_p)
        if not all(map(must_stay, calls)):
            held = list(staged.closed_over)
            staged = Staged(inline_jits(staged.program, held), held, staged.result)
            outline = Outline(staged.program, is_differentiated)
        return cls(staged, outline)

    @property
    def key(self) -> Hashable:
        """Equal for those that can be packed."""
        return jax.tree.structure(self.staged.result), packing_key(*self)


def run_sketches(
    sketches: Sequence[Sketch], kind: jax.Array, bounds: Bounds, derivatives: float, *args: PyTree
) -> PyTree:
    """The padded results of `sketches[kind]` for padded `args`, inside a trace.

    Args:
        sketches: the function of each kind.
        kind: the running member's position among them.
        bounds: the padded length of axes; by default, the largest kind's.
        derivatives: how many may be taken of the results.
        *args: the function's.
    """
    padding = Padding(kind, tuple(range(len(sketches))), bounds, derivatives > 0, derivatives)
    programs, outlines = zip(*sketches, strict=True)
    results = run_traced(programs, outlines, padding, jax.tree.leaves(args), None)
    return sketches[0].staged.rebuild(results)


def in_turns(
    sketches: Sequence[Sketch], others: Sequence[Sketch], bounds: Bounds
) -> tuple[list[Sketch], Bounds]:
    """Makes two kinds of each, with one of `others` after each sketch. All have one key."""
    both = [sketch for pair in zip(sketches, others, strict=True) for sketch in pair]
    axes = set(zip(*(sketch.outline.sizes() for sketch in both), strict=True))
    return both, {a: max(bound_of(a[::2], bounds), bound_of(a[1::2], bounds)) for a in axes}


def own_number(numbers: Sequence[int], kind: jax.Array) -> jax.Array:
    """The running member's among one for each kind; a NumPy scalar if they are all equal."""
    return Padding(kind, tuple(range(len(numbers))), {}, False, 0).own(numbers)


def without_padding(
    array: jax.Array, shapes: Sequence[tuple[int, ...]], kind: jax.Array
) -> jax.Array:
    """With zeros beyond the running member's own shape, given that of each kind."""
    padding = Padding(kind, tuple(range(len(shapes))), {}, False, 0)
    return padding.filled(array, list(zip(*shapes, strict=True)))


def can_pack_now() -> bool:
    """JAX's checks for NaN would find some in the padding, and a loop over values needs no pack."""
    is_checked = jax.debug_nans.value or jax.debug_infs.value
    return not (is_checked or jax.config.values["jax_disable_jit"])
