"""Tracing a function to a program, and running that program."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from abreast.programs._jax_versions import opened
from abreast.programs._jaxprs import pruned
from abreast.trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """A traced function. `result` has the structure of its results, with their abstract values."""

    program: Jaxpr
    closed_over: list[jax.Array]
    result: PyTree

    def __call__(self, *args: PyTree) -> PyTree:
        return self.rebuild(evaluate(self.program, *jax.tree.leaves(args), *self.closed_over))

    def part(self, index: int) -> "Staged":
        """Only the work that `result[index]` needs. Inputs that it ignores may be anything."""
        start = len(jax.tree.leaves(self.result[:index]))
        outputs = self.program.outvars[start : start + len(jax.tree.leaves(self.result[index]))]
        return Staged(pruned(self.program, outputs), self.closed_over, self.result[index])

    def rebuild(self, outputs: Sequence[object]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.result), outputs)


def stage(fn: Callable[..., PyTree], *args: PyTree) -> Staged:
    """Runs the Python of `fn` exactly once. Arguments are pytrees of arrays or abstract values."""
    arrays, treedef = jax.tree.flatten(args)
    result_trees = []

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        outputs, tree = jax.tree.flatten(fn(*jax.tree.unflatten(treedef, arrays)))
        result_trees.append(tree)
        return outputs

    program, closed_over = trace(flat, arrays)
    result = jax.tree.unflatten(result_trees[0], [var.aval for var in program.outvars])
    return Staged(program, closed_over, result)


def trace(
    fn: Callable[..., object],
    types: Sequence[object],
    axis_env: list[tuple[Hashable, int]] | None = None,
) -> tuple[Jaxpr, list[jax.Array]]:
    """The jaxpr of a flat function, whose last inputs are the arrays it closed over, and those."""

    def fresh(*arrays: jax.Array) -> object:  # JAX would find a known function in its cache
        return fn(*arrays)

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        types = [_seen_on_a_device(t, mesh) for t in types]
    closed = jax.make_jaxpr(fresh, axis_env=axis_env)(*types)
    jaxpr = opened(closed)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.invars, *jaxpr.constvars]), closed.consts


def _seen_on_a_device(value: object, mesh: jax.sharding.AbstractMesh) -> object:
    aval = value if isinstance(value, jax.core.AbstractValue) else jax.typeof(value)
    is_outside = hasattr(aval, "sharding") and aval.sharding.mesh != mesh
    return aval.update(sharding=jax.NamedSharding(mesh, jax.P())) if is_outside else aval


def evaluate(jaxpr: Jaxpr, *arrays: object) -> list[jax.Array]:
    outputs = jax.core.eval_jaxpr(jaxpr, [], *arrays)
    pairs = zip(outputs, jaxpr.outvars, strict=True)
    return [jnp.asarray(y) if isinstance(atom, Literal) else y for y, atom in pairs]
