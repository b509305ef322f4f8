"""Tracing a function to a program, and running that program."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Literal

from abreast.programs._jax_versions import opened
from abreast.programs._jaxprs import pruned
from abreast.trees import PyTree


@dataclasses.dataclass(frozen=True)
class Staged:
    """A traced function. `result` has the structure of its results, with their abstract values."""

    program: Jaxpr
    closed_over: list[Any]
    result: PyTree

    def __call__(self, *args: PyTree) -> PyTree:
        return self.rebuild(evaluate(self.program, *jax.tree.leaves(args), *self.closed_over))

    def part(self, index: int) -> "Staged":
        """Only the work that `result[index]` needs. Inputs that it ignores may be anything."""
        start = len(jax.tree.leaves(self.result[:index]))
        outputs = self.program.outvars[start : start + len(jax.tree.leaves(self.result[index]))]
        return Staged(pruned(self.program, outputs), self.closed_over, self.result[index])

    def rebuild(self, outputs: list[Any]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.result), outputs)


def stage(fn: Callable[..., PyTree], *args: PyTree) -> Staged:
    """Runs the Python of `fn` exactly once. Arguments are pytrees of arrays or abstract values."""
    arrays, treedef = jax.tree.flatten(args)
    result_trees = []

    def flat(*arrays: Any) -> list[Any]:
        outputs, tree = jax.tree.flatten(fn(*jax.tree.unflatten(treedef, arrays)))
        result_trees.append(tree)
        return outputs

    program, closed_over = trace(flat, arrays)
    result = jax.tree.unflatten(result_trees[0], [var.aval for var in program.outvars])
    return Staged(program, closed_over, result)


def trace(fn: Callable[..., Any], types: Sequence[Any], **options: Any) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of a flat function, whose last inputs are the arrays it closed over, and those."""

    def fresh(*arrays: Any) -> Any:  # JAX would answer for a known function from its cache
        return fn(*arrays)

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        types = [_seen_on_a_device(t, mesh) for t in types]
    make_jaxpr: Any = jax.make_jaxpr
    closed = make_jaxpr(fresh, **options)(*types)
    jaxpr: Any = opened(closed)
    return jaxpr.replace(constvars=[], invars=[*jaxpr.invars, *jaxpr.constvars]), closed.consts


def _seen_on_a_device(value: Any, mesh: Any) -> Any:
    aval = value if isinstance(value, jax.core.AbstractValue) else jax.typeof(value)
    is_outside = hasattr(aval, "sharding") and aval.sharding.mesh != mesh
    return aval.update(sharding=jax.NamedSharding(mesh, jax.P())) if is_outside else aval


def evaluate(jaxpr: Jaxpr, *arrays: Any) -> list[Any]:
    outputs = jax.core.eval_jaxpr(jaxpr, [], *arrays)
    pairs = zip(outputs, jaxpr.outvars, strict=True)
    return [jnp.asarray(y) if isinstance(atom, Literal) else y for y, atom in pairs]
