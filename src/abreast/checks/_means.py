"""Whether a validation loss over batches adds up to its value on the whole set."""

import contextlib
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from abreast.checks._batching import other_examples
from abreast.programs import evaluate, inline_jits, shape_of, stage
from abreast.trees import PyTree, to_host

_TOLERANCE = 1e-3  # as a share of how much the loss differs between examples
_ROUNDINGS = 16


def with_count(loss: Callable[[PyTree], jax.Array], batch: PyTree) -> tuple[jax.Array, jax.Array]:
    """The loss of a batch, and the count that it is a mean over.

    That is the sum by which it divides, as a masked mean does; or else the number of examples.
    """
    staged, leaves = stage(loss, batch), jax.tree.leaves(batch)
    program = inline_jits(staged.program)
    counts = _counts(program, len(leaves))
    program = program.replace(outvars=[*program.outvars, *counts])
    value, *found = evaluate(program, *leaves, *staged.closed_over)
    return value, found[0] if len(found) == 1 else jnp.asarray(len(leaves[0]))


def _counts(program: Jaxpr, batch_arrays: int) -> list[Var]:
    """The distinct scalars, computed from the batch, by which the result is divided."""
    of_batch: set[Var] = set(program.invars[:batch_arrays])
    makers: dict[Var, JaxprEqn] = {}

    def operands(atoms: list[Var | Literal]) -> list[Var]:
        return [atom for atom in atoms if not isinstance(atom, Literal) and atom in of_batch]

    def bare(count: Var) -> Var:
        """Without its guard against zero, such as `maximum(count, 1)` or `count + 1e-8`."""
        eqn = makers[count]
        is_guard = eqn.primitive.name in ("max", "add", "convert_element_type")
        inner = operands(eqn.invars)
        return bare(inner[0]) if is_guard and len(inner) == 1 else count

    for eqn in program.eqns:
        if operands(eqn.invars):
            of_batch.update(eqn.outvars)
            makers.update(dict.fromkeys(eqn.outvars, eqn))
    counts: list[Var] = []
    reached = set(operands(program.outvars))
    for eqn in reversed(program.eqns):
        if reached.intersection(eqn.outvars) and not any(map(shape_of, eqn.invars)):
            is_ratio = eqn.primitive.name == "div"
            counts += map(bare, operands(eqn.invars[1:]) if is_ratio else ())
            reached.update(operands(eqn.invars[:1] if is_ratio else eqn.invars))
    return list(dict.fromkeys(counts))


def is_a_mean(loss: Callable[[PyTree, PyTree], jax.Array], member: PyTree, batch: PyTree) -> bool:
    """Whether `loss(member, batch)`, weighted by its count, is a mean over single examples.

    `batch` has at least two. The loss is run on batches whose halves each repeat one example.
    Draws keep their places in those, so a loss with noise passes too.
    """
    batch = jax.tree.map(to_host, batch)
    size = len(jax.tree.leaves(batch)[0])
    run = jax.jit(lambda member, batch: with_count(functools.partial(loss, member), batch))
    program = inline_jits(stage(lambda batch, member: loss(member, batch), batch, member).program)
    if len(_counts(program, len(jax.tree.leaves(batch)))) > 1:  # no one count weighs them all
        return False
    if not np.isfinite(value := run(member, batch)[0]):  # which says nothing
        return True
    rounding = _ROUNDINGS * float(jnp.finfo(value.dtype).eps)  # type: ignore[no-untyped-call]

    def total(first: PyTree, second: PyTree, size: int = size) -> float:
        halves = [size // 2, size - size // 2]
        given = jax.tree.map(lambda *xs: np.repeat(np.concatenate(xs), halves, 0), first, second)
        value, divisor = map(float, run(member, given))
        return value * divisor if divisor else 0

    for row in sorted({0, size // 2}):
        a = jax.tree.map(lambda x, row=row: x[row : row + 1], batch)
        b = jax.tree.map(lambda x, row=row: other_examples(x[::-1][row : row + 1]), batch)
        aa, bb, ab, ba = total(a, a), total(b, b), total(a, b), total(b, a)
        slack = _TOLERANCE * abs(aa - bb) + rounding * (abs(aa) + abs(bb))
        if not abs(aa + bb - ab - ba) <= slack < np.inf:
            return False
    # A sum passes too. But half a batch of a mean has half the total, and of a sum a quarter.
    with contextlib.suppress(TypeError, ValueError):  # it may be written for one size of batch
        halved = (total(a, a, size // 2) - total(b, b, size // 2)) * size / (size // 2)
        return abs(halved) >= 0.6 * abs(aa - bb) - slack
    return True
