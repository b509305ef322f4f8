"""Tracing a function now, to run it later or to find the code already compiled for it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr

from abreast.programs._fingerprint import Fingerprint
from abreast.programs._jaxprs import evaluate, pruned, trace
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


@dataclasses.dataclass(frozen=True)
class _Program:
    fingerprint: Fingerprint
    jaxpr: Jaxpr = dataclasses.field(compare=False)


def call_compiled(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`jax.jit(fn)(*args)`, where even a new closure finds the code compiled for an equal trace."""
    staged = stage(fn, *args)
    return staged.rebuild(compiled(staged.program)(*jax.tree.leaves(args), *staged.closed_over))


def compiled(program: Jaxpr) -> Callable[..., list[jax.Array]]:
    run: Callable[..., list[jax.Array]] = _compiled(_Program(Fingerprint(program), program))
    return run


@functools.lru_cache(maxsize=256)
def _compiled(program: _Program) -> Any:
    return jax.jit(functools.partial(evaluate, program.jaxpr))
